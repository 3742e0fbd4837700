//! The QEMU engine: `-M microvm` under software emulation. QEMU supplies the CPUs, memory, interrupt controller,
//! serial port, balloon and network card; our devices reach it over vhost-user.

mod command;
mod vhost_user;

use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, set_parent_process_death_signal,
};
use serde::{Deserialize, Serialize};

use crate::machine::{Console, Launch, Machine, MachineConfig, Parts, Termination};
use crate::{jail, lock};

/// The emulator's name on `PATH`.
pub const PROGRAM: &str = "qemu-system-x86_64";
/// How long the host's TSC is watched to measure its frequency.
const TSC_CALIBRATION_TIME: Duration = Duration::from_millis(20);

/// What the QEMU engine needs to know of the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qemu {
    program: PathBuf,
    /// The frequency of the host's TSC. The guest reads that counter, and cannot calibrate it against emulated timers.
    tsc_khz: u64,
}

impl Qemu {
    /// Uses the emulator at `program`. It blocks for a moment, to measure the host's TSC.
    pub fn new(program: PathBuf) -> Self {
        let start = TscReading::take();
        std::thread::sleep(TSC_CALIBRATION_TIME);
        let end = TscReading::take();
        let ticks = u128::from(end.ticks.wrapping_sub(start.ticks));
        let khz = ticks * 1_000_000 / (end.time - start.time).as_nanos().max(1);
        Self {
            program,
            tsc_khz: khz.try_into().unwrap_or(u64::MAX),
        }
    }
}

/// The host's TSC and its clock at one moment.
struct TscReading {
    ticks: u64,
    time: Instant,
    /// The ticks that passed while the clock was read.
    uncertainty: u64,
}

impl TscReading {
    /// Returns the most precise of several readings, which is one that was not preempted.
    fn take() -> Self {
        const READINGS: usize = 16;
        let mut best = Self::take_once();
        for _ in 1..READINGS {
            best = std::cmp::min_by_key(best, Self::take_once(), |reading| reading.uncertainty);
        }
        best
    }

    fn take_once() -> Self {
        // SAFETY: every x86-64 CPU has RDTSC.
        let read_tsc = || unsafe { std::arch::x86_64::_rdtsc() };
        let ticks = read_tsc();
        let time = Instant::now();
        Self {
            ticks,
            time,
            uncertainty: read_tsc().wrapping_sub(ticks),
        }
    }
}

/// A running QEMU, which is a child of the runner.
struct QemuProcess {
    pidfd: OwnedFd,
    /// The thread that reads the console, and ends once it has reaped QEMU.
    reaper: Mutex<Option<JoinHandle<()>>>,
}

impl QemuProcess {
    fn signal(&self, signal: Signal) {
        match pidfd_send_signal(&self.pidfd, signal) {
            // A QEMU that has already ended runs no guest code either.
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => tracing::warn!("send QEMU {signal:?}: {error}"),
        }
    }
}

impl Machine for QemuProcess {
    fn set_paused(&self, paused: bool) {
        self.signal(if paused { Signal::STOP } else { Signal::CONT });
    }

    fn stop(&self) {
        self.signal(Signal::KILL);
        // The lock is held during the join, so that a second caller also waits for QEMU to be gone.
        let mut reaper = lock(&self.reaper);
        if let Some(thread) = reaper.take() {
            // This fails only after a panic, which ends the runner first.
            let _ = thread.join();
        }
    }
}

/// Starts QEMU in its jail. The returned function starts the threads that serve its devices and read its console.
pub(crate) fn prepare(config: &MachineConfig, qemu: &Qemu, parts: Parts) -> anyhow::Result<Launch> {
    let pairs: io::Result<Vec<_>> = parts.devices.iter().map(|_| UnixStream::pair()).collect();
    let (back_ends, front_ends): (Vec<_>, Vec<_>) = pairs?.into_iter().unzip();
    let (child, console) = spawn(config, qemu, &parts, &front_ends)?;
    let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).context("watch QEMU")?;

    let Parts {
        devices,
        termination,
        ..
    } = parts;
    Ok(Box::new(move || {
        for (device, socket) in devices.into_iter().zip(back_ends) {
            let termination = termination.clone();
            crate::spawn("vhost-user", move || {
                vhost_user::serve(socket, device, termination)
            })?;
        }
        let reaper = crate::spawn("console", move || {
            wait_for_exit(child, console, &termination)
        })?;
        Ok(Box::new(QemuProcess {
            pidfd,
            reaper: Mutex::new(Some(reaper)),
        }))
    }))
}

/// Returns QEMU's process, and the pipe that carries both the guest's console and QEMU's own errors.
fn spawn(
    config: &MachineConfig,
    qemu: &Qemu,
    parts: &Parts,
    device_sockets: &[UnixStream],
) -> anyhow::Result<(Child, PipeReader)> {
    let mut inherited: Vec<RawFd> = device_sockets
        .iter()
        .chain(&parts.network)
        .map(AsRawFd::as_raw_fd)
        .collect();
    inherited.extend([parts.kernel.as_raw_fd(), parts.initramfs.as_raw_fd()]);
    let (console, console_writer) = io::pipe()?;
    let program = qemu.program.clone();
    let kernel = parts.kernel.try_clone()?;

    let mut command = command::build(config, qemu, parts, device_sockets)?;
    command
        .stdin(Stdio::null())
        .stdout(console_writer.try_clone()?)
        .stderr(console_writer);
    // SAFETY: the runner has one thread, so the child may do anything, and the inherited descriptors are still open.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            for descriptor in &inherited {
                fcntl_setfd(BorrowedFd::borrow_raw(*descriptor), FdFlags::empty())?;
            }
            jail::confine_emulator(&program, &kernel).map_err(io::Error::other)
        });
    }
    let child = command
        .spawn()
        .with_context(|| format!("start {}", qemu.program.display()))?;
    Ok((child, console))
}

/// Reads the console to its end, and only then reports why QEMU exited, so that the report has the last lines.
fn wait_for_exit(mut child: Child, mut console: PipeReader, termination: &Arc<Termination>) {
    if let Err(error) = io::copy(&mut console, &mut Console(termination.clone())) {
        tracing::warn!("read the guest's console: {error}");
    }
    match child.wait() {
        // With `-no-reboot`, a triple fault makes QEMU exit normally.
        Ok(status) if status.success() => termination.report("the guest panicked or reset"),
        Ok(status) => termination.report(format!("QEMU ended with {status}")),
        Err(error) => termination.report(format!("QEMU was lost: {error}")),
    }
}
