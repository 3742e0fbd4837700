//! Gives a runner its file server, and takes the connections that its guest makes to bound sockets.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use bulkhead_protocol::Reply;
use bulkhead_protocol::frame::{self, Frame, HEADER_LENGTH};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::{Runner, SOCKET, within};
use crate::files::{self, Share};
use crate::runner::protocol::{Request, VERSION};
use crate::{descriptors, logging};

/// The guest's connections to the sockets that are bound in it.
pub struct Relays(UnixStream);

impl Relays {
    /// The next connection, with the number of its socket. It fails once the runner has ended.
    pub async fn accept(&self) -> io::Result<(u8, UnixStream)> {
        let (number, mut files) = self
            .0
            .async_io(Interest::READABLE, || descriptors::receive(&self.0))
            .await?;
        let stream = std::os::unix::net::UnixStream::from(OwnedFd::from(
            files.pop().ok_or(io::ErrorKind::InvalidData)?,
        ));
        stream.set_nonblocking(true)?;
        Ok((number, UnixStream::from_std(stream)?))
    }
}

impl Runner {
    /// Starts a file server for the guest, which knows the shares by their positions.
    pub async fn share(&self, shares: Vec<Share>) -> Reply<()> {
        let log = File::options()
            .append(true)
            .open(within(&self.directory, logging::FILE_NAME))?;
        self.order(&Request::AttachFiles, &[files::spawn(shares, log)?])
            .await
    }

    /// Lets the guest dial this many sockets, in place of any earlier call.
    pub async fn relay(&self, sockets: u8) -> Reply<Relays> {
        // Nothing may be read ahead here, since that would lose the files which come with it.
        let exchange = async {
            let mut stream = UnixStream::connect(within(&self.directory, SOCKET)).await?;
            let mut request = vec![VERSION];
            frame::send(&mut request, &Request::Relay(sockets))?;
            stream.write_all(&request).await?;
            let mut header = [0; HEADER_LENGTH];
            stream.read_exact(&mut header).await?;
            let (kind, length) = frame::decode_header(header)?;
            let mut payload = vec![0; length];
            stream.read_exact(&mut payload).await?;
            Ok(Frame { kind, payload }
                .message::<Reply<()>>()?
                .map(|()| Relays(stream)))
        };
        exchange.await.map_err(|error| self.explain(error))?
    }
}
