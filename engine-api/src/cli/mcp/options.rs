//! The flags of `bulkhead mcp`, which alone decide what a sandbox can reach.
//!
//! The doc comments on the fields are the text of `--help`.

use anyhow::{Context, bail, ensure};
use clap::Args;
use serde_json::{Value, json};

use crate::cli::options::SocketOptions;
use crate::reference::Reference;
use crate::settings::{
    Cpus, ImagePattern, SecretHosts, Size, TimeSpan, parse_egress, parse_secret_hosts,
};

/// Where a sandbox's commands start, and what a relative path is taken from.
pub const WORKSPACE: &str = "/workspace";
/// What the full names of Docker Hub's official images start with.
const OFFICIAL_IMAGES: &str = "docker.io/library/";
/// Marks the containers that are sandboxes, for `docker ps --filter`.
const LABEL: &str = "bulkhead-mcp";
/// The labels that a sandbox has unless a flag or the operator says otherwise, by their keys in a refusal.
pub const DEFAULT_LIMITS: [(&str, &str); 2] = [("ttl", "1h"), ("suspend-after", "1m")];

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub socket: SocketOptions,
    /// The image of a sandbox, unless the model names another
    #[arg(long, value_name = "NAME", default_value = "python:3-slim")]
    pub image: String,
    /// The other images that the model may name, with * for anything; may be repeated [default: Docker Hub's official images]
    #[arg(long, value_name = "PATTERN", value_parser = parse_pattern)]
    allow_image: Vec<ImagePattern>,
    /// What sandboxes may reach, as for the label bulkhead.egress; may be repeated [default: none]
    #[arg(long, value_name = "LIST")]
    egress: Vec<String>,
    /// Let sandboxes use this command's VARIABLE at HOST, which they may then reach, without seeing it; may be repeated
    #[arg(long, value_name = "VARIABLE@HOST")]
    secret: Vec<String>,
    /// A file or folder that every sandbox has; may be repeated
    #[arg(long, value_name = "HOST_PATH:PATH[:ro]")]
    bind: Vec<String>,
    /// How long a sandbox lives [default: 1h]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<TimeSpan>,
    /// How long a sandbox may be idle before it is suspended [default: 1m]
    #[arg(long, value_name = "DURATION")]
    suspend_after: Option<TimeSpan>,
    /// Each sandbox's memory [default: the daemon's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Each sandbox's CPUs [default: the daemon's]
    #[arg(long, value_name = "N")]
    cpus: Option<f64>,
    /// Each sandbox's disk [default: the daemon's]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// The most sandboxes that the model may have at a time
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub max_sandboxes: usize,
}

fn parse_pattern(text: &str) -> crate::error::Result<ImagePattern> {
    text.to_owned().try_into()
}

fn parse_bind(text: &str) -> anyhow::Result<Value> {
    let (source, target, is_read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [source, target] | [source, target, "rw"] => (source, target, false),
        [source, target, "ro"] => (source, target, true),
        _ => bail!("--bind {text} is not HOST_PATH:PATH or HOST_PATH:PATH:ro"),
    };
    ensure!(
        target.starts_with('/'),
        "--bind {text}: {target} is not an absolute path"
    );
    let source = std::fs::canonicalize(source).with_context(|| format!("--bind {text}"))?;
    Ok(json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": is_read_only}))
}

impl Options {
    fn secret_hosts(&self) -> anyhow::Result<SecretHosts> {
        match self.secret[..] {
            [] => Ok(SecretHosts::new()),
            _ => parse_secret_hosts(&self.secret.join(",")).context("--secret"),
        }
    }

    pub fn secret_names(&self) -> anyhow::Result<Vec<String>> {
        Ok(self.secret_hosts()?.into_keys().collect())
    }

    /// What sandboxes may reach, each entry once.
    pub fn destinations(&self) -> anyhow::Result<Vec<String>> {
        let mut rules: Vec<_> = self.secret_hosts()?.into_values().flatten().collect();
        for list in &self.egress {
            rules.extend(parse_egress(list).context("--egress")?);
        }
        let mut entries: Vec<_> = rules.into_iter().map(String::from).collect();
        entries.sort();
        entries.dedup();
        Ok(entries)
    }

    /// Returns the body of a request to create a sandbox, but for its image, its command and the [`DEFAULT_LIMITS`].
    pub fn template(&self) -> anyhow::Result<Value> {
        let variable = |name: String| {
            let value = std::env::var(&name).ok().filter(|value| !value.is_empty());
            let value = value.with_context(|| {
                format!("--secret names {name}, which is not set in the environment")
            })?;
            Ok(format!("{name}={value}"))
        };
        let egress = self.destinations()?.join(",");
        let mut labels =
            json!({LABEL: "", "bulkhead.egress": if egress.is_empty() { "none" } else { &egress }});
        for (key, value) in [
            ("ttl", self.ttl.map(String::from)),
            ("suspend-after", self.suspend_after.map(String::from)),
            (
                "secret-hosts",
                Some(self.secret.join(",")).filter(|list| !list.is_empty()),
            ),
        ] {
            if let Some(value) = value {
                labels[format!("bulkhead.{key}")] = value.into();
            }
        }
        Ok(json!({
            "Env": self.secret_names()?.into_iter().map(variable).collect::<anyhow::Result<Vec<_>>>()?,
            "Labels": labels,
            "WorkingDir": WORKSPACE,
            "HostConfig": {
                "Init": true,
                "Mounts": self.bind.iter().map(|text| parse_bind(text)).collect::<anyhow::Result<Vec<_>>>()?,
                "Memory": self.memory.map(|size| size.0),
                "NanoCpus": self.cpus.map(Cpus::try_from).transpose().context("--cpus")?.map(|cpus| cpus.0),
                "StorageOpt": self.disk.map(|size| json!({"size": size.0.to_string()})),
            },
        }))
    }

    /// Returns the full name of an image that the model has named, if it may. A pull would otherwise be a way out, to a
    /// registry of the model's choice.
    pub fn admit_image(&self, name: &str) -> anyhow::Result<Reference> {
        let is_allowed = |reference: &Reference| match &self.allow_image[..] {
            _ if name == self.image => true,
            [] => reference.to_string().starts_with(OFFICIAL_IMAGES),
            patterns => patterns.iter().any(|pattern| pattern.matches(reference)),
        };
        name.parse().ok().filter(is_allowed).with_context(|| {
            format!("The image {name:?} is not allowed. Leave image out to get {}, or name one that fits: {}.", self.image, self.allowed_images())
        })
    }

    /// Refuses an image that only has an official one's name, as any does that the user has built and given a short name.
    /// `digests` are those that the daemon knows it by.
    pub fn check_origin(&self, image: &Reference, digests: &[String]) -> anyhow::Result<()> {
        let is_from_there = |digest: &String| {
            (digest.parse::<Reference>()).is_ok_and(|digest| digest.repository == image.repository)
        };
        let is_users_choice = !self.allow_image.is_empty()
            || self
                .image
                .parse::<Reference>()
                .is_ok_and(|own| own == *image);
        anyhow::ensure!(
            is_users_choice || digests.iter().any(is_from_there),
            "The image {image} is not allowed, since it did not come from Docker Hub. Try another."
        );
        Ok(())
    }

    pub fn allowed_images(&self) -> String {
        if self.allow_image.is_empty() {
            return format!("{OFFICIAL_IMAGES}*");
        }
        let patterns: Vec<_> = self.allow_image.iter().cloned().map(String::from).collect();
        patterns.join(", ")
    }
}
