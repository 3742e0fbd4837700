//! QEMU's command line, and the guest kernel's under QEMU.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::bail;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_FS, VIRTIO_ID_VSOCK};

use super::Qemu;
use crate::machine::{KERNEL_ARGUMENTS, MachineConfig, Parts};
use crate::network::MTU;
use crate::{descriptor_path, lock};

/// The frequency of the guest kernel's timer tick.
const CONFIG_HZ: u64 = 100;

/// Builds the command that runs the VM. `sockets` has QEMU's end of a vhost-user connection for each of the devices.
pub fn build(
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
    option("-append", &kernel_arguments(qemu.tsc_khz));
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
        // This is QEMU's own device, since 7.2's vhost-user one sends its messages in an order that the protocol
        // forbids. Without a control queue it filters nothing, like the KVM engine's.
        let disabled = [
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
                disabled.join("=off,")
            ),
        );
    }
    option("-device", "virtio-balloon-device,free-page-reporting=on");
    command.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
    Ok(command)
}

fn kernel_arguments(tsc_khz: u64) -> String {
    // Without `lpj`, each further CPU would spin for 0.3 s to measure it.
    let loops_per_jiffy = tsc_khz.saturating_mul(1000 / CONFIG_HZ);
    // `init_on_alloc`: a device's write does not invalidate code translated from that page, but the guest clearing the
    // page first does.
    // `mitigations`: speculation barriers mean nothing to an emulator, and each retpoline costs it two searches for a
    // translated block.
    format!(
        "{KERNEL_ARGUMENTS} tsc_early_khz={tsc_khz} tsc=reliable lpj={loops_per_jiffy} init_on_alloc=1 mitigations=off"
    )
}
