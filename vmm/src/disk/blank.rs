//! Empty ext4 file systems. The daemon has `mke2fs` make one, keeps its few non-zero blocks in memory, and copies those
//! into each new disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};

use super::{Disk, LayeredDisk, SIZE};

const BLOCK_SIZE: usize = 4096;
/// The ext4 features. Naming them all, after `none`, keeps the host's `mke2fs.conf` out of the result.
const FEATURES: &str = "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file,\
                        huge_file,uninit_bg,dir_nlink,extra_isize";
/// The extended options. Inode tables, the journal and backup superblocks would otherwise be most of each copy.
const EXTENDED_OPTIONS: &str = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0";

/// What a file system is for, which decides its size and whether it has a journal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// An image's root. A builder VM writes it and then it is only read, so it has no journal.
    Image,
    /// A container's own disk. It has a journal, because the VM may end at any moment.
    Container,
    /// A container's own disk of this many bytes, rounded down to whole blocks.
    Limited(u64),
}

/// An empty file system, held in memory as its blocks that are not zeros.
pub struct BlankDisk {
    size: u64,
    /// Each block, after its offset in bytes.
    blocks: Vec<(u64, [u8; BLOCK_SIZE])>,
}

impl BlankDisk {
    /// Makes a file system by running the `mke2fs` at `program` on a file in memory.
    pub fn format(program: &Path, purpose: Purpose) -> io::Result<Self> {
        let size = match purpose {
            Purpose::Limited(size) => size - size % BLOCK_SIZE as u64,
            Purpose::Image | Purpose::Container => SIZE,
        };
        let file = File::from(memfd_create("blank-disk", MemfdFlags::CLOEXEC)?);
        file.set_len(size)?;

        let mut command = Command::new(program);
        // Blocks of 4 KiB, an inode of 256 bytes for each 16 KiB, and nothing reserved for root.
        command.args(["-q", "-F", "-b4096", "-I256", "-i16384", "-m0"]);
        command.args(["-O", FEATURES, "-E", EXTENDED_OPTIONS]);
        if purpose != Purpose::Image {
            let journal_mib = ((size >> 20) / 32).clamp(4, 64);
            command.args(["-J", &format!("size={journal_mib}")]);
        }
        let output = command
            .arg("/proc/self/fd/0")
            .stdin(file.try_clone()?)
            .output()?;
        if !output.status.success() {
            return Err(io::Error::other(format!(
                "mke2fs failed: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            )));
        }

        let mut blocks = Vec::new();
        let mut next = 0;
        // `SEEK_DATA` skips the holes, and fails after the last data.
        while let Ok(offset) = seek(&file, SeekFrom::Data(next)) {
            let mut block = [0; BLOCK_SIZE];
            file.read_exact_at(&mut block, offset)?;
            if block != [0; BLOCK_SIZE] {
                blocks.push((offset, block));
            }
            next = offset + BLOCK_SIZE as u64;
        }
        Ok(Self { size, blocks })
    }

    /// Copies the file system into the empty `file`, as a container's disk.
    pub fn write_flat(&self, file: &File) -> io::Result<()> {
        file.set_len(self.size)?;
        for (offset, block) in &self.blocks {
            file.write_all_at(block, *offset)?;
        }
        Ok(())
    }

    /// Copies the file system into the empty `file`, as the sealed delta at the bottom of every image's stack.
    pub fn write_delta(&self, file: File) -> io::Result<()> {
        let disk = LayeredDisk::new(Vec::new(), Some(file))?;
        for &(offset, mut block) in &self.blocks {
            disk.write(offset, &block.as_mut_slice().into())?;
        }
        disk.seal()
    }
}
