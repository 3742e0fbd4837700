//! Empty ext4 file systems, made once by `mke2fs` and then copied.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};

use super::{Disk, LayeredDisk, SIZE};

const BLOCK: usize = 4096;

/// What a file system is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Written by a builder, and then only read: it needs no journal.
    Image,
    /// Written by a container, whose VM may end at any moment.
    Container,
    /// The same, of this many bytes.
    Limited(u64),
}

/// The few blocks of an empty file system that are not zeros.
pub struct BlankDisk {
    size: u64,
    blocks: Vec<(u64, [u8; BLOCK])>,
}

impl BlankDisk {
    /// Runs the `mke2fs` at `program` on an empty file.
    pub fn format(program: &Path, purpose: Purpose) -> io::Result<Self> {
        let file = File::from(memfd_create("blank-disk", MemfdFlags::CLOEXEC)?);
        let size = if let Purpose::Limited(size) = purpose {
            size - size % BLOCK as u64
        } else {
            SIZE
        };
        file.set_len(size)?;
        // Naming every feature keeps the host's mke2fs.conf out of it. Backup superblocks would be most of the copy.
        let features = "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file,\
                        huge_file,uninit_bg,dir_nlink,extra_isize";
        let mut command = Command::new(program);
        command.args([
            "-q", "-F", "-b4096", "-I256", "-i16384", "-m0", "-O", features,
        ]);
        command.args([
            "-E",
            "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0",
        ]);
        if purpose != Purpose::Image {
            let mebibytes = (size >> 25).clamp(4, 64);
            command.args(["-J", &format!("size={mebibytes}")]);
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
        let (mut blocks, mut offset) = (Vec::new(), 0);
        while let Ok(found) = seek(&file, SeekFrom::Data(offset)) {
            let mut block = [0; BLOCK];
            file.read_exact_at(&mut block, found)?;
            blocks.extend((block != [0; BLOCK]).then_some((found, block)));
            offset = found + BLOCK as u64;
        }
        Ok(Self { size, blocks })
    }

    /// Makes the empty `file` a container's disk.
    pub fn write_flat(&self, file: &File) -> io::Result<()> {
        file.set_len(self.size)?;
        self.blocks
            .iter()
            .try_for_each(|(offset, block)| file.write_all_at(block, *offset))
    }

    /// Makes the empty `file` the bottom delta of every image.
    pub fn write_delta(&self, file: File) -> io::Result<()> {
        let mut disk = LayeredDisk::new(Vec::new(), Some(file))?;
        self.blocks
            .iter()
            .try_for_each(|(offset, block)| disk.write(*offset, block))?;
        disk.seal()
    }
}
