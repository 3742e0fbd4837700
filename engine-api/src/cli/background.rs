//! `bulkhead up` and `bulkhead down`, which start and stop a daemon that runs in the background.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::runtime::Runtime;

use super::client::Client;
use super::options::ConfigOption;
use super::serve::READY;
use super::{DownOptions, UpOptions, differences, docker_context, options};
use crate::settings::Settings;
use crate::store::{check_format, create_private_directory};

/// Starts a daemon unless one is running, and says how to use it. Only the lines that set clients up go to standard
/// output, so that a shell can `eval` them.
pub fn up(options: &UpOptions) -> anyhow::Result<()> {
    let settings = options.daemon.settings()?;
    let socket = options.daemon.socket.find()?;
    let program = shell_quote(&std::env::current_exe()?.to_string_lossy());
    let is_default = options::socket(&Settings::default()).is_ok_and(|default| default == socket);
    let flag = if is_default {
        String::new()
    } else {
        format!(" --socket {}", shell_quote(&socket.to_string_lossy()))
    };
    if Client::new(&socket).probe().is_ok() {
        let file = options.daemon.socket.config.path();
        let differences = differences::find(&socket, &settings, file.as_deref())?;
        ensure!(
            differences.is_empty(),
            "Bulkhead is already running on {} with other settings:\n  {}\n\
             To change them, first run: {program} down --keep-containers{flag}",
            socket.display(),
            differences.join("\n  ")
        );
        eprintln!("Bulkhead is already running.");
    } else {
        // The first two arguments are the program and `up`.
        let flags = std::env::args_os()
            .skip(2)
            .filter(|argument| argument != "--context");
        start_daemon(
            &options::data_root(&settings)?,
            serve_command()?.args(flags),
        )?;
    }
    let docker_host = format!("unix://{}", socket.display());
    println!("export DOCKER_HOST={}", shell_quote(&docker_host));

    if options.context {
        docker_context::create_and_use(&docker_host)?;
    } else {
        eprintln!("For a docker context, which holds in every shell: {program} up --context{flag}");
    }
    eprintln!("To stop it: {program} down{flag}");
    Ok(())
}

/// Starts a daemon on `socket` for another of our commands. It does not get the variables that are named in `secrets`.
pub fn start_for(socket: &Path, config: &ConfigOption, secrets: &[String]) -> anyhow::Result<()> {
    let mut command = serve_command()?;
    command.arg("--socket").arg(socket);
    if let Some(path) = config.path() {
        command.arg("--config").arg(path);
    }
    for name in secrets {
        command.env_remove(name);
    }
    start_daemon(&options::data_root(&config.load()?)?, &mut command)
}

fn serve_command() -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["serve", "--detached"]);
    Ok(command)
}

/// Runs a [`serve_command`], and waits until the daemon listens or fails. What it has logged by then is shown to the user.
fn start_daemon(data_root: &Path, serve: &mut Command) -> anyhow::Result<()> {
    check_format(data_root)?;
    create_private_directory(data_root)?;
    let log_path = data_root.join("daemon.log");
    let open_log = || {
        OpenOptions::new()
            .create(true)
            .read(true)
            .append(true)
            .open(&log_path)
            .with_context(|| format!("open {}", log_path.display()))
    };
    let mut new_lines = open_log()?;
    new_lines.seek(SeekFrom::End(0))?;

    let mut daemon = serve
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(open_log()?)
        .spawn()
        .context("start the daemon")?;
    let output = daemon.stdout.take().map(io::read_to_string).transpose()?;
    io::copy(&mut new_lines, &mut io::stderr())?;
    if output.is_none_or(|output| output.trim() != READY) {
        bail!("the daemon did not start ({})", daemon.wait()?);
    }
    eprintln!("Bulkhead is running. Its log is {}", log_path.display());
    Ok(())
}

/// Signals the daemon that listens on the socket, and waits until it has ended.
pub fn down(options: &DownOptions) -> anyhow::Result<()> {
    let socket = options.socket.find()?;
    let client = Client::new(&socket);
    let pid = match client.probe() {
        Ok(connection) => socket_peercred(&connection)?.pid,
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                eprintln!("Bulkhead is not running on {}.", socket.display());
                return Ok(());
            }
            _ => return Err(error).with_context(|| format!("connect to {}", socket.display())),
        },
    };
    // The pidfd is opened before the check, so that the signal cannot reach a later process with the same pid.
    let daemon = pidfd_open(pid, PidfdFlags::empty())?;
    Runtime::new()?.block_on(client.ping())?;

    let signal = if options.keep_containers {
        Signal::TERM
    } else {
        Signal::USR1
    };
    pidfd_send_signal(&daemon, signal).context("signal the daemon")?;
    // A pidfd becomes readable when its process ends.
    poll(&mut [PollFd::new(&daemon, PollFlags::IN)], None)?;
    eprintln!("Bulkhead has stopped.");
    Ok(())
}

/// Writes `text` as one word of a shell command.
fn shell_quote(text: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/:._-".contains(letter);
    if text.chars().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
