//! Starts a runner, a file server or the maker of a tmpfs. Each is the daemon's own binary, run with a subcommand and
//! one argument.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};
use tracing::level_filters::LevelFilter;

use crate::logging;

/// The argument after the subcommand, as JSON. Both ends are the same binary, so its form is free to change.
#[derive(Serialize, Deserialize)]
struct Argument<Config> {
    log_level: String,
    config: Config,
}

/// Runs `subcommand` with `socket` as its standard input. It logs to `log`, at this process's level. It prints nothing,
/// so the place of its standard output is free to pass it one more `file`.
pub fn spawn(
    subcommand: &str,
    config: &impl Serialize,
    socket: OwnedFd,
    file: Option<File>,
    log: File,
) -> io::Result<Child> {
    let argument = Argument {
        log_level: LevelFilter::current().to_string(),
        config,
    };
    // This path leads to the very binary that is running, even if an upgrade has replaced its file.
    Command::new("/proc/self/exe")
        .arg0("bulkhead")
        .args([subcommand, &serde_json::to_string(&argument)?])
        .env_clear()
        .current_dir("/")
        .stdin(socket)
        .stdout(file.map_or_else(Stdio::null, Stdio::from))
        .stderr(log)
        .spawn()
}

/// Waits for `child` in the background, so that it leaves no zombie.
pub fn reap(subcommand: &'static str, mut child: Child) {
    let pid = child.id();
    tokio::spawn(async move {
        match child.wait().await {
            Ok(status) => tracing::debug!(pid, "a {subcommand} ended with {status}"),
            Err(error) => tracing::warn!(pid, "wait for a {subcommand}: {error}"),
        }
    });
}

/// In the new process, sets up logging and returns the `config` that [`spawn`] was given.
pub fn init<Config: DeserializeOwned>(argument: &str) -> anyhow::Result<Config> {
    let argument: Argument<Config> = serde_json::from_str(argument).context("read the argument")?;
    logging::init(argument.log_level.parse().context("read the log level")?);
    Ok(argument.config)
}
