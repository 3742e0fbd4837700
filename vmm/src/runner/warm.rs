//! A VM before it has a container, and the saving of one that has.

use std::fs::File;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use bulkhead_protocol::warm::{Rehearsal, STAND_IN, Warming};
use bulkhead_protocol::{
    EtcFiles, Failure, Interface, Interfaces, Process, Reply, Request, Workload,
};

use super::guest::Guest;
use crate::disk::{BuildId, FlatDisk};
use crate::{lock, network, sparse};

/// Whether a VM has been given a container. That happens once, and it is held for the whole of a rehearsal.
#[derive(Default)]
pub struct Tenancy(Mutex<Option<Tenant>>);

/// What a checkpoint needs to know of the container.
struct Tenant {
    disk: File,
    image: BuildId,
}

fn pair(files: Vec<File>) -> Reply<[File; 2]> {
    files
        .try_into()
        .map_err(|_| Failure::other("the request needs two files"))
}

fn taken() -> Failure {
    Failure::other("this VM has been given a container")
}

impl Tenancy {
    pub fn claim(&self, disk: &File, deltas: &[File]) -> Reply<()> {
        let mut tenant = lock(&self.0);
        if tenant.is_some() {
            return Err(taken());
        }
        let top = deltas.last().map(crate::disk::lineage).transpose()?;
        *tenant = Some(Tenant {
            disk: disk.try_clone()?,
            image: top.map(|top| top.id).unwrap_or_default(),
        });
        Ok(())
    }

    pub fn rehearse(&self, guest: &Arc<Guest>, files: Vec<File>) -> Reply<()> {
        let rehearsal = Box::new(rehearsal(guest)?);
        let tenant = lock(&self.0);
        if tenant.is_some() {
            return Ok(());
        }
        let drives = [&guest.image, &guest.scratch];
        for (drive, file) in drives.into_iter().zip(pair(files)?) {
            *lock(drive) = Some(Box::new(FlatDisk::new(file)?));
        }
        let played = guest.call(&Request::Warm(Warming::Rehearse(rehearsal)));
        drives.into_iter().for_each(|drive| *lock(drive) = None);
        // Whatever it left half done, no container may find it.
        played
            .map(drop)
            .inspect_err(|failure| guest.end(&failure.message))
    }

    pub fn save_template(&self, guest: &Arc<Guest>, file: &File) -> Reply<()> {
        match &*lock(&self.0) {
            Some(_) => Err(taken()),
            None => guest
                .call(&Request::Warm(Warming::BecomeTemplate))
                .and_then(|_| guest.save(file, || Ok(()))),
        }
    }

    pub fn record_working_set(&self, guest: &Guest, template: &File) -> Reply<()> {
        match &*lock(&self.0) {
            Some(_) => Err(taken()),
            None => guest
                .machine
                .record_working_set(template)
                .map_err(Failure::other),
        }
    }

    /// Leaves the workload frozen, whether or not it works.
    pub fn checkpoint(&self, guest: &Arc<Guest>, files: Vec<File>) -> Reply<BuildId> {
        let [snapshot, copy] = pair(files)?;
        let tenant = lock(&self.0);
        let Tenant { disk, image } = tenant.as_ref().ok_or_else(Failure::not_running)?;
        guest.call(&Request::Warm(Warming::Suspend))?;
        guest.save(&snapshot, || {
            sparse::copy(disk, &copy).context("copy the disk")
        })?;
        Ok(*image)
    }
}

pub fn proceed(guest: &Guest) -> Reply<()> {
    guest
        .machine
        .proceed()
        .map_err(|error| Failure::other(format!("{error:#}")))
}

/// The disks must be in their drives, since the snapshot may hold requests for them.
pub fn wake(guest: &Arc<Guest>, files: EtcFiles) -> Reply<()> {
    proceed(guest)?;
    guest.is_suspended.store(true, Ordering::SeqCst);
    guest
        .call(&Request::Warm(Warming::Wake(guest.preparation(files)?)))
        .map(drop)
}

/// One of each thing that a usual start has. It sends no packet.
fn rehearsal(guest: &Guest) -> Reply<Rehearsal> {
    let texts = |texts: &[&str]| texts.iter().map(|text| (*text).to_owned()).collect();
    let address = Ipv4Addr::new(192, 0, 2, 2);
    let interface = Interface {
        vlan: 1,
        mac: network::mac_for(address),
        address,
        prefix: 24,
        gateway: Ipv4Addr::new(192, 0, 2, 1),
        internal: false,
    };
    let line = || "rehearsal\n".to_owned();
    let files = EtcFiles {
        hostname: line(),
        hosts: line(),
        resolv_conf: line(),
    };
    let process = Process {
        arguments: texts(&[STAND_IN, "--", "nothing"]),
        environment: texts(&["PATH=/bin"]),
        working_directory: "/".to_owned(),
        ..Process::default()
    };
    Ok(Rehearsal {
        preparation: guest.preparation(files.clone())?,
        network: Interfaces {
            interfaces: guest.gateway.iter().map(|_| interface.clone()).collect(),
            files,
        },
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
