//! The API over TCP, for clients that have a certificate from the operator's authority.
//!
//! Once its handshake is done, a connection is relayed to one end of a socket pair, and the other is served like any client of
//! the API socket.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, block_in_place};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::{ACCEPT_RETRY_DELAY, connection};
use crate::audit::Who;
use crate::engine::Engine;
use crate::error::{Context, Error, Result};
use crate::images::http_client::read_certificates;
use crate::settings::Remote;

/// How long a client has to prove who it is.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The most handshakes under way. A further one ends the oldest of the address that has the most.
const MAX_HANDSHAKES: usize = 256;
/// The most connections that have passed their handshake. Further ones are closed.
const MAX_CONNECTIONS: usize = 4096;
/// How often an idle connection is probed, to find clients that have gone.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);

/// A TCP socket that listens, with its certificates.
pub struct RemoteListener {
    socket: TcpListener,
    acceptor: TlsAcceptor,
}

fn server_config(remote: &Remote) -> Result<ServerConfig> {
    let provider = bulkhead_vmm::tls::provider();
    let mut authorities = RootCertStore::empty();
    for certificate in read_certificates(remote.authorities)? {
        authorities.add(certificate).context("read tlscacert")?;
    }
    let verifier =
        WebPkiClientVerifier::builder_with_provider(authorities.into(), provider.clone());
    let key = block_in_place(|| PrivateKeyDer::from_pem_file(remote.key)).context(format_args!(
        "read the private key in {}",
        remote.key.display()
    ))?;
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .context("set up TLS")?
        .with_client_cert_verifier(verifier.build().context("read tlscacert")?)
        .with_single_cert(read_certificates(remote.certificate)?, key)
        .context("use tlscert with tlskey")
}

/// The handshakes under way, oldest first.
#[derive(Default)]
struct Handshakes(Vec<(IpAddr, AbortHandle)>);

impl Handshakes {
    fn add(&mut self, client: IpAddr, task: AbortHandle) {
        self.0.retain(|(_, task)| !task.is_finished());
        if self.0.len() >= MAX_HANDSHAKES {
            let mut counts = HashMap::<_, usize>::new();
            self.0
                .iter()
                .for_each(|(address, _)| *counts.entry(*address).or_default() += 1);
            let most = counts.values().max();
            let oldest = self
                .0
                .iter()
                .position(|(address, _)| counts.get(address) == most);
            self.0.remove(oldest.unwrap_or(0)).1.abort();
        }
        self.0.push((client, task));
    }
}

impl RemoteListener {
    pub async fn bind(remote: &Remote<'_>) -> Result<Self> {
        let acceptor = Arc::new(server_config(remote)?).into();
        let bound = TcpListener::bind(remote.address.host_and_port()).await;
        let socket = bound.context(format_args!("listen on {}", remote.address))?;
        Ok(Self { socket, acceptor })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Serves the API. It never returns.
    pub async fn serve(self, engine: Arc<Engine>) {
        let mut handshakes = Handshakes::default();
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let Ok((stream, address)) = self.socket.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let (acceptor, engine, permits) =
                (self.acceptor.clone(), engine.clone(), permits.clone());
            let task = tokio::spawn(async move {
                let admit = async {
                    let (stream, subject) = authenticate(&acceptor, stream).await?;
                    let permit = permits
                        .try_acquire_owned()
                        .context("too many connections")?;
                    tokio::spawn(async move {
                        serve_client(stream, engine, Who::Remote { subject, address }).await;
                        drop(permit);
                    });
                    Result::<()>::Ok(())
                };
                // Anyone on the network can cause this, so it is not worth more than a line at debug level.
                if let Err(error) = admit.await {
                    tracing::debug!("refused a connection from {address}: {error}");
                }
            });
            handshakes.add(address.ip(), task.abort_handle());
        }
    }
}

/// Completes the handshake, and returns the subject of the client's certificate as RFC 4514 writes it.
async fn authenticate(
    acceptor: &TlsAcceptor,
    stream: TcpStream,
) -> Result<(TlsStream<TcpStream>, String)> {
    let keep_alive = TcpKeepalive::new()
        .with_time(KEEP_ALIVE_INTERVAL)
        .with_interval(KEEP_ALIVE_INTERVAL);
    (stream.set_nodelay(true))
        .and_then(|()| SockRef::from(&stream).set_tcp_keepalive(&keep_alive))
        .context("set the socket up")?;
    let accepted = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await;
    let stream = accepted
        .context("wait for the handshake")?
        .context("shake hands")?;
    let certificate = (stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(<[_]>::first))
    .ok_or_else(|| Error::invalid("it has no certificate"))?;
    let certificate = Certificate::from_der(certificate).context("read its certificate")?;
    let subject = certificate.tbs_certificate().subject().to_string();
    Ok((stream, subject))
}

async fn serve_client(stream: TlsStream<TcpStream>, engine: Arc<Engine>, who: Who) {
    match UnixStream::pair() {
        // A client that leaves abruptly is nothing to report.
        Ok((ours, theirs)) => drop(tokio::join!(
            relay(stream, ours),
            connection::serve(theirs, engine, who)
        )),
        Err(error) => tracing::warn!("serve a remote client: {error}"),
    }
}

/// Passes bytes both ways until the daemon has ended its direction, or the client has gone.
async fn relay(client: TlsStream<TcpStream>, daemon: UnixStream) -> io::Result<()> {
    let watched = TcpStream::from_std(SockRef::from(client.get_ref().0).try_clone()?.into())?;
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_daemon, mut to_daemon) = daemon.into_split();
    let receive = async {
        // An error ends the input like a proper close, which not every client sends.
        let _ = tokio::io::copy(&mut from_client, &mut to_daemon).await;
        let _ = to_daemon.shutdown().await;
        // Only a reset tells a client that has gone from one that waits for output.
        watched.ready(Interest::ERROR).await.map(drop)
    };
    let send = async {
        tokio::io::copy(&mut from_daemon, &mut to_client).await?;
        to_client.shutdown().await?;
        // To close a socket with unread input would reset it, and the client could lose the answer.
        tokio::time::sleep(connection::LINGER_TIMEOUT).await;
        Ok(())
    };
    tokio::select! {
        outcome = receive => outcome,
        outcome = send => outcome,
    }
}
