//! The flags that say where the daemon is and how it runs. Each has a key in the settings file, and wins over that.
//!
//! The doc comments on the fields are the text of `--help`.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;

use super::client::Client;
use crate::settings::{EngineChoice, ListenAddress, LogLevel, Settings};
use crate::xdg;

/// The name of the default API socket.
const SOCKET_NAME: &str = "bulkhead.sock";

// The flags of every command that speaks to a daemon, or is one.
#[derive(Args)]
pub struct SocketOptions {
    /// The API socket [default: that of DOCKER_HOST if Bulkhead listens there, or $XDG_RUNTIME_DIR/bulkhead.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    pub config: ConfigOption,
}

#[derive(Args)]
pub struct ConfigOption {
    /// The settings file [default: $XDG_CONFIG_HOME/bulkhead/config.toml, if it exists]
    #[arg(id = "config", long, value_name = "PATH")]
    given: Option<PathBuf>,
}

// The flags that `doctor` shares with `serve` and `up`.
#[derive(Args)]
pub struct HostOptions {
    /// Where images and containers are kept [default: $XDG_DATA_HOME/bulkhead]
    #[arg(long, value_name = "DIR")]
    data_root: Option<PathBuf>,
    /// What runs the VMs [default: auto]
    #[arg(long, value_enum)]
    engine: Option<EngineChoice>,
}

// The flags that `serve` and `up` share.
#[derive(Args)]
pub struct DaemonOptions {
    #[command(flatten)]
    pub socket: SocketOptions,
    #[command(flatten)]
    host: HostOptions,
    /// Also serve clients that have a certificate at this address, such as tcp://0.0.0.0:2376
    #[arg(long, value_name = "tcp://ADDRESS")]
    listen: Option<ListenAddress>,
    /// The authorities whose certificates let a client in, for --listen
    #[arg(long, value_name = "PATH")]
    tlscacert: Option<PathBuf>,
    /// The daemon's own certificate, for --listen
    #[arg(long, value_name = "PATH")]
    tlscert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, value_name = "PATH")]
    tlskey: Option<PathBuf>,
    /// A mirror to try before Docker Hub; may be repeated
    #[arg(long, value_name = "URL")]
    registry_mirror: Vec<String>,
    /// A registry, or a subnet of them, to reach without a valid certificate or over plain HTTP; may be repeated
    #[arg(long, value_name = "HOST")]
    insecure_registry: Vec<String>,
    /// How much to log; debug adds each API request [default: info]
    #[arg(
        long,
        value_name = "LEVEL",
        env = "BULKHEAD_LOG",
        value_enum,
        ignore_case = true
    )]
    log_level: Option<LogLevel>,
}

fn default_data_root() -> anyhow::Result<PathBuf> {
    xdg::data().context("there is no home directory; give --data-root and --socket")
}

/// Returns the data root that the settings name, or the default one.
pub fn data_root(settings: &Settings) -> anyhow::Result<PathBuf> {
    settings
        .data_root
        .clone()
        .map_or_else(default_data_root, Ok)
}

/// Returns the absolute path of the API socket that the settings name, or the default one. Without a runtime directory,
/// that is in the default data root.
pub fn socket(settings: &Settings) -> anyhow::Result<PathBuf> {
    if let Some(path) = &settings.socket {
        return Ok(std::path::absolute(path)?);
    }
    Ok(xdg::runtime()
        .map_or_else(default_data_root, Ok)?
        .join(SOCKET_NAME))
}

/// Returns the socket that `DOCKER_HOST` names, if a Bulkhead answers there. It may as well name Docker's.
fn docker_host() -> Option<PathBuf> {
    let socket = PathBuf::from(std::env::var("DOCKER_HOST").ok()?.strip_prefix("unix://")?);
    let runtime = tokio::runtime::Runtime::new().ok()?;
    runtime.block_on(Client::new(&socket).ping()).ok()?;
    Some(socket)
}

impl ConfigOption {
    /// Returns the settings file, if there is one.
    pub fn path(&self) -> Option<PathBuf> {
        // A dangling link counts as a file, so that it is reported instead of silently lifting every limit.
        let default_file = xdg::config()
            .map(|directory| directory.join("config.toml"))
            .filter(|path| path.symlink_metadata().is_ok());
        self.given.clone().or(default_file)
    }

    /// Reads the settings file. Without one, every setting has its default.
    pub fn load(&self) -> anyhow::Result<Settings> {
        let mut settings = self
            .path()
            .map_or_else(|| Settings::parse(""), |path| Settings::load(&path))?;
        if settings.secret_key_file.is_none() {
            settings.secret_key_file = xdg::state().map(|state| state.join("secret.key"));
        }
        Ok(settings)
    }
}

impl SocketOptions {
    /// Finds the socket of the daemon that the user means: by the flags, then by `DOCKER_HOST`, and then by the default
    /// settings file.
    pub fn find(&self) -> anyhow::Result<PathBuf> {
        if let Some(path) = &self.socket {
            return Ok(std::path::absolute(path)?);
        }
        let is_config_given = self.config.given.is_some();
        let settings = match self.config.load() {
            Ok(settings) => settings,
            Err(error) if is_config_given => return Err(error),
            // A mistake in the default file must not keep the user from stopping the daemon.
            Err(_) => Settings::default(),
        };
        if is_config_given && settings.socket.is_some() {
            return socket(&settings);
        }
        docker_host().map_or_else(|| socket(&settings), Ok)
    }

    /// Does as [`find`](Self::find), for a command whose parent may have withheld `XDG_RUNTIME_DIR`, as MCP clients do.
    pub fn find_without_session(&self) -> anyhow::Result<PathBuf> {
        let found = self.find()?;
        let is_fallback = xdg::runtime().is_none() && found == socket(&Settings::default())?;
        let directory = PathBuf::from(format!("/run/user/{}", rustix::process::getuid().as_raw()));
        if is_fallback
            && self.socket.is_none()
            && directory.is_dir()
            && Client::new(&found).probe().is_err()
        {
            return Ok(directory.join(SOCKET_NAME));
        }
        Ok(found)
    }
}

impl HostOptions {
    /// Replaces the settings whose flags were given.
    pub fn apply_to(&self, mut settings: Settings) -> Settings {
        settings.data_root = self.data_root.clone().or(settings.data_root);
        settings.engine = self.engine.or(settings.engine);
        settings
    }
}

impl DaemonOptions {
    /// Reads the settings file, and replaces the settings whose flags were given.
    pub fn settings(&self) -> anyhow::Result<Settings> {
        let mut settings = self.host.apply_to(self.socket.config.load()?);
        settings.socket = self.socket.socket.clone().or(settings.socket);
        settings.log_level = self.log_level.or(settings.log_level);
        settings.listen = self.listen.clone().or(settings.listen);
        settings.tlscacert = self.tlscacert.clone().or(settings.tlscacert);
        settings.tlscert = self.tlscert.clone().or(settings.tlscert);
        settings.tlskey = self.tlskey.clone().or(settings.tlskey);
        settings.remote()?;
        for (flags, setting) in [
            (&self.registry_mirror, &mut settings.registry_mirrors),
            (&self.insecure_registry, &mut settings.insecure_registries),
        ] {
            if !flags.is_empty() {
                setting.clone_from(flags);
            }
        }
        Ok(settings)
    }
}
