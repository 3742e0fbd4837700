//! The Docker Engine API. This is the only module that knows its wire format.
//!
//! This file accepts connections, from the API socket and from containers' sockets, and `remote` those over TCP.
//! `connection` speaks HTTP on each,
//! `routes` picks a handler, and `scope` checks what a container asks for. A handler parses its `request`, calls the
//! engine and renders a `response`; there is a file of handlers for each kind of resource.

mod archive;
mod attach;
mod body_budget;
mod build;
mod buildkit;
mod checkpoints;
mod commit;
mod connection;
mod container_list;
mod containers;
mod create;
mod credentials;
mod detach_keys;
mod endpoints;
mod events;
mod exec;
mod format;
mod framing;
mod h2c;
mod hijack;
mod image_archives;
mod images;
mod info;
mod inspect;
mod json_scanner;
mod logs;
mod metrics;
mod models;
mod network_settings;
mod networks;
mod policy;
mod progress;
mod proxy;
mod pull;
mod registries;
mod remote;
mod request;
mod request_log;
mod response;
mod routes;
mod scope;
mod stats;
mod system;
mod top;
mod unsupported;
mod version;
mod vm_routes;
mod volumes;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};

pub use self::metrics::serve as serve_metrics;
pub use self::proxy::serve as serve_proxy;
pub use self::remote::RemoteListener;
use crate::audit::Who;
use crate::containers::RelayedConnections;
use crate::engine::Engine;

/// How long to wait after `accept` fails. It fails for want of descriptors, and no event says when some are free.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Serves the API on `listener` and on the sockets of containers. It never returns.
pub async fn serve(listener: UnixListener, relayed: RelayedConnections, engine: Arc<Engine>) {
    tokio::spawn(serve_containers(relayed, engine.clone()));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(serve_client(stream, engine.clone()));
            }
            Err(error) => {
                tracing::warn!("accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

/// Serves one connection to the API socket.
async fn serve_client(stream: UnixStream, engine: Arc<Engine>) {
    match identify(&stream).await {
        Ok(who) => connection::serve(stream, engine, who).await,
        Err(error) => tracing::warn!("identify a client: {error}"),
    }
}

/// Asks the kernel which process made the connection.
async fn identify(client: &UnixStream) -> io::Result<Who> {
    let credentials = client.peer_cred()?;
    let program = match credentials.pid() {
        // The name stays empty if the process has already exited, or is hidden from this user.
        Some(pid) => tokio::fs::read_to_string(format!("/proc/{pid}/comm"))
            .await
            .unwrap_or_default(),
        None => String::new(),
    };
    Ok(Who::Client {
        uid: credentials.uid(),
        pid: credentials.pid(),
        program: program.trim_end().to_owned(),
    })
}

/// Serves the connections that containers make to the API socket that is mounted in them.
async fn serve_containers(mut connections: RelayedConnections, engine: Arc<Engine>) {
    while let Some(relayed) = connections.recv().await {
        let engine = engine.clone();
        tokio::spawn(async move {
            let who = Who::Guest {
                container: relayed.container,
            };
            connection::serve(relayed.stream, engine, who).await;
            // Until now the connection has counted against its container's limit.
            drop(relayed.permit);
        });
    }
}
