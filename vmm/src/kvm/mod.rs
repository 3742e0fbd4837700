//! The KVM engine: our own VMM, inside the runner. All that is particular to x86-64 is in `x86_64`.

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
use kvm_ioctls::{Kvm, VmFd};

use self::bus::Bus;
use self::memory::Ram;
use self::vcpu::Vcpus;
use self::x86_64 as architecture;
use crate::machine::{KERNEL_ARGUMENTS, Launch, Machine, MachineConfig, Parts};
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

/// Names the host's CPU and what KVM offers of it.
pub fn processor() -> io::Result<String> {
    Ok(format!(
        "{:?}",
        architecture::Processor::of_host(&Kvm::new()?)?
    ))
}

/// What must be opened before the jail closes.
struct Host {
    kvm: Kvm,
    /// Only a snapshot needs it.
    page_map: io::Result<File>,
}

impl Host {
    fn page_map(&self) -> anyhow::Result<&File> {
        self.page_map
            .as_ref()
            .map_err(|error| anyhow::anyhow!("open /proc/self/pagemap: {error}"))
    }
}

struct Vm {
    host: Host,
    vcpus: Vcpus,
    bus: Arc<Bus>,
    descriptor: VmFd,
    /// KVM and the vCPUs use this mapping for as long as they exist.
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
            self.host.page_map()?,
            template,
        )?)
    }

    fn proceed(&self) -> anyhow::Result<()> {
        self.bus.proceed().context("start the devices")?;
        self.vcpus.set_paused(false);
        Ok(())
    }
}

pub(crate) fn prepare(config: &MachineConfig, parts: Parts) -> anyhow::Result<Launch> {
    let host = Host {
        kvm: Kvm::new().context("open /dev/kvm")?,
        page_map: File::open("/proc/self/pagemap"),
    };
    let open =
        |path| File::open(path).with_context(|| format!("open {}", std::path::Path::display(path)));
    let snapshot = config.snapshot.as_deref().map(open).transpose()?;
    let config = config.clone();
    Ok(Box::new(move || {
        Ok(Box::new(match snapshot {
            Some(file) => {
                snapshot::restore(host, &config, parts, &file).context("restore the snapshot")?
            }
            None => boot(host, &config, parts)?,
        }))
    }))
}

/// A VM with its memory and its devices.
fn assemble(kvm: &Kvm, ram: &Ram, parts: &mut Parts) -> anyhow::Result<(VmFd, Arc<Bus>)> {
    let vm = kvm.create_vm().context("create a VM")?;
    ram.give_to(&vm).context("give the VM its memory")?;
    architecture::add_interrupt_controller(&vm).context("create the interrupt controller")?;
    let mut devices = std::mem::take(&mut parts.devices);
    if let Some(gateway) = parts.network.take() {
        devices.push(Arc::new(Mutex::new(Net::new(gateway)?)));
    }
    devices.push(Arc::new(Mutex::new(Balloon)));
    let bus = Bus::new(&vm, &ram.memory, devices, &parts.ending).context("connect the devices")?;
    Ok((vm, Arc::new(bus)))
}

fn boot(host: Host, config: &MachineConfig, mut parts: Parts) -> anyhow::Result<Vm> {
    let ram = Ram::new(config.memory_mib).context("map the VM's memory")?;
    let (descriptor, bus) = assemble(&host.kvm, &ram, &mut parts)?;
    let arguments = format!("{KERNEL_ARGUMENTS}{}", bus.kernel_arguments());
    let entry = architecture::load_system(
        &ram.memory,
        parts.kernel,
        parts.initramfs,
        &arguments,
        config.cpus,
    )
    .context("load the kernel")?;
    let vcpus = architecture::create_vcpus(&host.kvm, &descriptor, config.cpus, entry)
        .context("create the vCPUs")?;
    let vcpus = Vcpus::start(vcpus, &bus, &parts.ending).context("start the vCPUs")?;
    vcpus.set_paused(false);
    Ok(Vm {
        host,
        vcpus,
        bus,
        descriptor,
        ram,
    })
}
