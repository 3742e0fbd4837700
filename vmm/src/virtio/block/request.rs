//! One request to a block device (5.2.6): how it is read from its descriptors, and applied to a disk.

use std::io;
use std::sync::Arc;

use virtio_bindings::virtio_blk::*;
use vm_memory::{GuestAddress, GuestMemory};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{CAPACITY, SECTOR_SIZE};
use crate::disk::{Buffers, Disk, Wait};
use crate::virtio::queue::Chain;
use crate::virtio::{DeviceError, Memory};

/// The most descriptors in a request. It is twice what the driver is told that it may use.
const MAX_DESCRIPTORS: usize = 512;

/// The start of `struct virtio_blk_req`. The data and a status byte follow it.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Header {
    /// One of `VIRTIO_BLK_T_*`.
    pub kind: U32,
    pub _reserved: U32,
    pub sector: U64,
}

/// `struct virtio_blk_discard_write_zeroes`, the data of a discard request.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
struct DiscardSegment {
    sector: U64,
    num_sectors: U32,
    _flags: U32,
}

/// A request whose descriptors have been copied, so that the guest cannot change them meanwhile.
pub struct Request {
    pub chain: Chain,
    pub header: Header,
    /// What was in the drive when the request arrived.
    disk: Option<Arc<dyn Disk>>,
    /// The guest's buffers that hold the header and then any data.
    readable: Vec<(GuestAddress, usize)>,
    /// The guest's buffers that take any data and then the status.
    writable: Vec<(GuestAddress, usize)>,
}

/// Converts a sector number to an offset in bytes, which is below `CAPACITY`.
fn byte_offset(sector: U64) -> io::Result<u64> {
    match sector.get().checked_mul(SECTOR_SIZE) {
        Some(offset) if offset < CAPACITY => Ok(offset),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

fn buffers<'a>(memory: &'a Memory, ranges: &[(GuestAddress, usize)]) -> io::Result<Buffers<'a>> {
    let pieces = ranges
        .iter()
        .flat_map(|(address, length)| memory.get_slices(*address, *length));
    let pieces = pieces.collect::<Result<_, _>>();
    Ok(Buffers(pieces.map_err(io::Error::other)?))
}

fn total(ranges: &[(GuestAddress, usize)]) -> usize {
    ranges.iter().map(|(_, length)| length).sum()
}

impl Request {
    pub fn parse(chain: Chain, disk: Option<Arc<dyn Disk>>) -> Result<Self, DeviceError> {
        let (mut readable, mut writable) = (Vec::new(), Vec::new());
        for (index, descriptor) in chain.clone().enumerate() {
            if index == MAX_DESCRIPTORS {
                return Err(DeviceError::Protocol(
                    "a block request has too many buffers",
                ));
            }
            let list = if descriptor.is_write_only() {
                &mut writable
            } else {
                &mut readable
            };
            list.push((descriptor.addr(), descriptor.len() as usize));
        }
        if total(&readable) < size_of::<Header>() || total(&writable) == 0 {
            return Err(DeviceError::Protocol(
                "a block request lacks its header or its status byte",
            ));
        }
        let mut header = Header::new_zeroed();
        buffers(chain.memory(), &readable)?.copy_to(header.as_mut_bytes());
        Ok(Self {
            chain,
            header,
            disk,
            readable,
            writable,
        })
    }

    pub fn kind(&self) -> u32 {
        self.header.kind.get()
    }

    /// Returns the number of bytes that the guest has given with the request, or has room for.
    pub fn data_length(&self) -> usize {
        total(&self.readable) - size_of::<Header>() + total(&self.writable) - 1
    }

    fn input(&self) -> io::Result<Buffers<'_>> {
        Ok(buffers(self.chain.memory(), &self.readable)?.part(size_of::<Header>()..usize::MAX))
    }

    /// Applies the request to its disk. `wait` matters only to a read.
    pub fn execute(&self, wait: Wait) -> io::Result<()> {
        let offset = byte_offset(self.header.sector)?;
        match (self.kind(), &self.disk) {
            (VIRTIO_BLK_T_IN, disk) => {
                let output = buffers(self.chain.memory(), &self.writable)?;
                let output = output.part(0..output.len() - 1);
                match disk {
                    Some(disk) => disk.read(offset, &output, wait)?,
                    None => output.fill_with_zeros(),
                }
                Ok(())
            }
            (VIRTIO_BLK_T_OUT, Some(disk)) => disk.write(offset, &self.input()?),
            (VIRTIO_BLK_T_FLUSH, Some(disk)) => disk.flush(),
            (VIRTIO_BLK_T_FLUSH, None) => Ok(()),
            (VIRTIO_BLK_T_DISCARD, Some(disk)) => {
                let mut segment = DiscardSegment::new_zeroed();
                self.input()?.copy_to(segment.as_mut_bytes());
                let length = u64::from(segment.num_sectors.get()) * SECTOR_SIZE;
                disk.discard(byte_offset(segment.sector)?, length)
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Writes one of `VIRTIO_BLK_S_*` to the last writable byte, and returns the number of writable bytes.
    pub fn set_status(&self, status: u32) -> io::Result<usize> {
        let output = buffers(self.chain.memory(), &self.writable)?;
        let length = output.len();
        output
            .part(length - 1..length)
            .copy_from(&status.to_le_bytes());
        Ok(length)
    }
}
