//! An image's configuration, in the format of the OCI image specification with Docker's additions.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serialize};

use super::Platform;
use crate::digest::Digest;
use crate::error::Error;
use crate::filters::Labels;

/// The JSON value `{}`. Go writes a set as a map whose values are all this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EmptyObject {}

/// How to run an image: the `config` object of its configuration, and Docker's `Config`.
///
/// A container's configuration is one of these too, merged with its image's. Where `None` and an empty list both
/// exist, they stand for Go's `null` and `[]`, which Docker tells apart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct RunConfig {
    pub hostname: String,
    pub domainname: String,
    pub user: String,
    pub attach_stdin: bool,
    pub attach_stdout: bool,
    pub attach_stderr: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub exposed_ports: BTreeMap<String, EmptyObject>,
    pub tty: bool,
    pub open_stdin: bool,
    pub stdin_once: bool,
    pub env: Vec<String>,
    #[serde(deserialize_with = "string_or_list")]
    pub cmd: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthcheck: Option<Healthcheck>,
    pub image: String,
    pub volumes: Option<BTreeMap<String, EmptyObject>>,
    pub working_dir: String,
    #[serde(deserialize_with = "string_or_list")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub network_disabled: bool,
    pub on_build: Option<Vec<String>>,
    pub labels: Labels,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub stop_signal: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_timeout: Option<i64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
}

impl RunConfig {
    /// Returns the program and arguments that run a command in shell form, as `SHELL` sets them.
    pub fn shell(&self) -> Vec<String> {
        if self.shell.is_empty() {
            vec!["/bin/sh".to_owned(), "-c".to_owned()]
        } else {
            self.shell.clone()
        }
    }
}

/// A `HEALTHCHECK`. Durations are in nanoseconds, and zero means the image's value or else the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Healthcheck {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub test: Vec<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub interval: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub timeout: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub start_period: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub start_interval: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub retries: i64,
}

impl Healthcheck {
    /// Refuses the times and counts that Docker refuses.
    pub fn check(&self) -> crate::error::Result<()> {
        const MIN_NANOSECONDS: i64 = 1_000_000;
        for (name, nanoseconds) in [
            ("Interval", self.interval),
            ("Timeout", self.timeout),
            ("StartPeriod", self.start_period),
            ("StartInterval", self.start_interval),
        ] {
            if nanoseconds != 0 && nanoseconds < MIN_NANOSECONDS {
                return Err(Error::Invalid(format!(
                    "{name} in Healthcheck cannot be less than 1ms"
                )));
            }
        }
        if self.retries < 0 {
            return Err(Error::invalid("Retries in Healthcheck cannot be negative"));
        }
        Ok(())
    }
}

fn is_zero(number: &i64) -> bool {
    *number == 0
}

/// Reads a command that is either a list of arguments or one string, which is then its only argument.
pub fn string_or_list<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "Cmd and Entrypoint must be a string or an array of strings"
    )]
    enum Command {
        String(String),
        List(Vec<String>),
    }
    Ok(match Option::deserialize(deserializer)? {
        Some(Command::String(argument)) => Some(vec![argument]),
        Some(Command::List(arguments)) => Some(arguments),
        None => None,
    })
}

/// The parts of an image's configuration that the daemon reads. The whole is kept as text, in the image's record.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    pub os: String,
    pub architecture: String,
    pub variant: String,
    pub created: String,
    pub author: String,
    pub comment: String,
    pub docker_version: String,
    pub config: RunConfig,
    pub rootfs: RootFs,
    pub history: Vec<HistoryStep>,
}

/// One entry of an image's history.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HistoryStep {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub created: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub created_by: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub author: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub comment: String,
    /// Whether the step added no layer, as `ENV` does not.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub empty_layer: bool,
}

/// Parses an RFC 3339 time, as in the `created` fields.
pub fn parse_time(text: &str) -> Option<SystemTime> {
    text.parse::<jiff::Timestamp>().ok()?.try_into().ok()
}

/// An image's layers.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct RootFs {
    /// The digests of the layers' uncompressed tars, bottom first.
    pub diff_ids: Vec<Digest>,
}

impl ImageConfig {
    /// Returns the platform that the image says it is for.
    pub fn platform(&self) -> Platform {
        Platform {
            os: self.os.clone(),
            architecture: self.architecture.clone(),
            variant: self.variant.clone(),
        }
    }
}
