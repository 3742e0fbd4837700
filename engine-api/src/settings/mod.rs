//! The operator's settings, from a TOML file.

mod binds;
mod build;
mod daemon;
mod image_pattern;
mod labels;
mod limits;
mod registries;
mod remote;
mod start;
mod units;

use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::binds::AllowedBind;
use self::build::BuildSettings;
pub use self::daemon::{EngineChoice, LogLevel};
pub use self::image_pattern::ImagePattern;
pub use self::labels::{
    LabelSettings, SecretHosts, parse_egress, parse_secret_hosts, parse_secret_names,
};
pub use self::limits::{AdmissionSettings, ResourceSettings, check_disk_size};
pub use self::registries::{RegistryAccess, RegistrySettings};
pub use self::remote::{ListenAddress, Remote};
pub use self::start::StartSettings;
pub use self::units::{Cpus, Size, TimeSpan, suggest};
use crate::digest::Digest;
use crate::error::{Error, Result};
const MAX_FILE: u64 = 1 << 20;

/// The whole settings file. `docs/configuration.md` describes each key.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub socket: Option<PathBuf>,
    pub listen: Option<ListenAddress>,
    pub tlscacert: Option<PathBuf>,
    pub tlscert: Option<PathBuf>,
    pub tlskey: Option<PathBuf>,
    pub data_root: Option<PathBuf>,
    pub engine: Option<EngineChoice>,
    pub registry_mirrors: Vec<String>,
    pub insecure_registries: Vec<String>,
    pub log_level: Option<LogLevel>,
    pub profile: Profile,
    socket_relay: Option<SocketRelay>,
    host_network: Option<bool>,
    pub allowed_images: Option<Vec<ImagePattern>>,
    pub allowed_binds: Option<Vec<AllowedBind>>,
    pub audit_log: Option<PathBuf>,
    pub metrics_address: Option<SocketAddr>,
    pub secret_key_file: Option<PathBuf>,
    pub labels: LabelSettings,
    pub resources: ResourceSettings,
    pub admission: AdmissionSettings,
    pub registries: RegistrySettings,
    pub start: StartSettings,
    pub build: BuildSettings,
    /// Tells files with different keys or values apart, whatever their layout and comments.
    #[serde(skip)]
    pub digest: String,
}

/// A set of restrictions on every container. It is stored in each container's policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    #[default]
    Default,
    Hardened,
}

/// What a container gets that binds the engine's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SocketRelay {
    /// The API, without host paths beyond the container's own.
    Scoped,
    /// The whole API, and so the host's account.
    Full,
    /// Nothing: the bind is refused.
    Off,
}

impl Settings {
    pub fn load(path: &Path) -> Result<Self> {
        let mut text = String::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_string(&mut text));
        let settings = match read {
            Ok(length) if length as u64 > MAX_FILE => Err(Error::Invalid(format!(
                "it is over the limit of {MAX_FILE} bytes"
            ))),
            Ok(_) => Self::parse(&text),
            Err(error) => Err(Error::invalid(error)),
        };
        settings.map_err(|error| error.prefixed(path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let describe = |error| describe_syntax_error(text, &error);
        let mut settings: Self = toml::from_str(text).map_err(describe)?;
        settings.check()?;
        let sorted: Value = toml::from_str(text).map_err(describe)?;
        settings.digest = Digest::of(sorted.to_string().as_bytes())
            .id()
            .short()
            .to_owned();
        Ok(settings)
    }

    fn check(&self) -> Result<()> {
        if self.profile == Profile::Hardened && self.socket_relay() != SocketRelay::Off {
            return Err(Error::invalid(
                "socket-relay must be off with the hardened profile",
            ));
        }
        for (key, path) in [
            ("socket", &self.socket),
            ("tlscacert", &self.tlscacert),
            ("tlscert", &self.tlscert),
            ("tlskey", &self.tlskey),
            ("data-root", &self.data_root),
            ("audit-log", &self.audit_log),
            ("secret-key-file", &self.secret_key_file),
        ] {
            if path.as_ref().is_some_and(|path| path.is_relative()) {
                return Err(Error::Invalid(format!("{key} must be an absolute path")));
            }
        }
        self.resources.check()?;
        self.labels.egress_rules()?;
        self.labels.secret_names()?;
        self.labels.secret_hosts()?;
        Ok(())
    }

    /// The setting, or its default for the profile.
    pub fn socket_relay(&self) -> SocketRelay {
        self.socket_relay
            .unwrap_or(if self.profile == Profile::Hardened {
                SocketRelay::Off
            } else {
                SocketRelay::Scoped
            })
    }

    /// Refuses a bind of the engine's socket, by the name `path`, if the relay is off.
    pub fn check_socket_relay(&self, path: &str) -> Result<()> {
        if self.socket_relay() == SocketRelay::Off {
            return Err(Error::refused(
                "socket-relay",
                format_args!("{path} cannot be bound, since the relay is off"),
            ));
        }
        Ok(())
    }

    /// Refuses `--network host` unless the setting allows it. Unset, it is allowed only where the operator has not
    /// restricted what containers get of the host.
    pub fn check_host_network(&self) -> Result<()> {
        let reason = match self.host_network {
            Some(true) => return Ok(()),
            Some(false) => "the host's network is turned off",
            None if self.profile == Profile::Hardened => {
                "the hardened profile needs host-network = true for the host's network"
            }
            None if self.allowed_binds.is_some() => {
                "where allowed-binds is set, the host's network needs host-network = true"
            }
            None => return Ok(()),
        };
        Err(Error::refused("host-network", reason))
    }

    /// Lists each setting that limits something as its key and its value, for `docker info`.
    pub fn limits(&self) -> Vec<(String, String)> {
        let general = json!({
            "profile": self.profile,
            "socket-relay": self.socket_relay(),
            "host-network": self.host_network,
            "allowed-images": self.allowed_images,
            "allowed-binds": self.allowed_binds,
        });
        let mut rows = Vec::new();
        for section in [
            general,
            json!(self.labels),
            json!(self.resources),
            json!(self.admission),
        ] {
            flatten("", &section, &mut rows);
        }
        rows
    }
}

/// Names the line of an error in the file, and suggests a known key for an unknown one.
fn describe_syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let before = text.bytes().take(error.span().unwrap_or_default().start);
    let line = before.filter(|byte| *byte == b'\n').count() + 1;
    // serde puts the unknown word first, and then the known ones, each between backticks.
    let mut words = error.message().split('`').skip(1).step_by(2);
    let message = match words.next() {
        Some(key) if error.message().starts_with("unknown field") => {
            format!("unknown key {key}{}", suggest(key, words))
        }
        _ => error.message().to_owned(),
    };
    Error::Invalid(format!("line {line}: {message}"))
}

/// Adds a row for each value that is set in `value`. The keys of nested tables are joined by spaces.
fn flatten(key: &str, value: &Value, rows: &mut Vec<(String, String)>) {
    let text = |value: &Value| {
        value.as_str().map_or_else(
            || value.to_string().trim_end_matches(".0").to_owned(),
            str::to_owned,
        )
    };
    match value {
        Value::Null => {}
        Value::Object(members) => members
            .iter()
            .for_each(|(name, value)| flatten(format!("{key} {name}").trim_start(), value, rows)),
        Value::Array(items) if items.is_empty() => rows.push((key.to_owned(), "none".to_owned())),
        Value::Array(items) => rows.push((
            key.to_owned(),
            items.iter().map(text).collect::<Vec<_>>().join(", "),
        )),
        _ => rows.push((key.to_owned(), text(value))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_named_with_its_line_or_its_key() {
        for (text, complaint) in [
            (
                "\n[resources]\nmax_memroy = '1g'",
                "line 3: unknown key max_memroy; did you mean max-memory?",
            ),
            ("[lables]", "did you mean labels?"),
            ("[labels]\nttl = '10'", "line 2: \"10\" is not a duration"),
            ("[labels]\negress = ['a b']", "egress"),
            (
                "[resources]\nmax-cpus = 1\ndefault-cpus = 1.5",
                "default-cpus is above max-cpus",
            ),
            ("[resources]\nmax-disk = '1m'", "max-disk"),
            (
                "profile = 'hardened'\nsocket-relay = 'full'",
                "socket-relay must be off",
            ),
            ("allowed-binds = ['work']", "must be absolute"),
        ] {
            let error = Settings::parse(text).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    /// Returns the keys that `table` takes, which serde lists in its error for an unknown one.
    fn keys_of(table: &str) -> Vec<String> {
        let error = toml::from_str::<Settings>(&format!("{table}\nnonsense = 1")).unwrap_err();
        let known = error.message().strip_prefix("unknown field `nonsense`");
        let words = known.unwrap_or_default().split('`').skip(1).step_by(2);
        words.map(str::to_owned).collect()
    }

    #[test]
    fn the_manual_has_every_key() {
        let manual = std::fs::read_to_string("../docs/configuration.md").unwrap();
        let mut sections = manual.split("\n## ");
        let top = sections.next().unwrap();
        assert!(keys_of("").contains(&"profile".to_owned()));
        for key in keys_of("") {
            let inner = [format!("[{key}]"), format!("[{key}.name]")].map(|table| keys_of(&table));
            let title = format!("`[{key}]`");
            let section = sections.clone().find(|text| text.starts_with(&title));
            assert!(
                section.is_some() || top.contains(&format!("`{key}`")),
                "{key}"
            );
            for inner in inner.concat() {
                assert!(
                    section.unwrap().contains(&format!("`{inner}`")),
                    "{key}.{inner}"
                );
            }
        }
    }

    #[test]
    fn a_file_from_another_systems_editor_is_read() {
        let settings = Settings::parse("\u{feff}[resources]\r\nmax-cpus = 2\r\n").unwrap();
        assert!(
            settings
                .limits()
                .contains(&("max-cpus".to_owned(), "2".to_owned()))
        );
    }
}
