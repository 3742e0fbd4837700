//! Relays the connections that a guest makes to its bound unix sockets: to a socket of the host, or to the API.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::descriptor_path;
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::Mounter;
use crate::containers::Record;
use crate::digest::Id;
use crate::error::Result;
use crate::host_path::{self, IfMissing};
use crate::mounts::Source;

/// The most open connections for one container. The runner has a lower limit of its own; this one is for a runner
/// that a guest has broken into.
const MAX_CONNECTIONS: usize = 512;

/// A container's connection to the API.
pub struct RelayedConnection {
    pub container: Id,
    pub stream: UnixStream,
    /// Counts against the container's limit of connections until it is dropped.
    pub permit: OwnedSemaphorePermit,
}

/// All containers' connections to the API, as they are made.
pub type RelayedConnections = mpsc::UnboundedReceiver<RelayedConnection>;

enum Destination {
    Api,
    Host(PathBuf),
}

impl Mounter {
    /// Starts a task that relays the guest's connections until the runner ends, or this daemon does.
    pub(in crate::containers) async fn start_relays(
        &self,
        runner: &Runner,
        record: &Record,
    ) -> Result<()> {
        let mut destinations = HashMap::new();
        for (number, mount) in (0_u8..).zip(&record.mounts) {
            let destination = match &mount.source {
                Source::ApiSocket(path) => self
                    .host
                    .settings
                    .check_socket_relay(path)
                    .map(|()| Destination::Api)?,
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
        let relays = runner.relay(last + 1).await?;
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let id = record.id.clone();
        let api = self.api_connections.clone();
        tokio::spawn(async move {
            while let Ok(permit) = permits.clone().acquire_owned().await
                && let Ok((number, stream)) = relays.accept().await
            {
                match destinations.get(&number) {
                    Some(Destination::Api) => {
                        // This fails only while the daemon is ending.
                        let _ = api.send(RelayedConnection {
                            container: id.clone(),
                            stream,
                            permit,
                        });
                    }
                    Some(Destination::Host(path)) => {
                        let path = path.clone();
                        tokio::spawn(async move {
                            if let Err(error) = relay_to_host(stream, &path).await {
                                tracing::debug!(
                                    "relay a connection to {}: {error}",
                                    path.display()
                                );
                            }
                            drop(permit);
                        });
                    }
                    // The guest dialled a number that is no socket of its own.
                    None => {}
                }
            }
        });
        Ok(())
    }
}

/// Connects to the host's socket, and copies bytes both ways until either side closes.
async fn relay_to_host(mut guest: UnixStream, path: &Path) -> io::Result<()> {
    let socket = host_path::open(path, IfMissing::Fail)?;
    let mut host = UnixStream::connect(descriptor_path(&socket)).await?;
    // If the path now leads to the daemon's own API socket, the guest would be served there as the daemon's user.
    if host.peer_cred()?.pid() == Some(std::process::id().cast_signed()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    tokio::io::copy_bidirectional(&mut guest, &mut host)
        .await
        .map(drop)
}
