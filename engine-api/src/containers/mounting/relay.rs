//! Takes a guest's connections to its bound sockets, and dials the host's for it.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::descriptor_path;
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::containers::{Containers, Record};
use crate::digest::Id;
use crate::error::Result;
use crate::mounts::{Source, host_path};

/// Above the runner's own limit, which a runner that has been taken over would not keep.
const MAX_CONNECTIONS: usize = 512;

/// A container's connection to the API.
pub struct Relayed {
    pub container: Id,
    pub stream: UnixStream,
    pub place: OwnedSemaphorePermit,
}

enum Destination {
    Engine,
    Host(PathBuf),
}

impl Containers {
    /// The relays last until the runner ends, or this daemon does.
    pub(in crate::containers) async fn start_relays(
        &self,
        runner: &Runner,
        record: &Record,
    ) -> Result<()> {
        let mut destinations = HashMap::new();
        for (number, mount) in (0_u8..).zip(&record.mounts) {
            let destination = match &mount.source {
                Source::Engine(path) => self
                    .host
                    .settings
                    .check_socket_relay(path)
                    .map(|()| Destination::Engine)?,
                Source::Socket(path) => {
                    Destination::Host(path.current(|| self.writable_host_paths())?)
                }
                _ => continue,
            };
            destinations.insert(number, destination);
        }
        let Some(last) = destinations.keys().max() else {
            return Ok(());
        };
        let (relays, places) = (
            runner.relay(last + 1).await?,
            Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        );
        let (id, api) = (record.id.clone(), self.relayed.clone());
        tokio::spawn(async move {
            while let Ok(place) = places.clone().acquire_owned().await
                && let Ok((number, stream)) = relays.accept().await
            {
                match destinations.get(&number) {
                    Some(Destination::Engine) => drop(api.send(Relayed {
                        container: id.clone(),
                        stream,
                        place,
                    })),
                    Some(Destination::Host(path)) => {
                        drop(tokio::spawn(carry(stream, path.clone(), place)))
                    }
                    None => {}
                }
            }
        });
        Ok(())
    }
}

async fn carry(
    mut guest: UnixStream,
    path: PathBuf,
    _place: OwnedSemaphorePermit,
) -> io::Result<()> {
    let socket = host_path::open(&path, false)?;
    let mut host = UnixStream::connect(descriptor_path(&socket)).await?;
    // The path has come to name our own socket, which would take this guest for the owner.
    if host.peer_cred()?.pid() == Some(std::process::id().cast_signed()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    tokio::io::copy_bidirectional(&mut guest, &mut host)
        .await
        .map(drop)
}
