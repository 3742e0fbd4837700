//! Which of QEMU's vhost-user front ends carries each of our devices.
//!
//! QEMU refuses to save a VM that has its vsock or file system front end, but not its block front end, which only
//! passes queues and a configuration space through. So that one carries every device, and the guest's kernel finds
//! the true device id in the configuration space. `scripts/guest-kernel/clones/device_id.c` is the other side.

use std::fs::File;

use anyhow::bail;
use elf::ElfStream;
use elf::endian::LittleEndian;
use elf::note::Note;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_FS, VIRTIO_ID_VSOCK};

use crate::virtio::{Description, MAX_QUEUE_SIZE};

/// Where the magic number and then the id are. None of our devices has that much configuration.
const TRUE_ID_MAGIC_OFFSET: usize = 48;
const TRUE_ID_MAGIC: &[u8] = b"BHID";
/// The name of the ELF note that marks a kernel with the changes in `scripts/guest-kernel/clones/`.
const NOTE_NAME: &str = "Bulkhead";

/// How a VM's devices are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrontEnd {
    /// All through `vhost-user-blk`.
    Block,
    /// Each through the front end of its own kind, for the first release's kernel. Such a VM cannot be saved.
    Native,
}

/// Returns whether this `vmlinux` can run in a VM that QEMU is able to save.
pub fn is_kernel_for_snapshots(kernel: &File) -> bool {
    let has_note = || {
        let mut elf = ElfStream::<LittleEndian, _>::open_stream(kernel).ok()?;
        let notes = *elf.section_header_by_name(".notes").ok()??;
        let is_ours = |note| matches!(note, Note::Unknown(note) if note.name_str().is_ok_and(|name| name == NOTE_NAME));
        Some(elf.section_data_as_notes(&notes).ok()?.any(is_ours))
    };
    has_note().unwrap_or(false)
}

impl FrontEnd {
    /// Returns the model and the options for QEMU's `-device`.
    pub fn model(self, device: &Description) -> anyhow::Result<String> {
        let queues = device.queues + device.unused_queues;
        Ok(match (self, device.kind) {
            (Self::Block, _) | (Self::Native, VIRTIO_ID_BLOCK) => {
                format!("vhost-user-blk,num-queues={queues},queue-size={MAX_QUEUE_SIZE}")
            }
            (Self::Native, VIRTIO_ID_FS) => format!(
                "vhost-user-fs-device,queue-size={MAX_QUEUE_SIZE},tag={}",
                bulkhead_protocol::mounts::TAG
            ),
            (Self::Native, VIRTIO_ID_VSOCK) => "vhost-user-vsock-device".to_owned(),
            (Self::Native, other) => {
                bail!("QEMU has no vhost-user front end for virtio device {other}")
            }
        })
    }

    /// Returns the device as QEMU is to see it.
    pub fn present(self, mut device: Description) -> Description {
        if self == Self::Block {
            device.config.resize(TRUE_ID_MAGIC_OFFSET, 0);
            device.config.extend(TRUE_ID_MAGIC);
            device.config.extend(device.kind.to_le_bytes());
        }
        device
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_program_and_a_file_that_is_no_elf_are_not_taken_for_our_kernel() {
        assert!(!is_kernel_for_snapshots(
            &File::open("/proc/self/exe").unwrap()
        ));
        assert!(!is_kernel_for_snapshots(&tempfile::tempfile().unwrap()));
    }
}
