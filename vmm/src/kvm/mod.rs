//! The KVM engine: our own virtual machine monitor, which runs inside the runner. This file assembles a VM, by a boot
//! or from a snapshot, and implements [`Machine`] for it. Everything particular to x86-64 is in `x86_64`.

mod bus;
mod memory;
mod snapshot;
mod vcpu;
mod working_set;
mod x86_64;

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use bulkhead_protocol::memory::Grant;
use kvm_ioctls::{Kvm, VmFd};

use self::bus::Bus;
use self::memory::{Ram, Sizes};
use self::vcpu::Vcpus;
use self::x86_64 as architecture;
use crate::machine::{Launch, Machine, MachineConfig, Parts, kernel_arguments};
use crate::virtio::balloon::Balloon;
use crate::virtio::net::Net;

/// Why this host cannot run the KVM engine.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    /// The CPU lacks VT-x and AMD-V. Some such hosts have a `/dev/kvm` all the same, backed by software that needs a
    /// patched guest.
    #[error("the CPU shows neither vmx nor svm, so it has no hardware virtualization")]
    NoHardware,
    /// `/dev/kvm` cannot be opened: the module is not loaded, or the user is not in the `kvm` group.
    #[error("/dev/kvm cannot be opened: {0}")]
    Device(io::Error),
    /// `KVM_CREATE_VM` failed, perhaps because another hypervisor holds the hardware.
    #[error("/dev/kvm cannot create a VM: {0}")]
    Refused(io::Error),
}

/// Checks that the KVM engine can run on this host, by creating an empty VM.
pub fn check() -> Result<(), Unusable> {
    if !architecture::has_hardware_virtualization() {
        return Err(Unusable::NoHardware);
    }
    let kvm = Kvm::new().map_err(|error| Unusable::Device(error.into()))?;
    retry_if_interrupted(|| kvm.create_vm())
        .map(drop)
        .map_err(|error| Unusable::Refused(error.into()))
}

/// `KVM_CREATE_VM` locks all of the process's mappings, and gives up with `EINTR` if a signal is pending meanwhile.
fn retry_if_interrupted<T>(
    mut call: impl FnMut() -> Result<T, kvm_ioctls::Error>,
) -> Result<T, kvm_ioctls::Error> {
    loop {
        match call() {
            Err(error) if error.errno() == libc::EINTR => {}
            outcome => return outcome,
        }
    }
}

/// Returns a string that identifies the host's CPU model and the features that KVM offers of it. The daemon keys its
/// templates by it.
pub fn processor() -> io::Result<String> {
    Ok(format!(
        "{:?}",
        architecture::Processor::of_host(&Kvm::new()?)?
    ))
}

/// The files that must be opened before the runner enters its jail.
struct HostFiles {
    kvm: Kvm,
    /// `/proc/self/pagemap`. Only snapshots need it, so a failure to open it is reported when one is made.
    pagemap: io::Result<File>,
    tsc: architecture::HostTsc,
}

impl HostFiles {
    fn pagemap(&self) -> anyhow::Result<&File> {
        self.pagemap
            .as_ref()
            .map_err(|error| anyhow::anyhow!("open /proc/self/pagemap: {error}"))
    }
}

/// A VM under KVM. The runner has one, and keeps it until it exits.
struct Vm {
    host: HostFiles,
    vcpus: Vcpus,
    bus: Arc<Bus>,
    vm_fd: VmFd,
    /// The guest's memory. KVM and the vCPUs use this mapping for as long as they exist, so it is dropped last.
    ram: Ram,
}

impl Machine for Vm {
    fn set_paused(&self, paused: bool) {
        self.vcpus.set_paused(paused);
    }

    fn stop(&self) {
        self.vcpus.stop();
    }

    fn save(&self, file: &File) -> anyhow::Result<()> {
        snapshot::save(self, file)
    }

    fn record_working_set(&self, template: &File) -> anyhow::Result<()> {
        Ok(working_set::record(
            &self.ram,
            self.host.pagemap()?,
            template,
        )?)
    }

    fn resume_clone(&self) -> anyhow::Result<()> {
        self.bus.resume().context("start the devices")?;
        self.vcpus.set_paused(false);
        Ok(())
    }

    fn set_devices_paused(&self, paused: bool) -> anyhow::Result<()> {
        if paused {
            self.bus.pause();
            return Ok(());
        }
        Ok(self.bus.resume()?)
    }

    fn write_memory(&self, file: &File) -> io::Result<u64> {
        let pagemap = self.host.pagemap().map_err(io::Error::other)?;
        self.ram.swap_out(pagemap, file)
    }

    fn discard_memory(&self) -> io::Result<()> {
        self.ram.discard()
    }

    fn read_memory(&self, _file: &File) -> io::Result<()> {
        self.ram.swap_in()
    }

    fn boot_memory_mib(&self) -> u32 {
        self.ram.sizes().memory_mib
    }

    fn grow(&self, mebibytes: u32) -> anyhow::Result<Grant> {
        Ok(vec![self.ram.grow(&self.vm_fd, mebibytes)?])
    }
}

/// Opens what the jail will forbid, and returns the function that boots or restores the VM inside the jail.
pub(crate) fn prepare(config: &MachineConfig, mut parts: Parts) -> anyhow::Result<Launch> {
    let host = HostFiles {
        kvm: Kvm::new().context("open /dev/kvm")?,
        pagemap: File::open("/proc/self/pagemap"),
        tsc: architecture::HostTsc::find(),
    };
    let snapshot = parts.snapshot.take().map(|snapshot| snapshot.file);
    let config = config.clone();
    Ok(Box::new(move || {
        let vm = match snapshot {
            Some(file) => {
                snapshot::restore(host, &config, parts, &file).context("restore the snapshot")?
            }
            None => boot(host, &config, parts)?,
        };
        Ok(Box::new(vm))
    }))
}

/// Creates a VM with its memory, interrupt controller and devices, but no vCPUs. A device's slot is its position in the
/// list, and a snapshot can be restored only into the same list.
fn assemble(kvm: &Kvm, ram: &Ram, parts: &mut Parts) -> anyhow::Result<(VmFd, Arc<Bus>)> {
    let vm = retry_if_interrupted(|| kvm.create_vm()).context("create a VM")?;
    ram.register_with(&vm).context("give the VM its memory")?;
    architecture::add_interrupt_controller(&vm).context("create the interrupt controller")?;
    let mut devices = std::mem::take(&mut parts.devices);
    if let Some(gateway) = parts.network.take() {
        devices.push(Arc::new(Mutex::new(Net::new(gateway)?)));
    }
    devices.push(Arc::new(Mutex::new(Balloon)));
    let bus =
        Bus::new(&vm, &ram.memory, devices, &parts.termination).context("connect the devices")?;
    Ok((vm, Arc::new(bus)))
}

/// Creates a VM and starts the kernel in it.
fn boot(host: HostFiles, config: &MachineConfig, mut parts: Parts) -> anyhow::Result<Vm> {
    let sizes = Sizes {
        memory_mib: config.memory_mib,
        growth_mib: config.growth_mib(),
        granted_mib: 0,
    };
    let ram = Ram::new(sizes).context("map the VM's memory")?;
    let (vm_fd, bus) = assemble(&host.kvm, &ram, &mut parts)?;
    let cmdline = kernel_arguments(sizes.memory_mib + sizes.growth_mib) + &bus.kernel_cmdline();
    let entry = architecture::load_system(
        &ram.memory,
        ram.growth_address,
        parts.kernel,
        parts.initramfs,
        &cmdline,
        config.cpus,
    )
    .context("load the kernel")?;
    let vcpus = architecture::create_vcpus(&host.kvm, &vm_fd, config.cpus, host.tsc, entry)
        .context("create the vCPUs")?;
    let vcpus = Vcpus::start(vcpus, &bus, &parts.termination).context("start the vCPUs")?;
    vcpus.set_paused(false);
    Ok(Vm {
        host,
        vcpus,
        bus,
        vm_fd,
        ram,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupted_call_is_made_again() {
        let mut errors = [libc::EINTR, libc::EINTR, libc::EBUSY, 0].into_iter();
        let outcome =
            retry_if_interrupted::<()>(|| Err(kvm_ioctls::Error::new(errors.next().unwrap())));
        assert_eq!(outcome.unwrap_err().errno(), libc::EBUSY);
    }
}
