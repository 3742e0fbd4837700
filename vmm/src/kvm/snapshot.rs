//! Saves a whole VM to one file, and restores it. Templates and checkpoints both have this format:
//!
//! | Offset | Content |
//! |---|---|
//! | 0 | Two JSON frames: [`FORMAT`], and then the [`State`]. |
//! | 6 MiB | In a template, the pages that a start touches (`working_set`). |
//! | 8 MiB | The guest's memory (`memory`). |
//!
//! Users keep checkpoints across upgrades, so the serialized names of everything in `State` are fixed. A checkpoint was
//! written by a runner that had a hostile guest, so the file is read only inside the jail.

use std::fs::File;

use anyhow::{Context, ensure};
use bulkhead_protocol::frame;
use serde::{Deserialize, Serialize};

use super::architecture::{Chipset, Processor, VcpuState};
use super::memory::{Chunks, Ram, Sizes};
use super::vcpu::Vcpus;
use super::{HostFiles, Vm, assemble, bus, working_set};
use crate::machine::{MachineConfig, Parts, check_saved_size};

/// The version of the format. Any change to what is saved, or to what it means, must raise it. Format 1 is that of a
/// VM which cannot grow, and is still read.
const FORMAT: u32 = 2;

/// Everything of a VM but the content of its memory.
#[derive(Serialize, Deserialize)]
struct State {
    /// The CPU that the VM ran on, whose features the guest relies on.
    processor: Processor,
    devices: bus::BusState,
    vcpus: Vec<VcpuState>,
    chipset: Chipset,
    #[serde(flatten)]
    sizes: Sizes,
    /// The chunks of memory that the file holds. The others are zeros.
    chunks: Chunks,
}

/// Writes a snapshot to an empty file, and leaves the VM paused. The vCPUs stop first and the devices next, so that
/// nothing changes what has already been read.
pub(super) fn save(vm: &Vm, file: &File) -> anyhow::Result<()> {
    let kvm = &vm.host.kvm;
    let pagemap = vm.host.pagemap()?;
    vm.vcpus.set_paused(true);
    let state = State {
        processor: Processor::of_host(kvm)?,
        devices: vm.bus.pause(),
        vcpus: vm
            .vcpus
            .inspect(|vcpu| VcpuState::save(kvm, vcpu))
            .context("read the vCPUs")?,
        chipset: Chipset::save(&vm.vm_fd).context("read the interrupt controller")?,
        sizes: vm.ram.sizes(),
        chunks: vm.ram.save(pagemap, file).context("write the memory")?,
    };
    frame::send(file, &FORMAT)
        .and_then(|()| frame::send(file, &state))
        .context("write the state")
}

/// Creates a paused VM from a snapshot. It has the saved memory and CPUs, which must be at least what `config` asks
/// for.
pub(super) fn restore(
    host: HostFiles,
    config: &MachineConfig,
    mut parts: Parts,
    file: &File,
) -> anyhow::Result<Vm> {
    let format: u32 = frame::receive(file).context("it is damaged, or was not made under KVM")?;
    ensure!(
        (1..=FORMAT).contains(&format),
        "it has format {format}, and this release reads those up to {FORMAT}"
    );
    let state: State = frame::receive(file).context("it is damaged")?;
    ensure!(
        Processor::of_host(&host.kvm)?.can_replace(&state.processor),
        "it was made on another kind of CPU"
    );
    let max_memory_mib = state
        .sizes
        .memory_mib
        .saturating_add(state.sizes.growth_mib);
    check_saved_size(config, max_memory_mib, state.vcpus.len())?;

    let ram = Ram::from_snapshot(state.sizes, file, state.chunks).context("map its memory")?;
    let (vm_fd, bus) = assemble(&host.kvm, &ram, &mut parts)?;
    bus.restore(state.devices)?;
    // Creating a vCPU sets its TSC, so all are created before any is restored: KVM then keeps their TSCs in step.
    let mut vcpus = (0..state.vcpus.len() as u64)
        .map(|id| vm_fd.create_vcpu(id))
        .collect::<Result<Vec<_>, _>>()?;
    for (vcpu, saved) in vcpus.iter().zip(&state.vcpus) {
        saved.restore_cpuid(vcpu).context("set up a vCPU")?;
    }
    working_set::prefault(&ram, &mut vcpus, file);
    for (index, (vcpu, saved)) in vcpus.iter().zip(&state.vcpus).enumerate() {
        saved.restore(vcpu, index).context("set up a vCPU")?;
    }
    state
        .chipset
        .restore(&vm_fd)
        .context("set up the interrupt controller")?;
    let vcpus = Vcpus::start(vcpus, &bus, &parts.termination).context("start the vCPUs")?;
    Ok(Vm {
        host,
        vcpus,
        bus,
        vm_fd,
        ram,
    })
}
