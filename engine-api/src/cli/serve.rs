//! `bulkhead serve`.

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
use tracing::{info, warn};

use super::Options;
use crate::engine::Engine;
use crate::host::Host;
use crate::images::Registries;
use crate::store::create_private_directory;

pub const READY: &str = "ready";

pub fn run(options: &Options, detached: bool) -> anyhow::Result<()> {
    if detached {
        rustix::process::setsid().context("leave the terminal")?;
    }
    // Its complaint about a log on a full disk would go to that log, and panic.
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .with_target(false)
        .init();
    // Runners inherit this, and need a descriptor for each connection.
    let files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )
    .context("raise the file limit")?;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(serve(options, detached));
    // What is under way is safe to cut off, as it would be by a crash.
    runtime.shutdown_background();
    outcome
}

async fn serve(options: &Options, detached: bool) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let mut stop_everything = signal(SignalKind::user_defined1())?;
    let socket = options.socket.path()?;
    let registries = Registries::new(&options.registry_mirror, &options.insecure_registry)?;
    let mut host = Host::probe(options.engine, options.settings()?)?;
    host.socket.clone_from(&socket);
    let engine = Arc::new(Engine::open(&options.data_root()?, host, registries).await?);
    if let Some(address) = engine.host.settings.metrics_address {
        let listener = tokio::net::TcpListener::bind(address)
            .await
            .with_context(|| format!("listen on metrics-address {address}"))?;
        tokio::spawn(crate::http::serve_metrics(listener, engine.clone()));
    }
    let listener = listen(&socket).with_context(|| format!("listen on {}", socket.display()))?;

    info!(
        "using the {} engine: {}",
        engine.host.engine_name(),
        engine.host.reason
    );
    engine
        .host
        .warnings()
        .iter()
        .for_each(|warning| warn!("{warning}"));
    info!("listening on {}", socket.display());
    sd_notify::notify(false, &[sd_notify::NotifyState::Ready]).context("tell systemd")?;
    if detached {
        println!("{READY}");
        rustix::stdio::dup2_stdout(File::create("/dev/null")?)?;
    }
    tokio::select! {
        () = crate::http::serve(listener, engine.clone()) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = stop_everything.recv() => engine.containers.suspend_all().await,
    }
    info!("stopping");
    fs::remove_file(&socket).context("remove the socket")
}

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
    path.parent().map_or(Ok(()), create_private_directory)?;
    let socket = UnixSocket::new_stream()?;
    // The file takes its mode from the socket, so there is no moment at which others may connect.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(path)?;
    Ok(socket.listen(1024)?)
}
