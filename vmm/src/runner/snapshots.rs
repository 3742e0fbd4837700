//! Saves a VM that has a container, for a checkpoint or for forks, and restores one.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use bulkhead_protocol::warm::WarmRequest;
use bulkhead_protocol::{EtcFiles, Failure, Reply, Request, Slot};

use super::container::Container;
use super::guest::{Guest, HOST_DISK_FULL};
use crate::disk::{self, BuildId};
use crate::virtio::block::HostDisk;

/// The empty files that a VM is saved to.
pub struct SnapshotFiles {
    pub snapshot: File,
    /// Takes the state of the container's file server, if it has one.
    pub file_server: Option<File>,
    pub disk: SavedDisk,
}

/// How the container's disk is kept as it is at the moment of a snapshot.
pub enum SavedDisk {
    /// It is copied to this file of holes.
    Copy(File),
    /// The container goes on with this stack in its place: the same files, read-only, and an empty overlay.
    Frozen(Vec<File>),
}

/// Saves the container's VM and disk, and returns the build of its image's disk. It leaves the workload frozen, whether
/// or not it succeeds.
pub fn save(container: &Container, files: SnapshotFiles) -> Reply<BuildId> {
    let guest = &container.guest;
    let mut disks = container.disks.lock();
    let disks = disks.as_mut().ok_or_else(Failure::not_running)?;
    let call = |request| container.call(&Request::Warm(request));
    let drive = &guest.container_drive;
    // Writes that the device holds back are in neither the snapshot nor the disk.
    let check_room = || {
        (drive.host_disk() == HostDisk::HasRoom)
            .then_some(())
            .ok_or_else(|| Failure::other(HOST_DISK_FULL))
    };
    check_room()?;
    if let SavedDisk::Frozen(_) = files.disk {
        // What stayed in the guest's cache, each fork would write to a disk of its own.
        call(WarmRequest::SyncDisk)?;
    }
    call(WarmRequest::PrepareCheckpoint)?;
    if let Some(file) = files.file_server {
        call(WarmRequest::SyncMappings)?;
        guest.file_servers.save_at_next_stop(file);
    }
    let saved = guest.save(&files.snapshot, || {
        guest
            .file_servers
            .finish_saving()
            .context("save the state of the mounts")?;
        check_room()?;
        let is_stack = disks.own.len() > 1;
        match files.disk {
            SavedDisk::Copy(copy) => {
                // An overlay's file names its new blocks only after a flush.
                is_stack.then(|| drive.flush()).transpose()?;
                disk::flatten(&disks.own, &copy).context("copy the disk")
            }
            SavedDisk::Frozen(stack) => {
                drive.flush().context("write the disk")?;
                drive.replace(Slot::FIRST.window(), Some(disk::open_stack(&stack)?));
                disks.own = stack;
                Ok(())
            }
        }
    });
    // A failure may have come before the devices stopped, and is in `saved`.
    let _ = guest.file_servers.finish_saving();
    saved.map(|()| disks.image)
}

/// Lets a VM that was spawned from such a snapshot run, and brings its guest up to date. The workload stays frozen.
///
/// The disks must be in their drives and any file server attached, since the snapshot may hold requests for them.
pub fn restore(guest: &Arc<Guest>, files: EtcFiles) -> Reply<()> {
    guest.resume_from_snapshot()?;
    guest.has_restored_workload.store(true, Ordering::SeqCst);
    let preparation = guest.preparation(files)?;
    guest.call(
        Slot::FIRST,
        &Request::Warm(WarmRequest::FinishRestore(preparation)),
    )
}
