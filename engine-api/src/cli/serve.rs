//! `bulkhead serve`, which sets the process up as the daemon and serves the API until a signal ends it, and `bulkhead proxy`.

use std::fs::{self, File};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{UnixListener, UnixSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::block_in_place;
use tracing::{info, warn};

use super::{ServeOptions, logging, options};
use crate::engine::Engine;
use crate::host::{self, Host};
use crate::http::RemoteListener;
use crate::images::Registries;
use crate::settings::Settings;
use crate::store::create_private_directory;

/// What a detached daemon prints once its socket listens. `bulkhead up` waits for it.
pub const READY: &str = "ready";
/// How many clients may wait to be accepted.
const LISTEN_BACKLOG: u32 = 1024;

/// Runs the daemon, and returns when it has stopped.
pub fn run(options: &ServeOptions) -> anyhow::Result<()> {
    if options.detached {
        rustix::process::setsid().context("leave the terminal")?;
    }
    let settings = options.daemon.settings()?;
    logging::init(settings.log_level.unwrap_or_default());
    raise_file_limit()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(serve(settings, options.detached));
    // Work that is under way is not waited for: it has to be safe to cut off anyway, since a crash would do the same.
    runtime.shutdown_background();
    outcome
}

/// Runs the proxy for the daemon on `socket`, until a signal kills the process.
#[tokio::main(worker_threads = 1)]
pub async fn run_proxy(socket: &Path) -> anyhow::Result<()> {
    raise_file_limit()?;
    let path = host::proxy_socket(socket);
    let listener = listen(&path).with_context(|| format!("listen on {}", path.display()))?;
    eprintln!("Listening on {}", path.display());
    sd_notify::notify(false, &[sd_notify::NotifyState::Ready]).context("tell systemd")?;
    crate::http::serve_proxy(listener, socket).await;
    Ok(())
}

/// Raises the soft limit on open files to the hard one. Runners inherit it, and need a descriptor for each connection.
fn raise_file_limit() -> anyhow::Result<()> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: maximum,
        maximum,
    };
    setrlimit(Resource::Nofile, raised).context("raise the file limit")
}

async fn serve(settings: Settings, is_detached: bool) -> anyhow::Result<()> {
    // The handlers come first, so that a signal that arrives during the start is acted on after it.
    let mut sigterm = signal(SignalKind::terminate())?;
    let mut sigint = signal(SignalKind::interrupt())?;
    let mut sigusr1 = signal(SignalKind::user_defined1())?;

    let socket = options::socket(&settings)?;
    let data_root = options::data_root(&settings)?;
    let registries = Registries::new(&settings.registry_mirrors, &settings.insecure_registries)?;
    let mut host = block_in_place(|| Host::probe(settings))?;
    host.socket.clone_from(&socket);
    let (engine, relayed) = Engine::open(&data_root, host, registries).await?;
    let engine = Arc::new(engine);
    if let Some(address) = engine.host.settings.metrics_address {
        let listener = tokio::net::TcpListener::bind(address)
            .await
            .with_context(|| format!("listen on metrics-address {address}"))?;
        tokio::spawn(crate::http::serve_metrics(listener, engine.clone()));
    }
    if let Some(remote) = engine.host.settings.remote()? {
        let listener = RemoteListener::bind(&remote).await?;
        info!(
            "listening on tcp://{}, for clients with a certificate",
            listener.address()?
        );
        tokio::spawn(listener.serve(engine.clone()));
    }
    let listener = block_in_place(|| listen(&socket))
        .with_context(|| format!("listen on {}", socket.display()))?;

    info!(
        "using the {} engine: {}",
        engine.host.engine_name(),
        engine.host.engine_reason
    );
    for warning in engine.warnings() {
        warn!("{warning}");
    }
    info!("listening on {}", socket.display());
    sd_notify::notify(false, &[sd_notify::NotifyState::Ready]).context("tell systemd")?;
    if is_detached {
        println!("{READY}");
        // `bulkhead up` reads our standard output to its end, so that has to be closed.
        rustix::stdio::dup2_stdout(File::create("/dev/null")?)?;
    }

    tokio::select! {
        () = crate::http::serve(listener, relayed, engine.clone()) => {}
        _ = sigterm.recv() => {}
        _ = sigint.recv() => {}
        // This is `bulkhead down`. After the other signals, containers go on running.
        _ = sigusr1.recv() => engine.containers.shut_down_all().await,
    }
    info!("stopping");
    block_in_place(|| fs::remove_file(&socket)).context("remove the socket")
}

/// Creates the API socket, for its owner alone. A socket that a dead daemon left there is replaced.
fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            bail!("it exists and is not a socket");
        }
        if UnixStream::connect(path).is_ok() {
            bail!("another daemon is listening there");
        }
        fs::remove_file(path)?;
    }
    if let Some(directory) = path.parent() {
        create_private_directory(directory)?;
    }
    let socket = UnixSocket::new_stream()?;
    // The file takes its mode from the socket, so there is no moment at which others may connect.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(path)?;
    Ok(socket.listen(LISTEN_BACKLOG)?)
}
