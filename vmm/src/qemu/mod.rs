//! The QEMU engine: `-M microvm` under software emulation. QEMU supplies the CPUs, memory, interrupt controller,
//! serial port, balloon and network card; our devices reach it over vhost-user.

mod vhost_user;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, set_parent_process_death_signal,
};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_FS, VIRTIO_ID_VSOCK};

use crate::machine::{Console, KERNEL_ARGUMENTS, Launch, Machine, MachineConfig, Parts};
use crate::network::MTU;
use crate::{descriptor_path, jail, lock};

/// The emulator's name on `PATH`.
pub const PROGRAM: &str = "qemu-system-x86_64";

/// What the QEMU engine needs to know of the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qemu {
    program: PathBuf,
    /// The guest reads the host's TSC, and cannot calibrate it against emulated timers.
    tsc_khz: u64,
}

impl Qemu {
    /// Uses the emulator at `program`. It takes a moment to measure the host's clock.
    pub fn new(program: PathBuf) -> Self {
        // The tightest of several readings is the one that was not preempted.
        let reading = || {
            // SAFETY: every x86-64 CPU has RDTSC.
            let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
            let samples = (0..16).map(|_| (ticks(), Instant::now(), ticks()));
            let tightest = samples.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
            tightest.map_or((0, Instant::now()), |(ticks, time, _)| (ticks, time))
        };
        let start = reading();
        std::thread::sleep(Duration::from_millis(20));
        let end = reading();
        let khz = u128::from(end.0.wrapping_sub(start.0)) * 1_000_000
            / (end.1 - start.1).as_nanos().max(1);
        Self {
            program,
            tsc_khz: khz.try_into().unwrap_or(u64::MAX),
        }
    }

    fn kernel_arguments(&self) -> String {
        const TICKS_PER_SECOND: u64 = 100;
        // Each further CPU would spin for 0.3 s to measure this.
        let loops_per_tick = self.tsc_khz.saturating_mul(1000 / TICKS_PER_SECOND);
        // A device's write does not invalidate code translated from that page; the guest clearing it first does.
        // Speculation barriers mean nothing to an emulator, and each retpoline costs it two searches for a block.
        format!(
            "{KERNEL_ARGUMENTS} tsc_early_khz={} tsc=reliable lpj={loops_per_tick} init_on_alloc=1 mitigations=off",
            self.tsc_khz
        )
    }
}

struct Child {
    process: OwnedFd,
    reaper: Mutex<Option<JoinHandle<()>>>,
}

impl Machine for Child {
    fn set_paused(&self, paused: bool) {
        let _ = pidfd_send_signal(
            &self.process,
            if paused { Signal::STOP } else { Signal::CONT },
        );
    }

    fn stop(&self) {
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
        let mut reaper = lock(&self.reaper);
        let _ = reaper.take().map(JoinHandle::join);
    }
}

fn command(
    config: &MachineConfig,
    qemu: &Qemu,
    parts: &Parts,
    sockets: &[UnixStream],
) -> anyhow::Result<Command> {
    let MachineConfig {
        memory_mib, cpus, ..
    } = config;
    let mut command = Command::new(&qemu.program);
    let mut option = |name: &str, value: &str| {
        command.args([name, value]);
    };
    option(
        "-M",
        "microvm,acpi=off,x-option-roms=off,rtc=on,memory-backend=ram",
    );
    option("-accel", "tcg,tb-size=64");
    // With ERMS, Linux and libc copy and clear memory by the byte, which the emulator takes literally.
    option("-cpu", "max,-la57,-svm,-erms,-mpx");
    // With one possible CPU, QEMU 7.2 drops the memory barriers that devices in another process depend on.
    option("-smp", &format!("{cpus},maxcpus={}", cpus.max(&2)));
    option("-m", &memory_mib.to_string());
    option(
        "-object",
        &format!("memory-backend-memfd,id=ram,size={memory_mib}M,share=on"),
    );
    option("-global", "virtio-mmio.force-legacy=false");
    option(
        "-sandbox",
        "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
    );
    option("-display", "none");
    option("-serial", "stdio");
    option("-kernel", &descriptor_path(&parts.kernel));
    option("-initrd", &descriptor_path(&parts.initramfs));
    option("-append", &qemu.kernel_arguments());
    for (index, (device, socket)) in parts.devices.iter().zip(sockets).enumerate() {
        let model = match lock(device).describe().kind {
            VIRTIO_ID_BLOCK => "vhost-user-blk,num-queues=1",
            VIRTIO_ID_FS => &format!(
                "vhost-user-fs-device,queue-size=1024,tag={}",
                bulkhead_protocol::mounts::TAG
            ),
            VIRTIO_ID_VSOCK => "vhost-user-vsock-device",
            other => bail!("QEMU has no vhost-user front end for virtio device {other}"),
        };
        option(
            "-chardev",
            &format!("socket,id=device{index},fd={}", socket.as_raw_fd()),
        );
        option("-device", &format!("{model},chardev=device{index}"));
    }
    if let Some(gateway) = &parts.network {
        // QEMU's own device, since 7.2's vhost-user one sends its messages in an order that the protocol forbids.
        // Without a control queue it filters nothing, like ours.
        let plain = [
            "ctrl_vq",
            "ctrl_rx",
            "ctrl_rx_extra",
            "ctrl_vlan",
            "ctrl_mac_addr",
            "ctrl_guest_offloads",
            "guest_announce",
        ];
        option(
            "-netdev",
            &format!("socket,id=net,fd={}", gateway.as_raw_fd()),
        );
        option(
            "-device",
            &format!(
                "virtio-net-device,netdev=net,host_mtu={MTU},{}=off",
                plain.join("=off,")
            ),
        );
    }
    option("-device", "virtio-balloon-device,free-page-reporting=on");
    command.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
    Ok(command)
}

pub(crate) fn prepare(config: &MachineConfig, qemu: &Qemu, parts: Parts) -> anyhow::Result<Launch> {
    let pairs: io::Result<Vec<_>> = parts.devices.iter().map(|_| UnixStream::pair()).collect();
    let (ours, theirs): (Vec<_>, Vec<_>) = pairs?.into_iter().unzip();
    let mut inherited: Vec<RawFd> = theirs
        .iter()
        .chain(&parts.network)
        .map(AsRawFd::as_raw_fd)
        .collect();
    inherited.extend([parts.kernel.as_raw_fd(), parts.initramfs.as_raw_fd()]);
    let (mut console, console_writer) = io::pipe()?;
    let (program, kernel) = (qemu.program.clone(), parts.kernel.try_clone()?);

    let mut command = command(config, qemu, &parts, &theirs)?;
    command
        .stdin(Stdio::null())
        .stdout(console_writer.try_clone()?)
        .stderr(console_writer);
    // SAFETY: the runner has one thread, so the child may do anything, and the inherited descriptors are still open.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            inherited
                .iter()
                .try_for_each(|raw| fcntl_setfd(BorrowedFd::borrow_raw(*raw), FdFlags::empty()))?;
            jail::confine_emulator(&program, &kernel).map_err(io::Error::other)
        });
    }
    let mut child = command
        .spawn()
        .with_context(|| format!("start {}", qemu.program.display()))?;
    let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).context("watch QEMU")?;

    let Parts {
        devices, ending, ..
    } = parts;
    Ok(Box::new(move || {
        for (device, socket) in devices.into_iter().zip(ours) {
            let ending = ending.clone();
            crate::spawn("vhost-user", move || {
                vhost_user::serve(socket, device, ending)
            })?;
        }
        let reaper = crate::spawn("console", move || {
            let _ = io::copy(&mut console, &mut Console(ending.clone()));
            match child.wait() {
                Ok(status) if status.success() => ending.report("the guest panicked or reset"),
                Ok(status) => ending.report(format!("QEMU ended with {status}")),
                Err(error) => ending.report(format!("QEMU was lost: {error}")),
            }
        })?;
        Ok(Box::new(Child {
            process,
            reaper: Mutex::new(Some(reaper)),
        }))
    }))
}
