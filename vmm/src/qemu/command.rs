//! QEMU's command line, and the guest kernel's under QEMU.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use super::Qemu;
use super::memory::{PageArray, Ram};
use crate::descriptor_path;
use crate::machine::kernel_arguments;
use crate::network::MTU;

/// The frequency of the guest kernel's timer tick.
const CONFIG_HZ: u64 = 100;
/// What the network card does without. With no control queue it filters nothing, like the KVM engine's.
const NET_FEATURES_OFF: [&str; 7] = [
    "ctrl_vq",
    "ctrl_rx",
    "ctrl_rx_extra",
    "ctrl_vlan",
    "ctrl_mac_addr",
    "ctrl_guest_offloads",
    "guest_announce",
];

/// How the VM begins.
pub enum Start {
    Boot {
        kernel: File,
        initramfs: File,
    },
    /// It waits, stopped, for the monitor to give it a saved state.
    Restore,
}

/// All that one QEMU is started with. The sockets are QEMU's ends.
pub struct Invocation<'a> {
    pub qemu: &'a Qemu,
    pub cpus: u8,
    pub ram: &'a Ram,
    pub start: Start,
    pub monitor: UnixStream,
    /// The `-device` model and the vhost-user connection of each of our devices.
    pub devices: Vec<(String, UnixStream)>,
    pub network: Option<UnixStream>,
}

/// A command line, with the descriptors that it names.
struct CommandLine {
    command: Command,
    inherited: Vec<RawFd>,
}

impl CommandLine {
    fn option(&mut self, name: &str, value: impl AsRef<str>) {
        self.command.args([name, value.as_ref()]);
    }

    /// Lets QEMU inherit `socket`, and returns its number.
    fn number_of(&mut self, socket: impl AsFd) -> RawFd {
        self.inherited.push(socket.as_fd().as_raw_fd());
        socket.as_fd().as_raw_fd()
    }

    /// Lets QEMU inherit `file`, and returns a path by which it can open it.
    fn path_of(&mut self, file: &File) -> String {
        self.inherited.push(file.as_raw_fd());
        descriptor_path(file)
    }

    fn chardev(&mut self, id: &str, socket: &UnixStream) {
        let number = self.number_of(socket);
        self.option("-chardev", format!("socket,id={id},fd={number}"));
    }

    /// Adds a range of memory after those before it. NUMA nodes are the only way to give a microvm more than one, and
    /// without ACPI the guest never hears of them.
    fn memory(&mut self, id: &str, mebibytes: u32, backend: &str) {
        self.option("-object", format!("{backend},id={id},size={mebibytes}M"));
        self.option("-numa", format!("node,memdev={id}"));
    }

    fn file_backend(&mut self, file: &File, share: &str) -> String {
        let path = self.path_of(file);
        format!("memory-backend-file,mem-path={path},share={share}")
    }
}

impl Invocation<'_> {
    /// Returns the command that runs the VM, and the descriptors that it must inherit.
    pub fn command(&self) -> (Command, Vec<RawFd>) {
        let mut line = CommandLine {
            command: Command::new(&self.qemu.program),
            inherited: Vec::new(),
        };
        line.command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        line.option("-M", "microvm,acpi=off,x-option-roms=off,rtc=on");
        line.option("-accel", "tcg,tb-size=64");
        line.option("-cpu", cpu_model(self.qemu.major_version));
        // With one possible CPU, QEMU 7.2 drops the memory barriers that devices in another process depend on.
        let cpus = self.cpus;
        line.option("-smp", format!("{cpus},maxcpus={}", cpus.max(2)));
        line.option("-global", "virtio-mmio.force-legacy=false");
        line.option(
            "-sandbox",
            "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
        );
        line.option("-display", "none");
        line.option("-serial", "stdio");
        line.chardev("monitor", &self.monitor);
        line.option("-mon", "monitor,mode=control");
        self.add_memory(&mut line);
        self.add_devices(&mut line);
        match &self.start {
            Start::Boot { kernel, initramfs } => {
                let (kernel, initramfs) = (line.path_of(kernel), line.path_of(initramfs));
                line.option("-kernel", kernel);
                line.option("-initrd", initramfs);
                line.option("-append", self.kernel_arguments());
            }
            Start::Restore => drop(line.command.args(["-S", "-incoming", "defer"])),
        }
        (line.command, line.inherited)
    }

    fn add_memory(&self, line: &mut CommandLine) {
        let Ram { layout, .. } = self.ram;
        line.option("-m", (layout.total_mib + layout.growth_mib).to_string());
        let main = line.file_backend(&self.ram.main, "on");
        line.memory("ram", layout.main_mib(), &main);
        let page_array = match &self.ram.page_array {
            PageArray::Absent => return,
            PageArray::Own(file) => line.file_backend(file, "on"),
            PageArray::CopyOnWrite(file) => line.file_backend(file, "off"),
            PageArray::Anonymous => "memory-backend-ram".to_owned(),
        };
        line.memory("page-array", layout.page_array_mib, &page_array);
        if let Some(file) = &self.ram.growth {
            let growth = line.file_backend(file, "on");
            line.memory("growth", layout.growth_mib, &growth);
        }
    }

    fn add_devices(&self, line: &mut CommandLine) {
        for (index, (model, socket)) in self.devices.iter().enumerate() {
            let id = format!("device{index}");
            line.chardev(&id, socket);
            line.option("-device", format!("{model},chardev={id}"));
        }
        if let Some(gateway) = &self.network {
            // This is QEMU's own device, since 7.2's vhost-user one sends its messages in an order that the protocol
            // forbids.
            let number = line.number_of(gateway);
            let off = NET_FEATURES_OFF.join("=off,");
            line.option("-netdev", format!("socket,id=net,fd={number}"));
            line.option(
                "-device",
                format!("virtio-net-device,netdev=net,host_mtu={MTU},{off}=off"),
            );
        }
        line.option("-device", "virtio-balloon-device,free-page-reporting=on");
    }

    fn kernel_arguments(&self) -> String {
        let (tsc_khz, layout) = (self.qemu.tsc_khz, self.ram.layout);
        let common = kernel_arguments(layout.total_mib + layout.growth_mib);
        // Without `lpj`, each further CPU would spin for 0.3 s to measure it.
        let loops_per_jiffy = tsc_khz.saturating_mul(1000 / CONFIG_HZ);
        // `init_on_alloc`: a device's write does not invalidate code translated from that page, but the guest clearing
        // the page first does.
        // `mitigations`: speculation barriers mean nothing to an emulator, and each retpoline costs it two searches
        // for a translated block.
        format!(
            "{common} tsc_early_khz={tsc_khz} tsc=reliable lpj={loops_per_jiffy} init_on_alloc=1 \
             mitigations=off{}",
            layout.kernel_arguments()
        )
    }
}

/// With ERMS, Linux and libc copy and clear memory by the byte, which the emulator takes literally. QEMU 8 added two
/// features that have the same effect, and 7.2 refuses the name of one.
fn cpu_model(major_version: u32) -> String {
    let fast_short_strings = if major_version >= 8 {
        ",-fsrm,-fsrs"
    } else {
        ""
    };
    format!("max,-la57,-svm,-erms,-mpx{fast_short_strings}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fast_short_strings_are_turned_off_only_where_qemu_has_them() {
        assert!(!cpu_model(7).contains("fsr"));
        assert!(cpu_model(8).ends_with("-erms,-mpx,-fsrm,-fsrs"));
    }
}
