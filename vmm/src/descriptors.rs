//! Passes open files over a unix socket, and keeps a reserve of descriptors for that. A jailed runner can open nothing, so
//! this is how it gets its disks and logs.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::OnceLock;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// The most files that one message can carry: Linux's `SCM_MAX_FD`.
pub const MAX_FILES: usize = 253;

/// How many descriptors are kept from the container's network traffic, for the daemon's requests and links to peers.
const RESERVED: u64 = 256;

/// The lowest number of a descriptor in the reserve.
static FIRST_RESERVED: OnceLock<u64> = OnceLock::new();

/// Sets the reserve aside. It has to be called before the process enters its jail.
pub fn read_limit() {
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        FIRST_RESERVED.get_or_init(|| limit - RESERVED.min(limit / 2));
    }
}

/// Fails if a descriptor that has just been opened is one of the reserve. The kernel always gives the lowest free number.
pub fn check_not_reserved(file: impl AsFd) -> io::Result<()> {
    let number = u64::from(file.as_fd().as_raw_fd().unsigned_abs());
    if FIRST_RESERVED.get().is_some_and(|first| number >= *first) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    Ok(())
}

/// Returns a path that leads to this very file, for the calls that take no descriptor.
pub fn path(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Sends one byte, with the files attached.
pub fn send(socket: impl AsFd, byte: u8, files: &[File]) -> io::Result<()> {
    let borrowed: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&borrowed)) {
        return Err(io::Error::other(format!(
            "more than {MAX_FILES} files in one request"
        )));
    }
    sendmsg(
        socket,
        &[IoSlice::new(&[byte])],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Receives the byte and the files that [`send`] sent.
pub fn receive(socket: impl AsFd) -> io::Result<(u8, Vec<File>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let received = recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut byte)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    let files = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.map(File::from).collect(),
        _ => Vec::new(),
    };
    Ok((byte[0], files))
}
