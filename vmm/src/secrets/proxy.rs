//! The thread that ends the guest's TLS connections to its secrets' hosts, and passes their requests on over HTTP/1.1.
//!
//! Each connection of the guest's has one to the real server, which the gateway has already opened under the egress list.
//! Whatever address that leads to, it gets a secret only with a certificate for the secret's host.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::Acceptor;
use rustls::{ClientConfig, ServerConfig};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tracing::debug;

use super::body::ScrubbedBody;
use super::{ProxiedSecrets, SecretUse, rewrite};
use crate::tls::{self, Trust, Verifier};

/// The most that is read of a connection's start to find its server's name: one TLS record, with its header.
pub const MAX_CLIENT_HELLO: usize = (16 << 10) + 5;
/// The first two bytes of a record that starts a handshake, in every version of TLS.
const HANDSHAKE_RECORD: [u8; 2] = [22, 3];
/// The most connections that pass through the proxy at a time. Further ones are reset.
const MAX_CONNECTIONS: usize = 512;
/// The limit on the head of a request or an answer, and on each buffer for a body.
const BUFFER_SIZE: usize = 128 << 10;
/// How long the guest, and then the server, has for its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a request's method and of its path is reported.
const MAX_REPORTED_LENGTH: usize = 256;
const HTTP_1_1: &[u8] = b"http/1.1";

type Answer = Response<Either<ScrubbedBody, Full<Bytes>>>;

/// One container's proxy.
pub struct Proxy {
    secrets: ProxiedSecrets,
    connector: TlsConnector,
    /// Is told of each use of a secret. It must not block.
    report: Box<dyn Fn(SecretUse) + Send + Sync>,
    permits: Arc<Semaphore>,
    runtime: Handle,
}

/// What the first bytes of a connection say of it.
pub enum Verdict<T> {
    /// They are too few.
    Undecided,
    /// It is to be left alone.
    Pass,
    Intercept(T),
}

/// The server that an intercepted connection is for.
pub struct Route {
    proxy: Arc<Proxy>,
    /// The lower-case name that the guest has asked for, or else the address that it has dialled.
    host: String,
    port: u16,
}

/// Finds the server's name, if there is one, at the start of a TLS connection.
pub(super) fn read_client_hello(mut bytes: &[u8]) -> Verdict<Option<String>> {
    if bytes
        .iter()
        .zip(HANDSHAKE_RECORD)
        .any(|(byte, wanted)| *byte != wanted)
    {
        return Verdict::Pass;
    }
    let is_all = bytes.len() >= MAX_CLIENT_HELLO;
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(Some(accepted))) => {
                let name = accepted
                    .client_hello()
                    .server_name()
                    .map(str::to_ascii_lowercase);
                return Verdict::Intercept(name);
            }
            Ok(Ok(None)) if !is_all || !bytes.is_empty() => {}
            _ => return Verdict::Pass,
        }
    }
    Verdict::Undecided
}

impl Proxy {
    /// Starts the proxy's thread. Real servers are checked against `authorities`.
    pub fn start(
        secrets: ProxiedSecrets,
        authorities: Vec<CertificateDer<'static>>,
        report: impl Fn(SecretUse) + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Self>> {
        let mut config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier::new(
                authorities,
                Trust::Authorities,
            )))
            .with_no_client_auth();
        config.alpn_protocols = vec![HTTP_1_1.to_vec()];
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let proxy = Self {
            secrets,
            connector: Arc::new(config).into(),
            report: Box::new(report),
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            runtime: runtime.handle().clone(),
        };
        crate::spawn("secret-proxy", move || {
            runtime.block_on(std::future::pending::<()>())
        })?;
        Ok(Arc::new(proxy))
    }

    /// Decides on a connection to `remote` by the first `bytes` that the guest has sent on it.
    pub fn inspect(self: &Arc<Self>, remote: SocketAddr, bytes: &[u8]) -> Verdict<Route> {
        let host = match read_client_hello(bytes) {
            Verdict::Intercept(name) => name.unwrap_or_else(|| remote.ip().to_string()),
            Verdict::Undecided => return Verdict::Undecided,
            Verdict::Pass => return Verdict::Pass,
        };
        let port = remote.port();
        if !self
            .secrets
            .secrets
            .iter()
            .any(|secret| secret.is_for(&host, port))
        {
            return Verdict::Pass;
        }
        let proxy = self.clone();
        Verdict::Intercept(Route { proxy, host, port })
    }
}

/// Makes an answer of the proxy's own, which ends the connection.
fn failure(status: StatusCode, reason: &str) -> Answer {
    let mut answer = Response::new(Either::Right(format!("Bulkhead: {reason}\n").into()));
    *answer.status_mut() = status;
    (answer.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
    answer
}

/// Passes the bytes of a WebSocket in both directions.
async fn tunnel(guest: OnUpgrade, server: OnUpgrade) -> anyhow::Result<()> {
    let (mut guest, mut server) = (TokioIo::new(guest.await?), TokioIo::new(server.await?));
    tokio::io::copy_bidirectional(&mut guest, &mut server).await?;
    Ok(())
}

/// One intercepted connection, once both handshakes are over.
struct Connection {
    route: Route,
    /// The way to the real server, or why there is none.
    server: Result<Mutex<SendRequest<Incoming>>, String>,
    /// Whether the latest request has asked for a WebSocket.
    may_upgrade: AtomicBool,
    _permit: OwnedSemaphorePermit,
}

impl Route {
    /// Serves the connection in the background. Both sockets must be non-blocking.
    pub fn serve(self, guest: UnixStream, server: TcpStream) {
        let Ok(permit) = self.proxy.permits.clone().try_acquire_owned() else {
            return tracing::warn!(
                "refused a connection: the container has {MAX_CONNECTIONS} to its secrets' hosts"
            );
        };
        self.proxy.clone().runtime.spawn(async move {
            if let Err(error) = self.run(guest, server, permit).await {
                debug!("a connection to a secret's host has ended: {error:#}");
            }
        });
    }

    async fn run(
        self,
        guest: UnixStream,
        server: TcpStream,
        permit: OwnedSemaphorePermit,
    ) -> anyhow::Result<()> {
        let accept = self
            .acceptor()?
            .accept(tokio::net::UnixStream::from_std(guest)?);
        let (guest, server) =
            tokio::join!(timeout(HANDSHAKE_TIMEOUT, accept), self.connect(server));
        let guest = guest?.context("accept the guest's handshake")?;
        let (sender, server_closed) = match server {
            Ok((sender, closed)) => (Ok(Mutex::new(sender)), Some(closed)),
            Err(error) => (
                Err(format!("{} cannot be given a secret: {error:#}", self.host)),
                None,
            ),
        };
        let connection = Arc::new(Connection {
            route: self,
            server: sender.inspect_err(|reason| tracing::warn!("{reason}")),
            may_upgrade: false.into(),
            _permit: permit,
        });
        let service = service_fn(|request| connection.clone().forward(request));
        let mut serving = pin!(
            server::Builder::new()
                .auto_date_header(false)
                .preserve_header_case(true)
                .max_buf_size(BUFFER_SIZE)
                .serve_connection(TokioIo::new(guest), service)
                .with_upgrades()
        );
        if let Some(server_closed) = server_closed {
            tokio::select! {
                outcome = &mut serving => return Ok(outcome?),
                // The guest's client must find its idle connection closed, and not learn of that by a failed request.
                _ = server_closed => {}
            }
            // A shutdown would put `Connection: close` into the answer that begins a WebSocket.
            if !connection.may_upgrade.load(Ordering::Relaxed) {
                serving.as_mut().graceful_shutdown();
            }
        }
        Ok(serving.await?)
    }

    fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let (certificate, key) = self.proxy.secrets.authority.issue(&self.host)?;
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)?;
        config.alpn_protocols = vec![HTTP_1_1.to_vec()];
        // No later connection has this configuration, and so none could resume the session.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }

    /// Returns the way to the real server, and a task that ends when that connection takes no more requests.
    async fn connect(
        &self,
        socket: TcpStream,
    ) -> anyhow::Result<(SendRequest<Incoming>, JoinHandle<hyper::Result<()>>)> {
        let name = ServerName::try_from(self.host.clone())?;
        let handshake =
            (self.proxy.connector).connect(name, tokio::net::TcpStream::from_std(socket)?);
        let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await??;
        let (sender, connection) = client::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(BUFFER_SIZE)
            .handshake(TokioIo::new(stream))
            .await?;
        Ok((sender, tokio::spawn(connection.with_upgrades())))
    }

    fn report(&self, secret: &str, request: &hyper::http::request::Parts) {
        let start = |text: &str| text.chars().take(MAX_REPORTED_LENGTH).collect();
        (self.proxy.report)(SecretUse {
            secret: secret.to_owned(),
            host: self.host.clone(),
            method: start(request.method.as_str()),
            path: start(request.uri.path()),
            unreported: 0,
        });
    }
}

impl Connection {
    /// Passes one request on, and returns its answer. An error closes the guest's connection, as the server has closed ours.
    async fn forward(self: Arc<Self>, mut request: Request<Incoming>) -> hyper::Result<Answer> {
        let route = &self.route;
        let mut server = match &self.server {
            Ok(server) => server.lock().await,
            Err(reason) => return Ok(failure(StatusCode::BAD_GATEWAY, reason)),
        };
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        if !rewrite::is_addressed_to(&head, &route.host) {
            let reason = format!("this connection takes only requests for {}", route.host);
            return Ok(failure(StatusCode::MISDIRECTED_REQUEST, &reason));
        }
        server.ready().await?;
        let secrets = &route.proxy.secrets.secrets;
        let rewritten =
            rewrite::insert_secrets(&mut head.headers, secrets, &route.host, route.port);
        (rewritten.used.iter()).for_each(|secret| route.report(secret, &head));
        let is_upgrade = head.headers.contains_key(UPGRADE);
        self.may_upgrade.store(is_upgrade, Ordering::Relaxed);

        let mut answer = server.send_request(Request::from_parts(head, body)).await?;
        if answer.status() == StatusCode::SWITCHING_PROTOCOLS && is_upgrade {
            let (connection, server_upgrade) = (self.clone(), hyper::upgrade::on(&mut answer));
            tokio::spawn(async move {
                if let Err(error) = tunnel(guest_upgrade, server_upgrade).await {
                    debug!(
                        "a WebSocket to {} has ended: {error:#}",
                        connection.route.host
                    );
                }
            });
        }
        let (mut head, body) = answer.into_parts();
        let has_framing = [CONTENT_LENGTH, TRANSFER_ENCODING]
            .iter()
            .any(|name| head.headers.contains_key(name));
        rewrite::scrub_head(&mut head, &rewritten.for_answer, !body.is_end_stream());
        let body = ScrubbedBody::new(body, rewritten.for_answer, !has_framing);
        Ok(Response::from_parts(head, Either::Left(body)))
    }
}
