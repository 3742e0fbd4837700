//! The place for a block device's disks, which the runner fills, and what the runner learns of their troubles.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use bulkhead_protocol::Slot;
use rustix::fs::{FallocateFlags, fallocate};

use crate::disk::{ConcatenatedDisk, Disk};
use crate::lock;

/// How much room is set aside for when the host's disk is full. It is enough for a container that writes little to
/// complete its syncs.
const RESERVE_BYTES: u64 = 1 << 20;

/// Whether the host's disk takes the guest's writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostDisk {
    #[default]
    HasRoom,
    /// The device holds writes back, and tries them again.
    Full,
}

/// A handle on that place. An empty drive reads as zeros.
#[derive(Clone, Default)]
pub struct Drive(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// What requests go to: the only window's disk, or all of them together.
    disk: Option<Arc<dyn Disk>>,
    windows: Vec<Option<Arc<dyn Disk>>>,
    host_disk: HostDisk,
    listeners: BTreeMap<Slot, Box<dyn Fn(HostDisk) + Send>>,
    reserve: Option<File>,
    is_reserve_filled: bool,
    first_failure: Option<String>,
}

impl Drive {
    /// Puts `disk` in the first window.
    pub fn insert(&self, disk: impl Disk + 'static) {
        self.insert_at(0, disk);
    }

    /// Puts `disk` in the window with this number, for later requests.
    pub fn insert_at(&self, window: usize, disk: impl Disk + 'static) {
        self.replace(window, Some(Arc::new(disk)));
    }

    /// Empties the window with this number, and returns what it had.
    pub fn eject(&self, window: usize) -> Option<Arc<dyn Disk>> {
        self.replace(window, None)
    }

    /// Makes the writes so far survive a crash of the host.
    pub fn flush(&self) -> io::Result<()> {
        self.disk().map_or(Ok(()), |disk| disk.flush())
    }

    /// Puts `disk` in the window with this number, and returns what that had.
    pub fn replace(&self, window: usize, disk: Option<Arc<dyn Disk>>) -> Option<Arc<dyn Disk>> {
        let mut state = lock(&self.0);
        let count = state.windows.len().max(window + 1);
        state.windows.resize(count, None);
        let earlier = std::mem::replace(&mut state.windows[window], disk);
        state.disk = match &state.windows[..] {
            [only] => only.clone(),
            all => Some(Arc::new(ConcatenatedDisk(all.to_vec()))),
        };
        earlier
    }

    /// Whether the window with this number has a disk.
    pub fn has_disk(&self, window: usize) -> bool {
        lock(&self.0)
            .windows
            .get(window)
            .is_some_and(Option::is_some)
    }

    pub(super) fn disk(&self) -> Option<Arc<dyn Disk>> {
        lock(&self.0).disk.clone()
    }

    /// Has writes held while the host's disk is full, and the listener of `slot` told of each change. It is told at once if the
    /// disk is full now. A drive with no listener fails such writes, after which the guest's file system is unusable.
    pub fn hold_writes_when_full(&self, slot: Slot, listener: impl Fn(HostDisk) + Send + 'static) {
        let mut state = lock(&self.0);
        if state.host_disk == HostDisk::Full {
            listener(HostDisk::Full);
        }
        state.listeners.insert(slot, Box::new(listener));
    }

    /// Drops the listener of a container that has left.
    pub fn remove_listener(&self, slot: Slot) {
        lock(&self.0).listeners.remove(&slot);
    }

    pub fn host_disk(&self) -> HostDisk {
        lock(&self.0).host_disk
    }

    /// Returns the error of the first write or flush that failed.
    pub fn first_failure(&self) -> Option<String> {
        lock(&self.0).first_failure.clone()
    }

    /// Takes an empty file beside the disk, in which [`refill_reserve`](Self::refill_reserve) sets room aside. The first
    /// container's serves all.
    pub fn set_reserve(&self, file: File) {
        lock(&self.0).reserve.get_or_insert(file);
    }

    /// Sets room aside, if it has been used up and the host has some again.
    pub fn refill_reserve(&self) {
        let mut state = lock(&self.0);
        if let Some(file) = &state.reserve
            && !state.is_reserve_filled
            && state.host_disk == HostDisk::HasRoom
        {
            state.is_reserve_filled =
                fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES).is_ok();
        }
    }

    /// Gives the reserve back to the host, and returns whether there was any.
    pub(super) fn release_reserve(&self) -> bool {
        let mut state = lock(&self.0);
        std::mem::take(&mut state.is_reserve_filled)
            && state
                .reserve
                .as_ref()
                .is_some_and(|file| file.set_len(0).is_ok())
    }

    pub(super) fn holds_writes(&self) -> bool {
        !lock(&self.0).listeners.is_empty()
    }

    pub(super) fn set_host_disk(&self, now: HostDisk) {
        let mut state = lock(&self.0);
        if std::mem::replace(&mut state.host_disk, now) != now {
            state.listeners.values().for_each(|listener| listener(now));
        }
    }

    pub(super) fn record_failure(&self, error: &io::Error) {
        lock(&self.0)
            .first_failure
            .get_or_insert_with(|| error.to_string());
    }
}
