//! `bulkhead up` and `bulkhead down`.

use std::fs::OpenOptions;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::serve::READY;
use super::{Options, context};
use crate::store::{check_format, create_private_directory};

/// Only the lines that set clients up go to standard output, so that a shell can `eval` them.
pub fn up(options: &Options, with_context: bool) -> anyhow::Result<()> {
    let socket = options.socket.path()?;
    if UnixStream::connect(&socket).is_ok() {
        eprintln!("Bulkhead is already running.");
    } else {
        start(&options.data_root()?)?;
    }
    let host = format!("unix://{}", socket.display());
    println!("export DOCKER_HOST={}", quoted(&host));
    // With buildx installed, clients would otherwise ask for BuildKit.
    println!("export DOCKER_BUILDKIT=0");
    let program = quoted(&std::env::current_exe()?.to_string_lossy());
    let flag = match options.socket.socket {
        Some(_) => format!(" --socket {}", quoted(&socket.to_string_lossy())),
        None => String::new(),
    };
    if with_context {
        context::adopt(&host)?;
    } else {
        eprintln!("For a docker context, which holds in every shell: {program} up --context{flag}");
    }
    eprintln!("To stop it: {program} down{flag}");
    Ok(())
}

fn start(data_root: &Path) -> anyhow::Result<()> {
    check_format(data_root)?;
    create_private_directory(data_root)?;
    let path = data_root.join("daemon.log");
    let open = || {
        OpenOptions::new()
            .create(true)
            .read(true)
            .append(true)
            .open(&path)
    };
    let mut log = open().with_context(|| format!("open {}", path.display()))?;
    log.seek(SeekFrom::End(0))?;
    let mut daemon = Command::new(std::env::current_exe()?)
        .args(["serve", "--detached"])
        .args(
            std::env::args_os()
                .skip(2)
                .filter(|argument| argument != "--context"),
        )
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(open()?)
        .spawn()
        .context("start the daemon")?;
    let said = daemon.stdout.take().map(io::read_to_string).transpose()?;
    io::copy(&mut log, &mut io::stderr())?;
    if said.is_none_or(|said| said.trim() != READY) {
        bail!("the daemon did not start ({})", daemon.wait()?);
    }
    eprintln!("Bulkhead is running. Its log is {}", path.display());
    Ok(())
}

pub fn down(socket: &Path, keep_containers: bool) -> anyhow::Result<()> {
    let connection = match UnixStream::connect(socket) {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
            ) =>
        {
            eprintln!("Bulkhead is not running on {}.", socket.display());
            return Ok(());
        }
        connected => connected.with_context(|| format!("connect to {}", socket.display()))?,
    };
    let daemon = pidfd_open(
        rustix::net::sockopt::socket_peercred(&connection)?.pid,
        PidfdFlags::empty(),
    )?;
    if !is_bulkhead(connection)? {
        bail!("what listens on {} is not Bulkhead", socket.display());
    }
    pidfd_send_signal(
        &daemon,
        if keep_containers {
            Signal::TERM
        } else {
            Signal::USR1
        },
    )
    .context("signal the daemon")?;
    poll(&mut [PollFd::new(&daemon, PollFlags::IN)], None)?;
    eprintln!("Bulkhead has stopped.");
    Ok(())
}

fn is_bulkhead(connection: UnixStream) -> io::Result<bool> {
    Ok(exchange(connection, "HEAD /_ping")?.contains("Server: Bulkhead/"))
}

/// The whole answer to a request that has only a method and a path.
pub fn exchange(mut connection: UnixStream, request: &str) -> io::Result<String> {
    connection.set_read_timeout(Some(Duration::from_secs(30)))?;
    connection.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes())?;
    io::read_to_string(connection.take(1 << 20))
}

/// `text` as one word of a shell command.
fn quoted(text: &str) -> String {
    if text
        .chars()
        .all(|letter| letter.is_ascii_alphanumeric() || "/:._-".contains(letter))
    {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
