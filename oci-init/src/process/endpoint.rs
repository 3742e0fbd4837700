//! Init's end of one of a process's streams, which is a pipe or the master side of a terminal, as the runtime sees it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::task::Context;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A pipe or a terminal that never blocks the runtime's thread.
///
/// The runtime remembers a hang-up for ever, even that of a terminal which is opened again. So an endpoint that has
/// been hung up and would block counts as ended: waiting for it would spin.
pub struct Endpoint(AsyncFd<File>);

impl Endpoint {
    /// Makes `file` non-blocking and registers it with the runtime. The process's own end is not affected.
    pub fn new(file: File) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&file, true)?;
        // SAFETY: the `File` owns its descriptor, and nothing here replaces or closes it while it is registered.
        Ok(Self(unsafe { AsyncFd::register(file) }?))
    }

    /// Whether [`Self::try_read`] may have something to return. If not, the task is woken when it may.
    pub fn poll_readable(&self, context: &mut Context) -> bool {
        self.0.poll_read_ready(context).is_ready()
    }

    /// Reads what is there. Returns 0 at the end of the stream, and `None` if there is nothing yet.
    pub fn try_read(&self, buffer: &mut [u8]) -> Option<usize> {
        match self
            .0
            .try_io(Interest::READABLE, |mut file| file.read(buffer))
        {
            Ok(count) => Some(count),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                // The failed read has cleared the readiness, unless that is a hang-up.
                let is_hung_up = self.0.try_io(Interest::READABLE, |_| Ok(())).is_ok();
                is_hung_up.then_some(0)
            }
            // A terminal reports its end as an error.
            Err(_) => Some(0),
        }
    }

    /// Whether there are bytes to read. This asks the kernel, since the runtime may not have heard of them yet.
    pub fn has_unread_data(&self) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())).is_ok()
            && watched[0].revents().contains(PollFlags::IN)
    }

    /// Writes all of `data`, and waits for as long as the process does not read.
    pub async fn write_all(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let mut guard = self.0.writable().await?;
            let is_hung_up = guard.ready().is_write_closed();
            match guard.try_io(|file| file.get_ref().write(data)) {
                Ok(written) => data = &data[written?..],
                Err(_would_block) if is_hung_up => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_would_block) => {}
            }
        }
        Ok(())
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
