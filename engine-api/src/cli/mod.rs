//! The command line: its subcommands and their flags. Each subcommand's work is in a module of its own.
//!
//! The doc comments on the variants and fields of the clap types are the text of `--help`.

mod background;
mod boot;
mod client;
#[cfg(feature = "containerd")]
mod containerd;
mod docker_context;
mod doctor;
mod logging;
mod serve;
mod setup;
mod status;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Args, CommandFactory, Parser, Subcommand};

use self::logging::LogLevel;
use crate::host::EngineChoice;
use crate::settings::Settings;
use crate::xdg;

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
    Status(SocketOption),
    /// Say what this machine lacks, and how to get it
    Doctor {
        /// The CPU engine to check for
        #[arg(long, value_enum, default_value_t)]
        engine: EngineChoice,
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
        socket: SocketOption,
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
    socket: SocketOption,
    /// Leave containers running, for the next daemon to take over
    #[arg(long)]
    keep_containers: bool,
}

#[derive(Args)]
struct SocketOption {
    /// The API socket [default: $XDG_RUNTIME_DIR/bulkhead.sock]
    #[arg(id = "socket", long, value_name = "PATH")]
    given: Option<PathBuf>,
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

// The flags that `serve` and `up` share.
#[derive(Args)]
struct DaemonOptions {
    #[command(flatten)]
    socket: SocketOption,
    /// Where images and containers are kept [default: $XDG_DATA_HOME/bulkhead]
    #[arg(long, value_name = "DIR")]
    data_root: Option<PathBuf>,
    /// What runs the VMs
    #[arg(long, value_enum, default_value_t)]
    engine: EngineChoice,
    /// The settings file [default: $XDG_CONFIG_HOME/bulkhead/config.toml, if it exists]
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
    /// A mirror to try before Docker Hub; may be repeated
    #[arg(long, value_name = "URL")]
    registry_mirror: Vec<String>,
    /// A registry to reach without a valid certificate, or over plain HTTP; may be repeated
    #[arg(long, value_name = "HOST")]
    insecure_registry: Vec<String>,
    /// How much to log; debug adds each API request
    #[arg(
        long,
        value_name = "LEVEL",
        env = "BULKHEAD_LOG",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    log_level: LogLevel,
}

fn default_data_root() -> anyhow::Result<PathBuf> {
    xdg::data().context("there is no home directory; give --data-root and --socket")
}

impl SocketOption {
    /// Returns the absolute path of the API socket. Without a runtime directory, it is in the default data root.
    fn path(&self) -> anyhow::Result<PathBuf> {
        if let Some(path) = &self.given {
            return Ok(std::path::absolute(path)?);
        }
        let directory = match xdg::runtime() {
            Some(directory) => directory,
            None => default_data_root()?,
        };
        Ok(directory.join("bulkhead.sock"))
    }
}

impl DaemonOptions {
    /// Reads the settings file, if there is one.
    fn settings(&self) -> anyhow::Result<Settings> {
        // A dangling link counts as a file, so that it is reported instead of silently lifting every limit.
        let default_file = xdg::config()
            .map(|directory| directory.join("config.toml"))
            .filter(|path| path.symlink_metadata().is_ok());
        let mut settings = match self.config.clone().or(default_file) {
            Some(path) => Settings::load(&path)?,
            None => Settings::default(),
        };
        if settings.secret_key_file.is_none() {
            settings.secret_key_file = xdg::state().map(|state| state.join("secret.key"));
        }
        Ok(settings)
    }

    fn data_root(&self) -> anyhow::Result<PathBuf> {
        match &self.data_root {
            Some(path) => Ok(path.clone()),
            None => default_data_root(),
        }
    }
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
        Command::ImportContainerd { socket, source } => containerd::run(&socket.path()?, &source)?,
        #[cfg(not(feature = "containerd"))]
        Command::ImportContainerd { .. } => {
            anyhow::bail!(
                "this binary lacks containerd's client: use `make build FEATURES=containerd`"
            )
        }
        Command::Status(socket) => status::run(&socket.path()?)?,
        Command::Doctor { engine } => return Ok(doctor::run(engine)),
        Command::Boot { engine } => boot::run(engine)?,
    }
    Ok(ExitCode::SUCCESS)
}
