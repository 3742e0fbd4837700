//! The command line.

mod background;
mod boot;
#[cfg(feature = "containerd")]
mod containerd;
mod context;
mod doctor;
mod serve;
mod setup;
mod status;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::host::EngineChoice;
use crate::settings::Settings;
use crate::xdg;

const EXAMPLE: &str = "\
To start: eval \"$(bulkhead up)\", and then use docker as ever.

BULKHEAD_KERNEL names another guest kernel than the one that came with the binary. Pulls honour HTTPS_PROXY, \
HTTP_PROXY and NO_PROXY. The packages have the manual in share/doc/bulkhead.";

#[derive(Parser)]
#[command(version, about, after_long_help = EXAMPLE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon in the foreground. Containers go on running when it ends
    Serve {
        #[command(flatten)]
        options: Options,
        /// Leave the terminal, and close standard output once the socket listens
        #[arg(long, hide = true)]
        detached: bool,
    },
    /// Start the daemon in the background
    Up {
        #[command(flatten)]
        options: Options,
        /// Also make the docker CLI use it in every shell, through a context called bulkhead
        #[arg(long)]
        context: bool,
    },
    /// Stop the containers and the daemon
    Down {
        #[command(flatten)]
        socket: Socket,
        /// Leave containers running, for the next daemon to take over
        #[arg(long)]
        keep_containers: bool,
    },
    /// Say what the daemon is running, and under which limits
    Status(Socket),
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
        socket: Socket,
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
struct Socket {
    /// The API socket [default: $XDG_RUNTIME_DIR/bulkhead.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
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

#[derive(Args)]
struct Options {
    #[command(flatten)]
    socket: Socket,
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
}

fn default_data_root() -> anyhow::Result<PathBuf> {
    xdg::data().context("there is no home directory; give --data-root and --socket")
}

impl Socket {
    fn path(&self) -> anyhow::Result<PathBuf> {
        match &self.socket {
            Some(path) => Ok(std::path::absolute(path)?),
            None => Ok(xdg::runtime()
                .map_or_else(default_data_root, Ok)?
                .join("bulkhead.sock")),
        }
    }
}

impl Options {
    fn settings(&self) -> anyhow::Result<Settings> {
        let default = xdg::config()
            .map(|directory| directory.join("config.toml"))
            .filter(|path| path.symlink_metadata().is_ok());
        let mut settings = self
            .config
            .clone()
            .or(default)
            .map(|path| Settings::load(&path))
            .transpose()?
            .unwrap_or_default();
        settings.secret_key_file = settings
            .secret_key_file
            .take()
            .or(xdg::state().map(|state| state.join("secret.key")));
        Ok(settings)
    }

    fn data_root(&self) -> anyhow::Result<PathBuf> {
        self.data_root.clone().map_or_else(default_data_root, Ok)
    }
}

pub fn run() -> anyhow::Result<ExitCode> {
    match Cli::parse().command {
        Command::Serve { options, detached } => serve::run(&options, detached)?,
        Command::Up { options, context } => background::up(&options, context)?,
        Command::Setup => setup::run()?,
        Command::Completions { shell } => {
            // The generator panics if its reader leaves.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bulkhead", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Command::Manual { directory } => clap_mangen::generate_to(Cli::command(), directory)?,
        Command::Down {
            socket,
            keep_containers,
        } => background::down(&socket.path()?, keep_containers)?,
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
