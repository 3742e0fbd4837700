//! The files and directories that the guest has open.

use std::collections::HashMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libc::{S_IFDIR, S_IFREG};
use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, OFlags, RawDir, SeekFrom, seek};
use rustix::io::{Errno, ReadWriteFlags, Result, pread, pwrite, pwritev2};
use zerocopy::IntoBytes;

use super::node::{Node, kind_of_entry};
use super::tree::Tree;
use super::wire::{DirectoryEntry, MAX_DATA, ROOT, Transfer, WRITE_FROM_CACHE, WRITE_KILL_SUIDGID};

pub struct Handle {
    pub node: Rc<Node>,
    pub file: OwnedFd,
}

#[derive(Default)]
pub struct Handles {
    open: HashMap<u64, Handle>,
    last_number: u64,
}

/// Those of the guest's flags that the host is told. Appending is decided at each write.
pub fn access(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

impl Handles {
    pub fn add(&mut self, node: Rc<Node>, file: OwnedFd) -> u64 {
        self.last_number += 1;
        self.open.insert(self.last_number, Handle { node, file });
        self.last_number
    }

    pub fn get(&self, number: u64) -> Result<&Handle> {
        self.open.get(&number).ok_or(Errno::BADF)
    }

    pub fn close(&mut self, number: u64) {
        self.open.remove(&number);
    }
}

impl Handle {
    pub fn read(&self, transfer: &Transfer) -> Result<Vec<u8>> {
        let size = transfer.size.min(MAX_DATA) as usize;
        let mut data = Vec::with_capacity(size);
        // The guest takes a short read for the end of the file.
        while data.len() < size {
            let offset = transfer.offset.saturating_add(data.len() as u64);
            if pread(&self.file, spare_capacity(&mut data), offset)? == 0 {
                break;
            }
        }
        data.truncate(size);
        Ok(data)
    }

    pub fn write(&self, transfer: &Transfer, data: &[u8]) -> Result<u32> {
        if transfer.transfer_flags & WRITE_KILL_SUIDGID != 0 {
            self.node.drop_privileges()?;
        }
        // Only the host knows where the end is, if others append too.
        let appends = transfer.open_flags & OFlags::APPEND.bits() != 0
            && transfer.transfer_flags & WRITE_FROM_CACHE == 0;
        let written = if appends {
            pwritev2(&self.file, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND)?
        } else {
            pwrite(&self.file, data, transfer.offset)?
        };
        written.try_into().map_err(|_| Errno::IO)
    }

    pub fn list(&self, tree: &mut Tree, transfer: &Transfer) -> Result<Vec<u8>> {
        seek(&self.file, SeekFrom::Start(transfer.offset))?;
        let (mut listing, mut buffer) = (Vec::new(), [MaybeUninit::uninit(); 4096]);
        let mut entries = RawDir::new(&self.file, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let kind = match entry.file_type() {
                FileType::Unknown => 0,
                kind if kind.as_raw_mode() == S_IFREG => kind_of_entry(&self.file, name),
                kind => kind.as_raw_mode(),
            };
            let inode = tree.inode_number((self.node.identity.0, entry.ino()));
            if !append(
                &mut listing,
                transfer,
                (inode, entry.next_entry_cookie(), kind),
                name,
            ) {
                break;
            }
        }
        Ok(listing)
    }
}

pub fn list_shares(tree: &Tree, transfer: &Transfer) -> Vec<u8> {
    let mut listing = Vec::new();
    for (index, share) in (0..)
        .zip(&tree.shares)
        .filter(|(index, _)| *index >= transfer.offset)
    {
        let kind = share.kind & S_IFDIR;
        if !append(
            &mut listing,
            transfer,
            (ROOT + 1 + index, index + 1, kind),
            index.to_string().as_bytes(),
        ) {
            break;
        }
    }
    listing
}

/// Says whether there was room.
fn append(
    listing: &mut Vec<u8>,
    transfer: &Transfer,
    (inode, next, kind): (u64, u64, u32),
    name: &[u8],
) -> bool {
    let end = (listing.len() + size_of::<DirectoryEntry>() + name.len()).next_multiple_of(8);
    let fits = end <= transfer.size.min(MAX_DATA) as usize;
    if fits {
        let name_length = name.len().try_into().unwrap_or(0);
        listing.extend(
            DirectoryEntry {
                inode,
                next,
                name_length,
                kind: kind >> 12,
            }
            .as_bytes(),
        );
        listing.extend(name);
        listing.resize(end, 0);
    }
    fits
}
