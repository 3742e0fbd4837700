//! Other architectures than the host's. Their programs run through the host's `qemu-user-static`, which a guest gets
//! before its workload starts.

use std::path::PathBuf;

use bulkhead_protocol::{Emulator, Request};
use bulkhead_vmm::client::Runner;
use tokio::io::AsyncReadExt;

use crate::error::{Context, Result};
use crate::host::find_program;

const PACKAGE: &str = "qemu-user-static";

// These have their names from `elf.h`.
const ELFCLASS32: u8 = 1;
const ELFCLASS64: u8 = 2;
const ELFDATA2LSB: u8 = 1;
const ELFDATA2MSB: u8 = 2;
const EV_CURRENT: u8 = 1;
const ET_EXEC: u16 = 2;

/// An architecture that can be emulated.
pub struct Architecture {
    /// Its name in an image's platform.
    pub name: &'static str,
    /// Its name in QEMU.
    qemu_name: &'static str,
    /// The class, byte order and machine in the ELF header of its programs.
    elf: (u8, u8, u16),
}

const fn architecture(
    name: &'static str,
    qemu_name: &'static str,
    elf: (u8, u8, u16),
) -> Architecture {
    Architecture {
        name,
        qemu_name,
        elf,
    }
}

/// Those for which Docker's official images are built, but for x86.
pub const ARCHITECTURES: [Architecture; 5] = [
    architecture("arm64", "aarch64", (ELFCLASS64, ELFDATA2LSB, 183)),
    architecture("arm", "arm", (ELFCLASS32, ELFDATA2LSB, 40)),
    architecture("ppc64le", "ppc64le", (ELFCLASS64, ELFDATA2LSB, 21)),
    architecture("riscv64", "riscv64", (ELFCLASS64, ELFDATA2LSB, 243)),
    architecture("s390x", "s390x", (ELFCLASS64, ELFDATA2MSB, 22)),
];

impl Architecture {
    /// Returns the architecture with this name, if it is one that is emulated.
    pub fn named(name: &str) -> Option<&'static Self> {
        ARCHITECTURES.iter().find(|known| known.name == name)
    }

    /// Looks for the emulator. The error says what to install.
    pub fn find_emulator(&self) -> Result<PathBuf> {
        let program = format!("qemu-{}-static", self.qemu_name);
        tokio::task::block_in_place(|| find_program(&program, PACKAGE))
            .map_err(|error| error.prefixed(format_args!("the image is for linux/{}", self.name)))
    }

    /// Describes the start of an ELF header, up to its machine. Any system ABI will do, and a shared object as well as
    /// an executable.
    fn emulator(&self) -> Emulator {
        let (class, byte_order, machine) = self.elf;
        let encode = |number: u16| match byte_order {
            ELFDATA2LSB => number.to_le_bytes(),
            _ => number.to_be_bytes(),
        };
        let identity = [0x7f, b'E', b'L', b'F', class, byte_order, EV_CURRENT];
        Emulator {
            name: format!("qemu-{}", self.qemu_name),
            magic: [&identity[..], &[0; 9], &encode(ET_EXEC), &encode(machine)].concat(),
            mask: [&[0xff; 7][..], &[0; 9], &encode(!1), &[0xff; 2]].concat(),
        }
    }

    /// Gives the guest of `runner` the emulator, if the host has it. An image may be mislabelled and need none, so its
    /// lack is left for the program to run into.
    pub async fn add_to(&self, runner: &Runner) -> Result<()> {
        let Ok(path) = self.find_emulator() else {
            return Ok(());
        };
        let action = format!("send {} to the guest", path.display());
        let mut program = tokio::fs::File::open(&path).await.context(&action)?;
        let ((), mut guest) = runner
            .call_init(&Request::AddEmulator(self.emulator()))
            .await?;
        let send = async {
            let mut buffer = vec![0; 1 << 20];
            while let count @ 1.. = program.read(&mut buffer).await? {
                guest.writer.data(&buffer[..count]).await?;
            }
            guest.writer.end().await
        };
        // A guest that has failed says why, and that is the cause of any error in sending.
        let sent = send.await.context(&action);
        drop(guest.writer);
        guest.reader.reply::<()>().await?;
        sent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_emulator_takes_its_own_programs_and_not_the_hosts() {
        let takes = |name, header: &[u8]| {
            let Emulator { magic, mask, .. } = Architecture::named(name).unwrap().emulator();
            (0..magic.len()).all(|index| header[index] & mask[index] == magic[index])
        };
        let arm64 = b"\x7fELF\x02\x01\x01\x03\0\0\0\0\0\0\0\0\x03\0\xb7\0";
        let s390x = b"\x7fELF\x02\x02\x01\0\0\0\0\0\0\0\0\0\0\x02\0\x16";
        assert!(takes("arm64", arm64) && takes("s390x", s390x) && !takes("arm", arm64));
        let own = std::fs::read("/proc/self/exe").unwrap();
        assert!(!ARCHITECTURES.iter().any(|other| takes(other.name, &own)));
    }
}
