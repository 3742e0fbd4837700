//! Serves the requests that carry files or lists: copies, exports, layers and the mounts of a build step. Each runs on a
//! thread of its own, and most have two replies, one before the transfer and one after it.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::Ordering;

use bulkhead_protocol::frame::{self, DataReader, DataWriter, MAX_DATA};
use bulkhead_protocol::step::StepMounts;
use bulkhead_protocol::{Emulator, Extraction, PathStatus, Placement, Reply};
use serde::Serialize;
use socket2::Socket;

use crate::chroot::in_chroot;
use crate::container::Container;
use crate::mounts::{RootAccess, in_copy_view};
use crate::{archive, changes, copy, disks, emulators, file_ops, mounts, root, top};

pub fn stat_path(container: &Container, path: &str) -> Reply<PathStatus> {
    in_copy_view(container, RootAccess::Writable, || copy::status(path))
}

pub fn list_processes(container: &Container, host: &Socket) -> io::Result<()> {
    reply_then(host, || {
        for process in top::list(container)? {
            frame::send(host, &process)?;
        }
        Ok(())
    })
}

pub fn list_changes(container: &Container, host: &Socket) -> io::Result<()> {
    reply_then(host, || {
        changes::with_overlay(container, |overlay| {
            overlay.list(&mut |change| frame::send(host, &change))
        })
    })
}

pub fn export(container: &Container, host: &Socket) -> io::Result<()> {
    let _copying = container.copies.read();
    reply_then(host, || {
        send_tar(host, &container.path(root::OVERLAY), |sink| {
            archive::pack("/".as_ref(), "".as_ref(), sink)
        })
    })
}

pub fn read_archive(container: &Container, host: &Socket, path: &str) -> io::Result<()> {
    let _copying = container.copies.read();
    reply_twice(host, stat_path(container, path), || {
        in_copy_view(container, RootAccess::Writable, || {
            send_data(host, |sink| copy::pack(path, sink))
        })
    })
}

pub fn write_archive(
    container: &Container,
    host: &Socket,
    extraction: &Extraction,
) -> io::Result<()> {
    let _copying = container.copies.read();
    let access = if extraction.is_root_read_only {
        RootAccess::ReadOnly
    } else {
        RootAccess::Writable
    };
    let checked = in_copy_view(container, access, || copy::check_destination(extraction));
    reply_twice(host, checked, || {
        in_copy_view(container, access, || {
            copy::unpack(DataReader::new(host), extraction)
        })
    })
}

pub fn apply_layer(host: &Socket) -> io::Result<()> {
    reply_then(host, disks::apply_layer)
}

/// Waits for the host's end frame, and then sends the container's changes as a layer.
pub fn commit(container: &Container, host: &Socket) -> io::Result<()> {
    let _committing = container.commits.read();
    reply_then(host, || {
        io::copy(&mut DataReader::new(host), &mut io::sink())?;
        container.sync_disk()?;
        send_tar(host, "/", |sink| {
            changes::with_overlay(container, |overlay| overlay.pack(sink))
        })
    })
}

pub fn add_emulator(host: &Socket, emulator: &Emulator) -> io::Result<()> {
    reply_then(host, || emulators::add(emulator, DataReader::new(host)))
}

pub fn make_layer(host: &Socket, placement: &Placement) -> io::Result<()> {
    reply_then(host, || {
        send_tar(host, "/", |sink| {
            file_ops::make_layer(placement, host, sink)
        })
    })
}

pub fn read_sources(host: &Socket, patterns: &[String]) -> io::Result<()> {
    reply_then(host, || {
        disks::with_image(|| {
            send_tar(host, disks::IMAGE_TREE, |sink| {
                file_ops::pack_sources(patterns, sink)
            })
        })
    })
}

pub fn read_trees(host: &Socket, paths: &[String]) -> io::Result<()> {
    reply_then(host, || {
        disks::with_image(|| {
            send_tar(host, disks::IMAGE_TREE, |sink| {
                file_ops::pack_trees(paths, sink)
            })
        })
    })
}

pub fn mount_for_step(container: &Container, host: &Socket, wanted: StepMounts) -> io::Result<()> {
    let _committing = container.commits.read();
    frame::send(host, &Reply::Ok(()))?;
    let mounted = match mounts::step::set_up(container, wanted, host) {
        Ok(mounted) => mounted,
        Err(failure) => return frame::send(host, &Reply::<()>::Err(failure)),
    };
    reply_then(host, || {
        io::copy(&mut DataReader::new(host), &mut io::sink())?;
        mounted.release()
    })
}

/// Waits for the transfers that are under way and syncs the disk. The host ends the VM, or releases the container,
/// when it has the reply.
pub fn finish(container: &Container, host: &Socket) -> io::Result<()> {
    container.processes.wait_for_streams();
    let _no_copies = container.copies.write();
    let _no_commits = container
        .has_run
        .load(Ordering::SeqCst)
        .then(|| container.commits.write());
    frame::send(host, &container.sync_disk())
}

/// Sends `first` as the first reply. Unless that is a failure, runs `transfer` and sends its result as the second.
fn reply_twice<T: Serialize>(
    host: &Socket,
    first: Reply<T>,
    transfer: impl FnOnce() -> Reply<()>,
) -> io::Result<()> {
    frame::send(host, &first)?;
    if first.is_ok() {
        frame::send(host, &transfer())?;
    }
    Ok(())
}

/// Does as [`reply_twice`], for a request that has nothing to check before its transfer.
fn reply_then(host: &Socket, transfer: impl FnOnce() -> Reply<()>) -> io::Result<()> {
    reply_twice(host, Ok(()), transfer)
}

/// Runs `pack` with the directory `root` as its root, and sends what it writes to the host in data frames.
fn send_tar(
    host: &Socket,
    root: &str,
    pack: impl FnOnce(&mut dyn Write) -> Reply<()> + Send,
) -> Reply<()> {
    in_chroot(root, || send_data(host, pack))
}

/// Sends what `write` writes to the host in data frames.
fn send_data(host: &Socket, write: impl FnOnce(&mut dyn Write) -> Reply<()>) -> Reply<()> {
    let mut sink = BufWriter::with_capacity(MAX_DATA, DataWriter(host));
    write(&mut sink)?;
    Ok(sink.flush()?)
}
