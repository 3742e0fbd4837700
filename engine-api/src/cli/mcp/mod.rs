//! `bulkhead mcp`: serves the Model Context Protocol on standard input and output, as a client of the daemon.
//!
//! The model is not trusted. `tools` has what it may ask for, `sandboxes` keeps it to the containers that it has made, and
//! all that those can reach comes from the [`Options`].

mod exec;
mod messages;
mod options;
mod sandboxes;
mod tools;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use rmcp::ServiceExt;
use tokio::signal::unix::{SignalKind, signal};

pub use self::options::Options;
use self::sandboxes::Sandboxes;
use self::tools::Tools;
use super::background;
use super::client::Client;

/// Serves until the client leaves, and then removes the sandboxes.
pub fn run(options: Options) -> anyhow::Result<()> {
    let template = options.template()?;
    let socket = find_or_start_daemon(&options)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let sandboxes = Arc::new(Sandboxes::new(Client::new(&socket), options, template));
    let outcome = runtime.block_on(serve(sandboxes.clone()));
    runtime.block_on(sandboxes.remove_all());
    // A read of standard input may still be waiting, and cannot be called off.
    runtime.shutdown_background();
    outcome
}

fn find_or_start_daemon(options: &Options) -> anyhow::Result<PathBuf> {
    let socket = options.socket.find_without_session()?;
    let is_listening = || Client::new(&socket).probe().is_ok();
    if !is_listening() {
        let started =
            background::start_for(&socket, &options.socket.config, &options.secret_names()?);
        // Another client may have started one just then.
        started.or_else(|error| is_listening().then_some(()).ok_or(error))?;
    }
    Ok(socket)
}

async fn serve(sandboxes: Arc<Sandboxes>) -> anyhow::Result<()> {
    let mut sigterm = signal(SignalKind::terminate())?;
    let mut sigint = signal(SignalKind::interrupt())?;
    sandboxes.client.ping().await?;
    let session = async {
        let service = Tools::new(sandboxes).serve(rmcp::transport::stdio()).await;
        service.context("begin the session")?.waiting().await?;
        Ok(())
    };
    tokio::select! {
        outcome = session => outcome,
        _ = sigterm.recv() => Ok(()),
        _ = sigint.recv() => Ok(()),
    }
}
