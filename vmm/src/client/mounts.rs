//! The daemon's requests about mounts: it gives a runner its file server, and takes the connections that the guest
//! makes to unix sockets of the host that are bind-mounted in it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use bulkhead_protocol::{Reply, frame};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::Runner;
use super::connection::read_frame;
use crate::descriptors;
use crate::files::{self, Share};
use crate::runner::protocol::{Request, ShareClaim, ShareIdentity};

/// The guest's connections to the sockets that are bind-mounted in it.
pub struct Relays(UnixStream);

impl Relays {
    /// Returns the next connection, with the number of its socket. It fails once the runner has ended.
    pub async fn accept(&self) -> io::Result<(u8, UnixStream)> {
        let (number, mut files) = self
            .0
            .async_io(Interest::READABLE, || descriptors::receive(&self.0))
            .await?;
        let socket = OwnedFd::from(files.pop().ok_or(io::ErrorKind::InvalidData)?);
        let stream = std::os::unix::net::UnixStream::from(socket);
        stream.set_nonblocking(true)?;
        Ok((number, UnixStream::from_std(stream)?))
    }
}

impl Runner {
    /// Makes `shares` available to the guest, for a container that runs as `user`, and returns where it finds them. A
    /// file server is started for those that no other container has brought to the VM. It takes over from the state in
    /// `saved`, if the guest is a restored one.
    pub async fn share(
        &self,
        shares: Vec<Share>,
        user: &str,
        saved: Option<File>,
    ) -> Reply<ShareClaim> {
        let identify = |share: &Share| {
            let found = share.root.metadata()?;
            Ok(ShareIdentity {
                device: found.dev(),
                inode: found.ino(),
                rules: share.rules,
                user: user.to_owned(),
            })
        };
        let wanted = shares.iter().map(identify).collect::<io::Result<_>>()?;
        let claim: ShareClaim = self.call(&Request::ClaimShares(wanted), &[]).await?;
        if let Some(number) = claim.new_server {
            let placed = shares.into_iter().zip(&claim.places);
            let new =
                placed.filter_map(|(share, (server, _))| (*server == number).then_some(share));
            let files = files::spawn(
                number,
                new.collect(),
                saved,
                self.directory.open_log().await?,
            )?;
            self.call::<()>(&Request::AttachFiles, &files).await?;
        }
        Ok(claim)
    }

    /// Gives the guest the disks of a build step's caches. It finds the first at the offset
    /// [`SIZE`](crate::disk::SIZE) in its container's drive, and each further one that much later.
    pub async fn attach_caches(&self, disks: &[File]) -> Reply<()> {
        self.call(&Request::AttachCaches, disks).await
    }

    /// Lets the guest connect to this many sockets, in place of those of any earlier call.
    pub async fn relay(&self, sockets: u8) -> Reply<Relays> {
        let request = Request::Relay(sockets);
        self.require(request.ability()).await?;
        // A `Connection` reads ahead, which would lose the files that come with the bytes after the reply.
        let exchange = async {
            let mut stream = self.directory.connect(&[]).await?;
            let mut encoded = Vec::new();
            frame::send(&mut encoded, &request)?;
            stream.write_all(&encoded).await?;
            let reply: Reply<()> = read_frame(&mut stream).await?.message()?;
            Ok(reply.map(|()| Relays(stream)))
        };
        match exchange.await {
            Ok(reply) => reply,
            Err(error) => Err(self.directory.explain(error).await),
        }
    }
}
