//! What a runner does for quick starts: it warms up a VM that has no container yet, and saves that as a template.

use std::fs::File;
use std::net::Ipv4Addr;
use std::sync::Arc;

use bulkhead_protocol::warm::{REHEARSAL_PROGRAM, Rehearsal, WarmRequest};
use bulkhead_protocol::{
    EtcFiles, Failure, Interface, Interfaces, Process, Reply, Request, Slot, Workload,
};

use super::disks::DiskSlot;
use super::guest::Guest;
use crate::disk::FlatDisk;

fn two_files(files: Vec<File>) -> Reply<[File; 2]> {
    files
        .try_into()
        .map_err(|_| Failure::other("the request needs two files"))
}

impl DiskSlot {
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
