//! The virtio-blk device (5.2). A VM boots before its container is known and neither engine has hotplug, so the device
//! starts empty, with a large fixed capacity, and the runner inserts a disk into its [`Drive`] later.
//!
//! What the host's page cache can serve is done on the device's own thread, which saves two wake-ups. Anything that
//! may wait for the host's disk goes to other threads, and completes in any order.

mod drive;
mod request;
#[cfg(test)]
mod tests;
mod threads;

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use tracing::{debug, warn};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use self::drive::{Drive, HostDisk};
use self::request::Request;
use self::threads::IoThreads;
use super::{COMMON_FEATURES, Description, Device, DeviceError, MAX_QUEUE_SIZE, Virtqueue};
use crate::disk::Wait;

/// The unit of offsets and capacities in the protocol, whatever the block size.
const SECTOR_SIZE: u64 = 512;
/// The size in bytes that every drive advertises. It exceeds that of any disk that the drive will be given.
const CAPACITY: u64 = 1 << 40;
const BLOCK_SIZE: u32 = 4096;
const SECTORS_PER_BLOCK: u32 = 8;
/// The most data buffers that the driver may put in one request. With the header and the status they fill a queue.
const MAX_SEGMENTS: u32 = 254;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;
/// A request with more data than this takes long enough that others should not wait for it.
const LARGE_REQUEST: usize = 128 << 10;
/// How often writes are tried again while the host's disk is full. No event tells when it has room.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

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

/// A block device with one queue.
pub struct Block {
    drive: Drive,
    threads: IoThreads,
    /// The writes that the host's disk had no room for.
    held: Vec<Request>,
    retry_at: Instant,
}

fn is_lack_of_room(outcome: &io::Result<()>) -> bool {
    let kind = outcome.as_ref().map_err(io::Error::kind);
    matches!(kind, Err(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

impl Block {
    /// Creates a device that serves whichever disk is in `drive` when a request arrives.
    pub fn new(drive: Drive) -> io::Result<Self> {
        Ok(Self {
            drive,
            threads: IoThreads::new()?,
            held: Vec::new(),
            retry_at: Instant::now(),
        })
    }

    fn start(&mut self, request: Request, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        // A write can wait for a flush that is under way, so it is quick only while nothing else is.
        let is_quick = match request.kind() {
            VIRTIO_BLK_T_IN => true,
            VIRTIO_BLK_T_OUT => {
                self.threads.in_flight() == 0 && request.data_length() <= LARGE_REQUEST
            }
            _ => false,
        };
        match is_quick.then(|| request.execute(Wait::Forbidden)) {
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            Some(outcome) => return self.finish(request, outcome, queue),
            None => {}
        }
        self.threads.submit(request);
        Ok(())
    }

    /// Completes a request that has been carried out, or holds it if it is a write that found no room.
    fn finish(
        &mut self,
        request: Request,
        mut outcome: io::Result<()>,
        queue: &mut Virtqueue,
    ) -> Result<(), DeviceError> {
        if request.kind() == VIRTIO_BLK_T_OUT && is_lack_of_room(&outcome) {
            if self.drive.release_reserve() {
                warn!("the host's disk is full, and the container is using up its reserve");
            }
            outcome = request.execute(Wait::Allowed);
            if is_lack_of_room(&outcome) && self.drive.holds_writes() {
                self.held.push(request);
                self.drive.set_host_disk(HostDisk::Full);
                return Ok(());
            }
        }
        let written = request.set_status(self.status_of(&request, outcome))?;
        queue.complete(&request.chain, written)?;
        if request.data_length() > LARGE_REQUEST {
            queue.notify()?;
        }
        Ok(())
    }

    /// Returns one of `VIRTIO_BLK_S_*`, and reports a failure.
    fn status_of(&self, request: &Request, outcome: io::Result<()>) -> u32 {
        let Err(error) = outcome else {
            return VIRTIO_BLK_S_OK;
        };
        if error.kind() == ErrorKind::Unsupported {
            debug!(kind = request.kind(), %error, "a block request is not supported");
            return VIRTIO_BLK_S_UNSUPP;
        }
        if matches!(request.kind(), VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_FLUSH) {
            self.drive.record_failure(&error);
        }
        let operation = match request.kind() {
            VIRTIO_BLK_T_IN => "read",
            VIRTIO_BLK_T_OUT => "write",
            VIRTIO_BLK_T_FLUSH => "flush",
            VIRTIO_BLK_T_DISCARD => "discard",
            _ => "request",
        };
        warn!(sector = request.header.sector.get(), %error, "a disk {operation} failed");
        VIRTIO_BLK_S_IOERR
    }

    fn retry_held(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        if self.held.is_empty() || Instant::now() < self.retry_at {
            return Ok(());
        }
        self.retry_at = Instant::now() + RETRY_INTERVAL;
        while let Some(request) = self.held.pop() {
            let outcome = request.execute(Wait::Allowed);
            if is_lack_of_room(&outcome) {
                self.held.push(request);
                return Ok(());
            }
            self.finish(request, outcome, queue)?;
        }
        self.drive.set_host_disk(HostDisk::HasRoom);
        Ok(())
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

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.threads.event())
    }

    fn timeout(&self) -> Option<Duration> {
        (!self.held.is_empty()).then(|| self.retry_at.saturating_duration_since(Instant::now()))
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        let queue = &mut queues[0];
        for (request, outcome) in self.threads.take_finished() {
            self.finish(request, outcome, queue)?;
        }
        self.retry_held(queue)?;
        // Only a driver that offers a chain again before it is completed can reach this limit.
        while self.threads.in_flight() + self.held.len() < MAX_QUEUE_SIZE.into()
            && let Some(chain) = queue.pop()?
        {
            self.start(Request::parse(chain, self.drive.disk())?, queue)?;
        }
        Ok(())
    }

    fn drain(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        for (request, outcome) in self.threads.take_all() {
            self.finish(request, outcome, &mut queues[0])?;
        }
        Ok(())
    }
}
