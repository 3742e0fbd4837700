//! What a runner does for quick starts and checkpoints: it warms up a VM that has no container yet, saves that as a
//! template, and saves or restores a VM that has one.

use std::fs::File;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Context;
use bulkhead_protocol::warm::{REHEARSAL_PROGRAM, Rehearsal, WarmRequest};
use bulkhead_protocol::{
    EtcFiles, Failure, Interface, Interfaces, Process, Reply, Request, Slot, Workload,
};

use super::guest::{Guest, HOST_DISK_FULL};
use crate::disk::{BuildId, FlatDisk};
use crate::virtio::block::HostDisk;
use crate::{lock, sparse};

/// The disks that a slot has been given, which happens at most once.
///
/// The lock is held throughout a warm-up or a snapshot, so that a container cannot arrive in the middle of one.
#[derive(Default)]
pub struct DiskSlot(Mutex<Option<ContainerDisks>>);

/// What a checkpoint needs to know of the container.
struct ContainerDisks {
    disk: File,
    /// The build of the image's disk that `disk` is an overlay on.
    image: BuildId,
}

fn two_files(files: Vec<File>) -> Reply<[File; 2]> {
    files
        .try_into()
        .map_err(|_| Failure::other("the request needs two files"))
}

impl DiskSlot {
    /// Locks the slot, and fails if it has a container.
    fn lock_empty(&self) -> Reply<MutexGuard<'_, Option<ContainerDisks>>> {
        let slot = lock(&self.0);
        if slot.is_some() {
            return Err(Failure::other("this VM has been given a container"));
        }
        Ok(slot)
    }

    /// Gives the VM to the container that has this `disk`, over an image of these `deltas`.
    pub fn claim(&self, disk: &File, deltas: &[File]) -> Reply<()> {
        let mut slot = self.lock_empty()?;
        let top = deltas.last().map(crate::disk::lineage).transpose()?;
        *slot = Some(ContainerDisks {
            disk: disk.try_clone()?,
            image: top.map(|top| top.id).unwrap_or_default(),
        });
        Ok(())
    }

    /// Closes the disk of a container that has left, so that another VM can lock it.
    pub fn release(&self) {
        *lock(&self.0) = None;
    }

    /// Has the guest go through a start on two empty `disks` and undo it, unless a container has come first.
    pub fn warm_up(&self, guest: &Arc<Guest>, disks: Vec<File>) -> Reply<()> {
        let requests = Box::new(warm_up_requests(guest)?);
        let Ok(_slot) = self.lock_empty() else {
            return Ok(());
        };
        let drives = [&guest.image_drive, &guest.container_drive];
        for (drive, file) in drives.into_iter().zip(two_files(disks)?) {
            drive.insert(FlatDisk::new(file)?);
        }
        let outcome = guest.call(Slot::FIRST, &Request::Warm(WarmRequest::Rehearse(requests)));
        for drive in drives {
            drive.eject(Slot::FIRST.window());
        }
        // No container may find what a failed warm-up has left half done.
        if let Err(failure) = &outcome {
            guest.end(&failure.message);
        }
        outcome
    }

    /// Writes a snapshot of a VM that has no container to `template`.
    pub fn save_template(&self, guest: &Arc<Guest>, template: &File) -> Reply<()> {
        let _slot = self.lock_empty()?;
        guest.call(Slot::FIRST, &Request::Warm(WarmRequest::BecomeTemplate))?;
        guest.save(template, || Ok(()))
    }

    /// Records in `template` which pages its clone, which has no container, has touched.
    pub fn record_working_set(&self, guest: &Guest, template: &File) -> Reply<()> {
        let _slot = self.lock_empty()?;
        guest
            .machine
            .record_working_set(template)
            .map_err(Failure::other)
    }

    /// Writes a snapshot to the first of `files`, and a copy of the container's disk to the second. It leaves the
    /// workload frozen, whether or not it succeeds.
    pub fn checkpoint(&self, guest: &Arc<Guest>, files: Vec<File>) -> Reply<BuildId> {
        let [snapshot, copy] = two_files(files)?;
        let slot = lock(&self.0);
        let ContainerDisks { disk, image } = slot.as_ref().ok_or_else(Failure::not_running)?;
        guest.call(Slot::FIRST, &Request::Warm(WarmRequest::PrepareCheckpoint))?;
        guest.save(&snapshot, || {
            // Writes that the device holds back are in neither the snapshot nor the disk.
            let has_room = guest.container_drive.host_disk() == HostDisk::HasRoom;
            anyhow::ensure!(has_room, HOST_DISK_FULL);
            sparse::copy(disk, &copy).context("copy the disk")
        })?;
        Ok(*image)
    }
}

/// Lets a VM that was spawned from a checkpoint run, and brings its guest up to date. The workload stays frozen.
///
/// The disks must be in their drives, since the snapshot may hold requests for them.
pub fn restore_checkpoint(guest: &Arc<Guest>, files: EtcFiles) -> Reply<()> {
    guest.resume_from_snapshot()?;
    guest.has_restored_workload.store(true, Ordering::SeqCst);
    guest.call(
        Slot::FIRST,
        &Request::Warm(WarmRequest::FinishRestore(guest.preparation(files)?)),
    )
}

/// Gives a guest that will have no container the time and entropy.
pub fn refresh(guest: &Arc<Guest>) -> Reply<()> {
    let preparation = guest.preparation(EtcFiles::default())?;
    guest.call(
        Slot::FIRST,
        &Request::Warm(WarmRequest::Refresh(preparation)),
    )
}

/// Makes up a start that has one of each thing that a usual start has. Its addresses are from TEST-NET-1, and it sends
/// no packet.
fn warm_up_requests(guest: &Guest) -> Reply<Rehearsal> {
    let texts = |texts: &[&str]| texts.iter().map(|text| (*text).to_owned()).collect();
    let address = Ipv4Addr::new(192, 0, 2, 2);
    let interface = Interface::new(1, address, 24, Ipv4Addr::new(192, 0, 2, 1));
    let mut interfaces = Vec::new();
    if guest.gateway.is_some() {
        interfaces.push(interface);
    }
    let line = || "rehearsal\n".to_owned();
    let files = EtcFiles {
        hostname: line(),
        hosts: line(),
        resolv_conf: line(),
        ..EtcFiles::default()
    };
    let process = Process {
        arguments: texts(&[REHEARSAL_PROGRAM, "--", "nothing"]),
        environment: texts(&["PATH=/bin"]),
        working_directory: "/".to_owned(),
        ..Process::default()
    };
    Ok(Rehearsal {
        preparation: guest.preparation(files.clone())?,
        network: Interfaces { interfaces, files },
        workload: Workload {
            process,
            hostname: "rehearsal".to_owned(),
            shared_memory_size: 1 << 20,
            masked_paths: texts(&["/proc/keys", "/proc/absent", "/sys/firmware"]),
            read_only_paths: texts(&["/proc/sys"]),
            ..Workload::default()
        },
    })
}
