//! The QEMU engine: `-M microvm` under software emulation. QEMU supplies the CPUs, memory, interrupt controller,
//! serial port, balloon and network card; our devices reach it over vhost-user.

mod command;
mod extents;
mod front_end;
mod memory;
mod monitor;
mod process;
mod snapshot;
mod tsc;
mod vhost_user;

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use bulkhead_protocol::memory::Grant;

use self::command::{Invocation, Start};
use self::front_end::FrontEnd;
pub use self::front_end::is_kernel_for_snapshots;
use self::memory::Ram;
use self::monitor::Monitor;
use self::process::Process;
use self::snapshot::Header;
pub use self::snapshot::shared_page_array;
use self::vhost_user::Transport;
use crate::lock;
use crate::machine::{Launch, Machine, MachineConfig, Parts, Qemu};
use crate::virtio::Device;

/// The emulator's name on `PATH`.
pub const PROGRAM: &str = "qemu-system-x86_64";

/// The most that a VM grows to by itself. QEMU fills about 100 KiB of tables for each GiB that a VM could have.
pub const MAX_GROWN_MEMORY_MIB: u32 = 64 << 10;

impl Qemu {
    /// Uses the emulator at `program`. It blocks for a moment, to ask for its version and measure the host's TSC.
    pub fn new(program: PathBuf) -> io::Result<Self> {
        let asked = Command::new(&program)
            .arg("--version")
            .stdout(Stdio::piped())
            .spawn()?;
        let tsc_khz = tsc::measure_khz();
        let answer = asked.wait_with_output()?.stdout;
        Ok(Self {
            program,
            major_version: major_version(&String::from_utf8_lossy(&answer))
                .ok_or_else(|| io::Error::other("its --version names no version of QEMU"))?,
            tsc_khz,
        })
    }

    /// Returns the emulator's path.
    pub fn program(&self) -> &Path {
        &self.program
    }
}

/// Finds the 7 in "QEMU emulator version 7.2.15 (Debian ...)".
fn major_version(banner: &str) -> Option<u32> {
    let (_, version) = banner.split_once("version ")?;
    version.split('.').next()?.parse().ok()
}

/// A VM under QEMU. The runner has one, and keeps it until it exits.
struct Vm {
    process: Process,
    monitor: Mutex<Monitor>,
    ram: Ram,
    devices: Vec<Arc<Mutex<dyn Device>>>,
    transports: Vec<Transport>,
    front_end: FrontEnd,
    cpus: u8,
    /// The frequency that the guest was told at its boot.
    tsc_khz: u64,
}

impl Machine for Vm {
    fn set_paused(&self, paused: bool) {
        self.process.set_paused(paused);
    }

    fn stop(&self) {
        self.process.kill();
    }

    fn save(&self, file: &File) -> anyhow::Result<()> {
        ensure!(
            self.front_end == FrontEnd::Block,
            "this VM booted the guest kernel of an earlier release, which QEMU cannot save: restart the container"
        );
        snapshot::save(self, file)
    }

    fn resume_clone(&self) -> anyhow::Result<()> {
        lock(&self.monitor).execute("cont", ())
    }

    fn set_devices_paused(&self, paused: bool) -> anyhow::Result<()> {
        if paused {
            self.process.wait_until_stopped()?;
        }
        Ok((self.transports.iter()).try_for_each(|transport| transport.set_held(paused))?)
    }

    fn write_memory(&self, mut file: &File) -> io::Result<u64> {
        self.ram.save(file)?;
        file.sync_data()?;
        file.stream_position()
    }

    fn discard_memory(&self) -> io::Result<()> {
        self.ram.discard()
    }

    fn read_memory(&self, mut file: &File) -> io::Result<()> {
        file.rewind()?;
        self.ram.load(file)
    }

    fn boot_memory_mib(&self) -> u32 {
        self.ram.layout.total_mib
    }

    /// QEMU has all of the memory from its start, so nothing but the guest's own kernel keeps it to the grant.
    fn grow(&self, mebibytes: u32) -> anyhow::Result<Grant> {
        Ok(self.ram.layout.growth_ranges(mebibytes).collect())
    }
}

/// Starts QEMU in its jail. The returned function starts the threads that serve its devices and read its console, and
/// then loads the snapshot, if there is one.
pub(crate) fn prepare(config: &MachineConfig, qemu: &Qemu, parts: Parts) -> anyhow::Result<Launch> {
    let Parts {
        kernel,
        initramfs,
        devices,
        network,
        termination,
        snapshot,
    } = parts;
    let header = snapshot
        .as_ref()
        .map(|snapshot| Header::read(&snapshot.file)?.check_fits(config, qemu))
        .transpose()
        .context("restore the snapshot")?;
    let front_end = if header.is_some() || is_kernel_for_snapshots(&kernel) {
        FrontEnd::Block
    } else {
        FrontEnd::Native
    };
    let (snapshot, page_array) = snapshot.map(|one| (one.file, one.shared_memory)).unzip();
    let (ram, start) = match &header {
        Some(header) => (header.new_ram(page_array.flatten()), Start::Restore),
        None => (
            Ram::for_boot(config, front_end),
            Start::Boot { kernel, initramfs },
        ),
    };
    let ram = ram.context("make the VM's memory")?;
    let (cpus, tsc_khz) = header.map_or((config.cpus, qemu.tsc_khz), |header| {
        (header.cpus, header.tsc_khz.get())
    });

    let (monitor, monitor_end) = UnixStream::pair()?;
    let mut back_ends = Vec::new();
    let mut device_ends = Vec::new();
    for device in &devices {
        let (ours, theirs) = UnixStream::pair()?;
        back_ends.push(ours);
        device_ends.push((front_end.model(&lock(device).describe())?, theirs));
    }
    let spawned = process::spawn(&Invocation {
        qemu,
        cpus,
        ram: &ram,
        start,
        monitor: monitor_end,
        devices: device_ends,
        network,
    })?;

    Ok(Box::new(move || {
        let mut transports = Vec::new();
        for (device, socket) in devices.iter().cloned().zip(back_ends) {
            let description = front_end.present(lock(&device).describe());
            let (termination, unused) = (termination.clone(), ram.layout.page_array_range());
            let transport = Transport::new(device, description, unused, termination);
            transports.push(transport.clone());
            crate::spawn("vhost-user", move || transport.serve(socket))?;
        }
        let vm = Vm {
            process: spawned.watch(termination.clone())?,
            monitor: Mutex::new(Monitor::new(monitor)?),
            ram,
            devices,
            transports,
            front_end,
            cpus,
            tsc_khz,
        };
        if let Some(file) = snapshot
            && let Err(error) = snapshot::restore(&vm, &file)
        {
            // QEMU says on its console why it could not load the state.
            vm.stop();
            let cause = format!("restore the snapshot: {error:#}");
            anyhow::bail!(crate::machine::with_console_tail(
                &cause,
                &termination.console_tail()
            ));
        }
        Ok(Box::new(vm))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_major_version_is_found_in_each_banner() {
        let debian = "QEMU emulator version 7.2.15 (Debian 1:7.2+dfsg-7+deb12u12)\nCopyright";
        assert_eq!(major_version(debian), Some(7));
        assert_eq!(major_version("QEMU emulator version 10.0.2\n"), Some(10));
        assert_eq!(major_version("usage: something else"), None);
    }
}
