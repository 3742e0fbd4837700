//! The command line: its subcommands and their flags. Each subcommand's work is in a module of its own.
//!
//! The doc comments on the variants and fields of the clap types are the text of `--help`.

mod background;
mod boot;
mod client;
#[cfg(feature = "containerd")]
mod containerd;
mod containers;
mod differences;
mod docker_context;
mod doctor;
mod logging;
mod mcp;
mod options;
mod serve;
mod setup;
mod status;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};
use serde_json::json;

use self::options::{ConfigOption, DaemonOptions, HostOptions, SocketOptions};
use crate::settings::EngineChoice;

/// The text at the end of `--help`.
const HELP_FOOTER: &str = "\
To start: eval \"$(bulkhead up)\", and then use docker as ever.

BULKHEAD_KERNEL names another guest kernel than the one that came with the binary. Pulls honour HTTPS_PROXY, \
HTTP_PROXY and NO_PROXY. The packages have the manual in share/doc/bulkhead.";

#[derive(Parser)]
#[command(version, about, after_long_help = HELP_FOOTER)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon in the foreground. Containers go on running when it ends
    Serve(ServeOptions),
    /// Start the daemon in the background
    Up(UpOptions),
    /// Stop the containers and the daemon
    Down(DownOptions),
    /// Say what the daemon is running, and under which limits
    Status(SocketOptions),
    /// Move running containers' memory to disk. Each wakes by itself when it is needed
    Suspend(ContainerNames),
    /// Wake suspended containers
    Resume(ContainerNames),
    /// Start copies of a running container, with its memory, processes and files, and print their ids
    Fork {
        #[command(flatten)]
        socket: SocketOptions,
        /// How many copies to start
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: usize,
        /// The container's name or id
        name: String,
    },
    /// Give a container a new time to live, from now
    Ttl {
        #[command(flatten)]
        socket: SocketOptions,
        /// The container's name or id
        name: String,
        /// The time that it has left, such as 90s or 1h30m
        duration: String,
    },
    /// Replace a container's egress list, and end the connections that it no longer allows
    Egress {
        #[command(flatten)]
        socket: SocketOptions,
        /// The container's name or id
        name: String,
        /// Destinations separated by commas, or none
        list: String,
    },
    /// Send a signal to the process of an exec
    KillExec {
        #[command(flatten)]
        socket: SocketOptions,
        /// The signal's name or number
        #[arg(long, short, default_value = "KILL")]
        signal: String,
        /// One of the ExecIDs that docker inspect shows
        id: String,
    },
    /// Give an AI agent sandboxes, through the Model Context Protocol on standard input and output
    Mcp(mcp::Options),
    /// Serve the API at SOCKET.proxy too, where waits and followed logs outlast a restart of the daemon, as Nomad needs
    Proxy(SocketOptions),
    /// Say what this machine lacks, and how to get it
    Doctor {
        #[command(flatten)]
        host: HostOptions,
        #[command(flatten)]
        config: ConfigOption,
    },
    /// Build the guest kernel, if the binary came without one
    Setup,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages, for the packages
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// Copy images from a local containerd to the running daemon
    ImportContainerd {
        #[command(flatten)]
        socket: SocketOptions,
        #[command(flatten)]
        source: ContainerdSource,
    },
    /// Boot one empty VM for the benchmark
    #[command(hide = true)]
    Boot {
        #[arg(long, value_enum, default_value_t)]
        engine: EngineChoice,
    },
}

#[derive(Args)]
struct ServeOptions {
    #[command(flatten)]
    daemon: DaemonOptions,
    /// Leave the terminal, and close standard output once the socket listens
    #[arg(long, hide = true)]
    detached: bool,
}

#[derive(Args)]
struct UpOptions {
    #[command(flatten)]
    daemon: DaemonOptions,
    /// Also make the docker CLI use it in every shell, through a context called bulkhead
    #[arg(long)]
    context: bool,
}

#[derive(Args)]
struct DownOptions {
    #[command(flatten)]
    socket: SocketOptions,
    /// Leave containers running, for the next daemon to take over
    #[arg(long)]
    keep_containers: bool,
}

#[derive(Args)]
struct ContainerNames {
    #[command(flatten)]
    socket: SocketOptions,
    /// The containers' names or ids
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
}

#[derive(Args)]
struct ContainerdSource {
    /// containerd's socket
    #[arg(
        long,
        value_name = "PATH",
        default_value = "/run/containerd/containerd.sock"
    )]
    address: PathBuf,
    /// containerd's namespace: Kubernetes uses k8s.io, and Docker moby
    #[arg(long, value_name = "NAME", default_value = "default")]
    namespace: String,
    /// The images to copy [default: all]
    #[arg(value_name = "IMAGE")]
    images: Vec<String>,
}

/// Parses the process's arguments, and runs the subcommand that they name.
pub fn run() -> anyhow::Result<ExitCode> {
    match Cli::parse().command {
        Command::Serve(options) => serve::run(&options)?,
        Command::Up(options) => background::up(&options)?,
        Command::Down(options) => background::down(&options)?,
        Command::Setup => setup::run()?,
        Command::Completions { shell } => {
            // The generator panics if a write fails, as it does on a closed pipe, so it writes to memory.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bulkhead", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Command::Manual { directory } => clap_mangen::generate_to(Cli::command(), directory)?,
        #[cfg(feature = "containerd")]
        Command::ImportContainerd { socket, source } => containerd::run(&socket.find()?, &source)?,
        #[cfg(not(feature = "containerd"))]
        Command::ImportContainerd { .. } => {
            anyhow::bail!(
                "this binary lacks containerd's client: use `make build FEATURES=containerd`"
            )
        }
        Command::Status(socket) => status::run(&socket.find()?)?,
        Command::Suspend(given) => {
            containers::change(&given.socket.find()?, "suspend", &given.names)?
        }
        Command::Resume(given) => {
            containers::change(&given.socket.find()?, "resume", &given.names)?
        }
        Command::Fork {
            socket,
            count,
            name,
        } => containers::fork(&socket.find()?, &name, count)?,
        Command::Ttl {
            socket,
            name,
            duration,
        } => containers::change_policy(&socket.find()?, &name, &json!({"Ttl": duration}))?,
        Command::Egress { socket, name, list } => {
            containers::change_policy(&socket.find()?, &name, &json!({"Egress": [list]}))?
        }
        Command::KillExec { socket, signal, id } => {
            containers::kill_exec(&socket.find()?, &id, &signal)?
        }
        Command::Mcp(options) => mcp::run(options)?,
        Command::Proxy(socket) => serve::run_proxy(&socket.find()?)?,
        Command::Doctor { host, config } => return doctor::run(host.apply_to(config.load()?)),
        Command::Boot { engine } => boot::run(engine)?,
    }
    Ok(ExitCode::SUCCESS)
}
