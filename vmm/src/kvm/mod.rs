//! The KVM engine: our own VMM, inside the runner. All that is particular to x86-64 is in `x86_64`.

mod bus;
mod vcpu;
mod x86_64;

use std::io;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestMemory, GuestMemoryRegion};

use self::bus::Bus;
use self::vcpu::Vcpus;
use self::x86_64 as architecture;
use crate::machine::{KERNEL_ARGUMENTS, Launch, Machine, MachineConfig, Parts};
use crate::virtio::Memory;
use crate::virtio::balloon::Balloon;
use crate::virtio::net::Net;

/// Why this host cannot run the KVM engine.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    /// Some hosts have a `/dev/kvm` all the same, backed by software that needs a patched guest.
    #[error("the CPU shows neither vmx nor svm, so it has no hardware virtualization")]
    NoHardware,
    /// The module is not loaded, or the user is not in the `kvm` group.
    #[error("/dev/kvm cannot be opened: {0}")]
    Device(io::Error),
    /// Another hypervisor may hold the hardware.
    #[error("/dev/kvm cannot create a VM: {0}")]
    Refused(io::Error),
}

/// Whether the KVM engine can run here.
pub fn check() -> Result<(), Unusable> {
    if !architecture::has_hardware_virtualization() {
        return Err(Unusable::NoHardware);
    }
    let kvm = Kvm::new().map_err(|error| Unusable::Device(error.into()))?;
    kvm.create_vm()
        .map(drop)
        .map_err(|error| Unusable::Refused(error.into()))
}

struct Vm {
    vcpus: Vcpus,
    _descriptor: VmFd,
    /// KVM and the vCPUs use this mapping for as long as they exist.
    _memory: Arc<Memory>,
}

impl Machine for Vm {
    fn set_paused(&self, paused: bool) {
        self.vcpus.set_paused(paused);
    }

    fn stop(&self) {
        self.vcpus.stop();
    }
}

pub(crate) fn prepare(config: &MachineConfig, parts: Parts) -> anyhow::Result<Launch> {
    let kvm = Kvm::new().context("open /dev/kvm")?;
    let config = config.clone();
    Ok(Box::new(move || Ok(Box::new(start(&kvm, &config, parts)?))))
}

fn start(kvm: &Kvm, config: &MachineConfig, mut parts: Parts) -> anyhow::Result<Vm> {
    let vm = kvm.create_vm().context("create a VM")?;
    let memory = Arc::new(give_memory(&vm, config.memory_mib).context("give the VM its memory")?);
    architecture::add_interrupt_controller(&vm).context("create the interrupt controller")?;
    if let Some(gateway) = parts.network {
        parts.devices.push(Arc::new(Mutex::new(Net::new(gateway)?)));
    }
    parts.devices.push(Arc::new(Mutex::new(Balloon)));
    let bus =
        Bus::new(&vm, &memory, parts.devices, &parts.ending).context("connect the devices")?;
    let arguments = format!("{KERNEL_ARGUMENTS}{}", bus.kernel_arguments());
    let entry = architecture::load_system(
        &memory,
        parts.kernel,
        parts.initramfs,
        &arguments,
        config.cpus,
    )
    .context("load the kernel")?;
    let vcpus =
        architecture::create_vcpus(kvm, &vm, config.cpus, entry).context("create the vCPUs")?;
    let vcpus = Vcpus::start(vcpus, &Arc::new(bus), &parts.ending).context("start the vCPUs")?;
    Ok(Vm {
        vcpus,
        _descriptor: vm,
        _memory: memory,
    })
}

fn give_memory(vm: &VmFd, mebibytes: u32) -> anyhow::Result<Memory> {
    let memory = Memory::from_ranges(&architecture::memory_ranges((mebibytes as usize) << 20))?;
    for (slot, region) in (0..).zip(memory.iter()) {
        // Large pages save most of the faults of a boot. A host without them does as well as it can.
        // SAFETY: this advice changes no content.
        let _ = unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
        let mapping = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, and `Vm` keeps them mapped.
        unsafe { vm.set_user_memory_region(mapping) }?;
    }
    Ok(memory)
}
