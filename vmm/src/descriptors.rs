//! Open files, in place of paths. A runner can open nothing, so it gets its disks and logs over a unix socket.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// The kernel's limit for one message.
pub const MAX_FILES: usize = 253;

/// A path that leads to this very file, for the calls that take no descriptor.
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

/// Receives what [`send`] sent.
pub fn receive(socket: impl AsFd) -> io::Result<(u8, Vec<File>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    if recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut byte)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes
        == 0
    {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let files = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.map(File::from).collect(),
        _ => Vec::new(),
    };
    Ok((byte[0], files))
}
