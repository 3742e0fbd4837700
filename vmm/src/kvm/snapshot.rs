//! A whole VM in one file: its state as a message, and then its memory. Templates and checkpoints are both this.
//!
//! A checkpoint was written by a runner that had a hostile guest, so the file is read only inside the jail.

use std::fs::File;

use anyhow::{Context, ensure};
use bulkhead_protocol::frame;
use serde::{Deserialize, Serialize};
use vm_memory::{GuestMemory, GuestMemoryRegion};

use super::architecture::{Chipset, Processor, VcpuState};
use super::memory::{Chunks, Ram};
use super::vcpu::Vcpus;
use super::{Host, Vm, assemble, bus, working_set};
use crate::machine::{MachineConfig, Parts};

/// Raised by any change to what is saved, or to what it means.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct State {
    processor: Processor,
    devices: bus::Saved,
    vcpus: Vec<VcpuState>,
    chipset: Chipset,
    memory_mib: u32,
    chunks: Chunks,
}

/// Leaves the VM halted. The vCPUs stop first and the devices next, so that nothing changes what has been read.
pub(super) fn save(vm: &Vm, file: &File) -> anyhow::Result<()> {
    let (kvm, page_map) = (&vm.host.kvm, vm.host.page_map()?);
    vm.vcpus.set_paused(true);
    let state = State {
        processor: Processor::of_host(kvm)?,
        devices: vm.bus.halt(),
        vcpus: vm
            .vcpus
            .inspect(|vcpu| VcpuState::save(kvm, vcpu))
            .context("read the vCPUs")?,
        chipset: Chipset::save(&vm.descriptor).context("read the interrupt controller")?,
        memory_mib: (vm
            .ram
            .memory
            .iter()
            .map(GuestMemoryRegion::len)
            .sum::<u64>()
            >> 20)
            .try_into()?,
        chunks: vm.ram.save(page_map, file).context("write the memory")?,
    };
    frame::send(file, &FORMAT)
        .and_then(|()| frame::send(file, &state))
        .context("write the state")
}

/// The VM is halted, and has the size that was saved.
pub(super) fn restore(
    host: Host,
    config: &MachineConfig,
    mut parts: Parts,
    file: &File,
) -> anyhow::Result<Vm> {
    let format: u32 = frame::receive(file).context("it is damaged")?;
    ensure!(
        format == FORMAT,
        "it has format {format}, and this release reads {FORMAT}"
    );
    let state: State = frame::receive(file).context("it is damaged")?;
    ensure!(
        Processor::of_host(&host.kvm)?.can_replace(&state.processor),
        "it was made on another kind of CPU"
    );
    ensure!(
        state.memory_mib >= config.memory_mib && state.vcpus.len() >= config.cpus.into(),
        "its VM has {} MiB and {} CPUs, and {} MiB and {} are needed now",
        state.memory_mib,
        state.vcpus.len(),
        config.memory_mib,
        config.cpus
    );

    let ram = Ram::from_snapshot(state.memory_mib, file, state.chunks).context("map its memory")?;
    let (descriptor, bus) = assemble(&host.kvm, &ram, &mut parts)?;
    bus.restore(state.devices)?;
    // Creating a vCPU sets its counter, so all exist before any is restored: KVM then keeps their counters in step.
    let vcpus = (0..state.vcpus.len() as u64)
        .map(|id| descriptor.create_vcpu(id))
        .collect::<Result<Vec<_>, _>>()?;
    if let Some(vcpu) = vcpus.first() {
        working_set::map_ahead(&ram, vcpu, file);
    }
    for (vcpu, saved) in vcpus.iter().zip(&state.vcpus) {
        saved.restore(vcpu).context("set up a vCPU")?;
    }
    state
        .chipset
        .restore(&descriptor)
        .context("set up the interrupt controller")?;
    let vcpus = Vcpus::start(vcpus, &bus, &parts.ending).context("start the vCPUs")?;
    Ok(Vm {
        host,
        vcpus,
        bus,
        descriptor,
        ram,
    })
}
