//! The disks of the container in one slot.

use std::fs::File;
use std::sync::{Mutex, MutexGuard};

use bulkhead_protocol::{Failure, Reply, Slot};

use super::guest::Guest;
use crate::disk::{self, BuildId, LayeredDisk};
use crate::lock;

/// The disks that a slot has been given, which happens at most once.
///
/// The lock is held throughout a warm-up or a snapshot, so that a container cannot arrive in the middle of one.
#[derive(Default)]
pub struct DiskSlot {
    disks: Mutex<Option<ContainerDisks>>,
    /// The files below the top of the container's disk, until that arrives.
    lower: Mutex<Vec<File>>,
}

/// What a snapshot needs to know of the container.
pub struct ContainerDisks {
    /// The stack of files that is the container's own disk, bottom first.
    pub own: Vec<File>,
    /// The build of the image's disk that the container's root has below that.
    pub image: BuildId,
}

impl DiskSlot {
    pub fn lock(&self) -> MutexGuard<'_, Option<ContainerDisks>> {
        lock(&self.disks)
    }

    /// Locks the slot, and fails if it has a container.
    pub fn lock_empty(&self) -> Reply<MutexGuard<'_, Option<ContainerDisks>>> {
        let slot = self.lock();
        if slot.is_some() {
            return Err(Failure::other("this VM has been given a container"));
        }
        Ok(slot)
    }

    /// Keeps the files that lie below the disk of the next [`insert`](Self::insert).
    pub fn set_lower(&self, files: Vec<File>) {
        *lock(&self.lower) = files;
    }

    /// Puts a container's `disk` and its image's `deltas` into the windows of `slot` in the VM's drives.
    pub fn insert(&self, guest: &Guest, slot: Slot, disk: File, deltas: Vec<File>) -> Reply<()> {
        let mut disks = self.lock_empty()?;
        let top = deltas.last().map(disk::lineage).transpose()?;
        let mut own = std::mem::take(&mut *lock(&self.lower));
        own.push(disk);
        guest
            .image_drive
            .insert_at(slot.window(), LayeredDisk::new(deltas, None)?);
        guest
            .container_drive
            .replace(slot.window(), Some(disk::open_stack(&own)?));
        *disks = Some(ContainerDisks {
            own,
            image: top.map(|top| top.id).unwrap_or_default(),
        });
        Ok(())
    }

    /// Closes the disk of a container that has left, so that another VM can lock it.
    pub fn release(&self) {
        *self.lock() = None;
    }
}
