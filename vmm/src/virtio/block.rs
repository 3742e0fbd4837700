//! virtio-blk (5.2), with a backing that arrives after boot.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{COMMON_FEATURES, Description, Device, Fault, Virtqueue};
use crate::disk::Disk;
use crate::lock;

const SECTOR: u64 = 512;
/// What every drive advertises: more than any disk that it will be given.
const CAPACITY: u64 = 1 << 40;
const BLOCK: u32 = 4096;
const MAX_SEGMENTS: u32 = 126;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;
const CHUNK: usize = 128 << 10;

/// Holds a drive's disk. An empty drive reads as zeros.
pub type Drive = Arc<Mutex<Option<Box<dyn Disk>>>>;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Config {
    sectors: U64,
    _max_segment_size: U32,
    max_segments: U32,
    _geometry: U32,
    block_size: U32,
    _topology_to_queues: [u8; 12],
    max_discard_sectors: U32,
    max_discard_segments: U32,
    discard_alignment: U32,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct RequestHeader {
    kind: U32,
    _reserved: U32,
    sector: U64,
}

#[repr(C)]
#[derive(FromBytes)]
struct DiscardSegment {
    sector: U64,
    sectors: U32,
    _flags: U32,
}

pub struct Block {
    drive: Drive,
    buffer: Vec<u8>,
}

fn byte_offset(sector: U64) -> io::Result<u64> {
    sector
        .get()
        .checked_mul(SECTOR)
        .filter(|offset| *offset < CAPACITY)
        .ok_or(io::ErrorKind::InvalidInput.into())
}

impl Block {
    pub fn new(drive: Drive) -> Self {
        Self {
            drive,
            buffer: vec![0; CHUNK],
        }
    }

    /// Offsets start below `CAPACITY` and a chain holds less than 4 GiB, so they cannot overflow.
    fn execute(&mut self, input: &mut Reader, output: &mut Writer) -> io::Result<()> {
        let header = RequestHeader::read_from_io(&mut *input)?;
        let mut offset = byte_offset(header.sector)?;
        let mut drive = lock(&self.drive);
        match (header.kind.get(), drive.as_mut()) {
            (VIRTIO_BLK_T_IN, disk) => {
                while output.available_bytes() > 0 {
                    let chunk = &mut self.buffer[..output.available_bytes().min(CHUNK)];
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
                    let chunk = &mut self.buffer[..input.available_bytes().min(CHUNK)];
                    input.read_exact(chunk)?;
                    disk.write(offset, chunk)?;
                    offset += chunk.len() as u64;
                }
                Ok(())
            }
            (VIRTIO_BLK_T_FLUSH, disk) => disk.map_or(Ok(()), |disk| disk.flush()),
            (VIRTIO_BLK_T_DISCARD, Some(disk)) => {
                let segment = DiscardSegment::read_from_io(input)?;
                disk.discard(
                    byte_offset(segment.sector)?,
                    u64::from(segment.sectors.get()) * SECTOR,
                )
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let config = Config {
            sectors: (CAPACITY / SECTOR).into(),
            max_segments: MAX_SEGMENTS.into(),
            block_size: BLOCK.into(),
            max_discard_sectors: MAX_DISCARD_SECTORS.into(),
            max_discard_segments: 1.into(),
            discard_alignment: 8.into(),
            ..Config::new_zeroed()
        };
        let features = [
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_DISCARD,
        ];
        Description {
            kind: VIRTIO_ID_BLOCK,
            features: features
                .iter()
                .fold(COMMON_FEATURES, |all, bit| all | 1 << bit),
            queues: 1,
            idle_queues: 0,
            config: config.as_bytes().to_vec(),
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        let queue = &mut queues[0];
        while let Some(chain) = queue.pop()? {
            let mut input = chain.clone().reader(chain.memory())?;
            let mut output = chain.clone().writer(chain.memory())?;
            let data_length = output.available_bytes().checked_sub(1);
            let mut status = output.split_at(
                data_length.ok_or(Fault::Protocol("a block request has no status byte"))?,
            )?;
            let code = match self.execute(&mut input, &mut output) {
                Ok(()) => VIRTIO_BLK_S_OK,
                Err(error) if error.kind() == io::ErrorKind::Unsupported => VIRTIO_BLK_S_UNSUPP,
                Err(_) => VIRTIO_BLK_S_IOERR,
            };
            status.write_all(&code.to_le_bytes()[..1])?;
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

    /// The bytes read, and the status after them.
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
        for sector in [SIZE / SECTOR, u64::MAX] {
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
