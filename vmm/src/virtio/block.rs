//! The virtio-blk device (5.2). A VM boots before its container is known and neither engine has hotplug, so the device
//! starts empty, with a large fixed capacity, and the runner inserts a [`Disk`] later.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use tracing::{debug, warn};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{COMMON_FEATURES, Description, Device, DeviceError, Virtqueue};
use crate::disk::Disk;
use crate::lock;

/// The unit of offsets and capacities in the protocol, whatever the block size.
const SECTOR_SIZE: u64 = 512;
/// The size in bytes that every drive advertises. It exceeds that of any disk that the drive will be given.
const CAPACITY: u64 = 1 << 40;
const BLOCK_SIZE: u32 = 4096;
const SECTORS_PER_BLOCK: u32 = 8;
/// The most data buffers that the driver may put in one request.
const MAX_SEGMENTS: u32 = 126;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;
/// Data is copied between the guest and the disk in pieces of this size, so a large request allocates nothing.
const CHUNK_SIZE: usize = 128 << 10;

/// The slot for a device's disk, shared with the runner that fills it. An empty drive reads as zeros.
pub type Drive = Arc<Mutex<Option<Box<dyn Disk>>>>;

/// `struct virtio_blk_config` (5.2.4), up to the last field that our features need.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Config {
    capacity: U64,
    _size_max: U32,
    seg_max: U32,
    _geometry: U32,
    blk_size: U32,
    _topology: [u8; 8],
    _writeback_and_num_queues: [u8; 4],
    max_discard_sectors: U32,
    max_discard_seg: U32,
    discard_sector_alignment: U32,
}

/// The start of `struct virtio_blk_req` (5.2.6). The data and a status byte follow it.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct RequestHeader {
    /// One of `VIRTIO_BLK_T_*`.
    kind: U32,
    _reserved: U32,
    sector: U64,
}

/// `struct virtio_blk_discard_write_zeroes` (5.2.6), the data of a discard request.
#[repr(C)]
#[derive(FromBytes)]
struct DiscardSegment {
    sector: U64,
    num_sectors: U32,
    _flags: U32,
}

/// A block device with one queue, which serves its requests in order.
pub struct Block {
    drive: Drive,
    buffer: Vec<u8>,
}

/// Converts a sector number to an offset in bytes, which is below `CAPACITY`.
fn byte_offset(sector: U64) -> io::Result<u64> {
    match sector.get().checked_mul(SECTOR_SIZE) {
        Some(offset) if offset < CAPACITY => Ok(offset),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

impl Block {
    /// Creates a device that serves whichever disk is in `drive` when a request arrives.
    pub fn new(drive: Drive) -> Self {
        Self {
            drive,
            buffer: vec![0; CHUNK_SIZE],
        }
    }

    /// Serves one request and returns its `VIRTIO_BLK_S_*` status. `output` excludes the status byte.
    fn handle_request(&mut self, input: &mut Reader, output: &mut Writer) -> u32 {
        let Ok(header) = RequestHeader::read_from_io(&mut *input) else {
            warn!("the guest sent a block request without a whole header");
            return VIRTIO_BLK_S_IOERR;
        };
        match self.execute(&header, input, output) {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                debug!(kind = header.kind.get(), %error, "a block request is not supported");
                VIRTIO_BLK_S_UNSUPP
            }
            Err(error) => {
                let operation = match header.kind.get() {
                    VIRTIO_BLK_T_IN => "read",
                    VIRTIO_BLK_T_OUT => "write",
                    VIRTIO_BLK_T_FLUSH => "flush",
                    VIRTIO_BLK_T_DISCARD => "discard",
                    _ => "request",
                };
                warn!(sector = header.sector.get(), %error, "a disk {operation} failed");
                VIRTIO_BLK_S_IOERR
            }
        }
    }

    /// Applies a request to the disk.
    fn execute(
        &mut self,
        header: &RequestHeader,
        input: &mut Reader,
        output: &mut Writer,
    ) -> io::Result<()> {
        // The offset starts below `CAPACITY` and a chain holds less than 4 GiB, so it cannot overflow.
        let mut offset = byte_offset(header.sector)?;
        let mut drive = lock(&self.drive);
        match (header.kind.get(), drive.as_mut()) {
            (VIRTIO_BLK_T_IN, disk) => {
                while output.available_bytes() > 0 {
                    let chunk = &mut self.buffer[..output.available_bytes().min(CHUNK_SIZE)];
                    match &disk {
                        Some(disk) => disk.read(offset, chunk)?,
                        None => chunk.fill(0),
                    }
                    output.write_all(chunk)?;
                    offset += chunk.len() as u64;
                }
                Ok(())
            }
            (VIRTIO_BLK_T_OUT, Some(disk)) => {
                while input.available_bytes() > 0 {
                    let chunk = &mut self.buffer[..input.available_bytes().min(CHUNK_SIZE)];
                    input.read_exact(chunk)?;
                    disk.write(offset, chunk)?;
                    offset += chunk.len() as u64;
                }
                Ok(())
            }
            (VIRTIO_BLK_T_FLUSH, Some(disk)) => disk.flush(),
            (VIRTIO_BLK_T_FLUSH, None) => Ok(()),
            (VIRTIO_BLK_T_DISCARD, Some(disk)) => {
                let segment = DiscardSegment::read_from_io(input)?;
                let length = u64::from(segment.num_sectors.get()) * SECTOR_SIZE;
                disk.discard(byte_offset(segment.sector)?, length)
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let config = Config {
            capacity: (CAPACITY / SECTOR_SIZE).into(),
            seg_max: MAX_SEGMENTS.into(),
            blk_size: BLOCK_SIZE.into(),
            max_discard_sectors: MAX_DISCARD_SECTORS.into(),
            max_discard_seg: 1.into(),
            discard_sector_alignment: SECTORS_PER_BLOCK.into(),
            ..Config::new_zeroed()
        };
        Description {
            kind: VIRTIO_ID_BLOCK,
            features: COMMON_FEATURES
                | 1 << VIRTIO_BLK_F_SEG_MAX
                | 1 << VIRTIO_BLK_F_BLK_SIZE
                | 1 << VIRTIO_BLK_F_FLUSH
                | 1 << VIRTIO_BLK_F_DISCARD,
            queues: 1,
            unused_queues: 0,
            config: config.as_bytes().to_vec(),
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        let queue = &mut queues[0];
        while let Some(chain) = queue.pop()? {
            let mut input = chain.clone().reader(chain.memory())?;
            let mut output = chain.clone().writer(chain.memory())?;
            // The last writable byte takes the status.
            let Some(data_length) = output.available_bytes().checked_sub(1) else {
                return Err(DeviceError::Protocol("a block request has no status byte"));
            };
            let mut status_byte = output.split_at(data_length)?;
            let status = self.handle_request(&mut input, &mut output);
            status_byte.write_all(&status.to_le_bytes()[..1])?;
            queue.complete(&chain, output.bytes_written() + 1)?;
            queue.notify()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::test_driver::{Driver, hostile_queue};
    use super::*;
    use crate::disk::FlatDisk;

    const SIZE: u64 = 1 << 20;

    fn device() -> (Block, std::fs::File) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        let disk = FlatDisk::new(file.try_clone().unwrap()).unwrap();
        (Block::new(Arc::new(Mutex::new(Some(Box::new(disk))))), file)
    }

    /// Sends one request with room for `read` bytes, and returns the bytes read followed by the status byte.
    fn request(block: &mut Block, kind: u32, sector: u64, data: &[u8], read: u32) -> Vec<u8> {
        let header = RequestHeader {
            kind: kind.into(),
            _reserved: 0.into(),
            sector: sector.into(),
        };
        let mut driver = Driver::new(1);
        driver.offer(0, &[header.as_bytes(), data].concat(), read + 1);
        driver.run(block).unwrap();
        driver.take(0).unwrap()
    }

    #[test]
    fn what_was_written_is_read_until_it_is_discarded() {
        let (mut block, _file) = device();
        assert_eq!(request(&mut block, VIRTIO_BLK_T_OUT, 8, &[7; 4096], 0), [0]);
        assert_eq!(
            request(&mut block, VIRTIO_BLK_T_IN, 8, &[], 3),
            [7, 7, 7, 0]
        );
        let segment = [&8_u64.to_le_bytes()[..], &8_u64.to_le_bytes()].concat();
        assert_eq!(
            request(&mut block, VIRTIO_BLK_T_DISCARD, 0, &segment, 0),
            [0]
        );
        assert_eq!(
            request(&mut block, VIRTIO_BLK_T_IN, 8, &[], 3),
            [0, 0, 0, 0]
        );
    }

    #[test]
    fn a_write_past_the_disk_fails_and_does_not_grow_it() {
        let (mut block, file) = device();
        for sector in [SIZE / SECTOR_SIZE, u64::MAX] {
            assert_eq!(
                request(&mut block, VIRTIO_BLK_T_OUT, sector, &[7; 512], 0),
                [1]
            );
        }
        assert_eq!(file.metadata().unwrap().len(), SIZE);
    }

    #[test]
    fn an_empty_drive_reads_as_zeros_and_takes_no_write() {
        let mut block = Block::new(Drive::default());
        assert_eq!(request(&mut block, VIRTIO_BLK_T_IN, 0, &[], 2), [0, 0, 0]);
        assert_eq!(request(&mut block, VIRTIO_BLK_T_OUT, 0, &[7; 512], 0), [2]);
    }

    proptest! {
        #![proptest_config(crate::seeded(400))]

        #[test]
        fn malformed_chains_do_no_harm(queue in hostile_queue()) {
            let (mut block, file) = device();
            Driver::new(1).attack(&mut block, &[queue]);
            prop_assert_eq!(file.metadata().unwrap().len(), SIZE);
        }
    }
}
