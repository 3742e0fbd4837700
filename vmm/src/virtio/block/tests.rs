use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, mpsc};

use proptest::prelude::*;

use super::super::test_driver::{Driver, hostile_queue};
use super::request::Header;
use super::*;
use crate::disk::{Buffers, Disk, FlatDisk};

const SIZE: u64 = 1 << 20;

fn device_with(disk: impl Disk + 'static) -> Block {
    let drive = Drive::default();
    drive.insert(disk);
    Block::new(drive).unwrap()
}

fn device() -> (Block, std::fs::File) {
    let file = tempfile::tempfile().unwrap();
    file.set_len(SIZE).unwrap();
    let disk = FlatDisk::new(file.try_clone().unwrap()).unwrap();
    (device_with(disk), file)
}

/// Offers a request with room for `read` bytes.
fn offer(driver: &mut Driver, kind: u32, sector: u64, data: &[u8], read: u32) {
    let header = Header {
        kind: kind.into(),
        _reserved: 0.into(),
        sector: sector.into(),
    };
    driver.offer(0, &[header.as_bytes(), data].concat(), read + 1);
}

/// Sends one request, and returns the bytes read followed by the status byte.
fn request(block: &mut Block, kind: u32, sector: u64, data: &[u8], read: u32) -> Vec<u8> {
    let mut driver = Driver::new(1);
    offer(&mut driver, kind, sector, data, read);
    driver.run(block).unwrap();
    driver.drain(block);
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
    assert!(block.drive.first_failure().is_some());
}

#[test]
fn an_empty_drive_reads_as_zeros_and_takes_no_write() {
    let mut block = Block::new(Drive::default()).unwrap();
    assert_eq!(request(&mut block, VIRTIO_BLK_T_IN, 0, &[], 2), [0, 0, 0]);
    assert_eq!(request(&mut block, VIRTIO_BLK_T_OUT, 0, &[7; 512], 0), [2]);
}

/// A disk whose flushes, and whose reads of any sector but the first, wait at a barrier.
struct SlowDisk(Arc<Barrier>);

impl Disk for SlowDisk {
    fn read(&self, offset: u64, _: &Buffers, wait: Wait) -> io::Result<()> {
        match (offset, wait) {
            (0, _) => Ok(()),
            (_, Wait::Forbidden) => Err(ErrorKind::WouldBlock.into()),
            (_, Wait::Allowed) => self.flush(),
        }
    }

    fn write(&self, _: u64, _: &Buffers) -> io::Result<()> {
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        self.0.wait();
        Ok(())
    }
}

#[test]
fn a_flush_and_slow_reads_are_in_flight_together_and_hold_up_no_other_read() {
    let barrier = Arc::new(Barrier::new(4));
    let mut block = device_with(SlowDisk(barrier.clone()));
    let mut driver = Driver::new(1);
    offer(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    offer(&mut driver, VIRTIO_BLK_T_IN, 8, &[], 1);
    offer(&mut driver, VIRTIO_BLK_T_IN, 16, &[], 1);
    offer(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 5);
    driver.run(&mut block).unwrap();
    assert_eq!((driver.take(0).unwrap().len(), driver.take(0)), (6, None));
    barrier.wait();
    driver.drain(&mut block);
    assert_eq!(std::iter::from_fn(|| driver.take(0)).count(), 3);
}

/// A disk that takes no write while the flag is set.
struct FullDisk(Arc<AtomicBool>);

impl Disk for FullDisk {
    fn read(&self, _: u64, _: &Buffers, _: Wait) -> io::Result<()> {
        Ok(())
    }

    fn write(&self, _: u64, _: &Buffers) -> io::Result<()> {
        if self.0.load(Ordering::SeqCst) {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

#[test]
fn a_write_is_held_until_the_hosts_disk_has_room_and_reads_go_on() {
    let is_full = Arc::new(AtomicBool::new(true));
    let mut block = device_with(FullDisk(is_full.clone()));
    let (sender, changes) = mpsc::channel();
    block
        .drive
        .hold_writes_when_full(bulkhead_protocol::Slot::FIRST, move |change| {
            sender.send(change).unwrap()
        });
    let mut driver = Driver::new(1);
    offer(&mut driver, VIRTIO_BLK_T_OUT, 0, &[7; 512], 0);
    offer(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 1);
    driver.run(&mut block).unwrap();
    assert_eq!((driver.take(0), driver.take(0)), (Some(vec![0, 0]), None));
    assert!(block.timeout().is_some());

    is_full.store(false, Ordering::SeqCst);
    driver.run(&mut block).unwrap();
    assert_eq!(
        (driver.take(0), block.drive.first_failure()),
        (Some(vec![0]), None)
    );
    let changes: Vec<_> = changes.try_iter().collect();
    assert_eq!(changes, [HostDisk::Full, HostDisk::HasRoom]);
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn malformed_chains_do_no_harm(queue in hostile_queue()) {
        let (mut block, file) = device();
        Driver::new(1).attack(&mut block, &[queue]);
        block.threads.take_all();
        prop_assert_eq!(file.metadata().unwrap().len(), SIZE);
    }
}
