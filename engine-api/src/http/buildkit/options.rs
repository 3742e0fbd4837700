//! The options of the Dockerfile frontend, which a client sends as a map of strings. Each is used, or refused by name.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bollard_buildkit_proto::moby::buildkit::v1::frontend::CacheOptionsEntry;
use serde::Deserialize;

use crate::build::{
    BuildKitInputs, BuildRequest, CacheUse, Cleanup, Client, ContextSource, Inputs, NamedContext,
    PinnedImage,
};
use crate::containers::{Caller, Ulimit};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::filters::Labels;
use crate::http::build::StepHostConfig;
use crate::http::unsupported::unsupported;
use crate::images::Keyring;
use crate::reference::split_reference;

/// The prefixes of options that change nothing here. They describe the client's folders or their version control, which
/// BuildKit uses for attestations and for sharing sessions, or repeat what we know of a linked build's result.
const WITHOUT_EFFECT: [&str; 5] = [
    "frontend.caps",
    "input-metadata:",
    "local-sessionid:",
    "sharedkey:localdir:",
    "vcs:",
];
const OTHER_DRIVER: &str = "use a builder with the docker-container driver";

/// Everything that the options say.
pub struct Options {
    pub request: BuildRequest,
    pub inputs: Inputs,
    /// The Dockerfile's name.
    pub filename: String,
    /// The client's folder that has the Dockerfile, or `None` if a remote context has it.
    pub dockerfile_folder: Option<String>,
    pub target: Option<String>,
    pub labels: Labels,
    /// One for each option that is newer than this daemon.
    pub warnings: Vec<String>,
}

/// The options that have not been used yet.
pub struct OptionMap(BTreeMap<String, String>);

/// An entry of the option `cache-imports`.
#[derive(Deserialize)]
struct CacheImport {
    #[serde(alias = "Type")]
    r#type: String,
    #[serde(alias = "Attrs", default)]
    attrs: HashMap<String, String>,
}

/// Fails unless `image`, from `# syntax=` or `BUILDKIT_SYNTAX`, is Docker's own frontend, which is built in.
pub fn check_frontend(image: &str) -> Result<()> {
    let name = image.split_whitespace().next().unwrap_or_default();
    match split_reference(name).map(|(repository, _)| repository.familiar()) {
        Ok(name) if ["docker/dockerfile", "docker/dockerfile-upstream"].contains(&&*name) => Ok(()),
        _ => Err(unsupported(&format!("the frontend {image}"), OTHER_DRIVER)),
    }
}

fn invalid(key: &str, value: &str) -> Error {
    Error::Invalid(format!("invalid value for {key}: {value:?}"))
}

/// Parses `NAME=SOFT[:HARD]`.
fn parse_ulimit(text: &str) -> Option<Ulimit> {
    let (name, limits) = text.split_once('=')?;
    let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
    Some(Ulimit {
        name: name.to_owned(),
        soft: soft.parse().ok()?,
        hard: hard.parse().ok()?,
    })
}

fn parse_named_context(
    value: &str,
    linked: &impl Fn(&str) -> Result<PinnedImage>,
) -> Result<NamedContext> {
    Ok(match value.split_once(':') {
        Some(("local", folder)) => NamedContext::Files(ContextSource::folder(folder)),
        Some(("input", key)) => NamedContext::Built(linked(key)?),
        Some(("docker-image", name)) => {
            NamedContext::Image(name.trim_start_matches('/').to_owned())
        }
        Some(("oci-layout", _)) => {
            return Err(unsupported("oci-layout contexts", "load the image first"));
        }
        _ => NamedContext::Files(ContextSource::remote(value)),
    })
}

impl OptionMap {
    pub fn new(options: HashMap<String, String>) -> Self {
        Self(options.into_iter().collect())
    }

    /// An empty value counts as not given.
    pub fn take(&mut self, key: &str) -> Option<String> {
        self.0.remove(key).filter(|value| !value.is_empty())
    }

    fn take_list(&mut self, key: &str) -> Vec<String> {
        let text = self.take(key).unwrap_or_default();
        text.split_terminator(',').map(str::to_owned).collect()
    }

    fn take_number(&mut self, key: &str) -> Result<Option<i64>> {
        let parse = |text: String| text.parse().map_err(|_| invalid(key, &text));
        self.take(key).map(parse).transpose()
    }

    /// Takes the options whose keys start with `prefix`, and returns them without it.
    fn take_prefixed(&mut self, prefix: &str) -> BTreeMap<String, String> {
        let taken = self.0.extract_if(.., |key, _| key.starts_with(prefix));
        let strip = |(key, value): (String, String)| (key[prefix.len()..].to_owned(), value);
        taken.map(strip).collect()
    }

    fn refuse_unsupported(&mut self) -> Result<()> {
        if let Some(request) = self.take("requestid") {
            let name = request.trim_start_matches("frontend.");
            let option = format!("--check or --call ({name})");
            return Err(unsupported(&option, OTHER_DRIVER));
        }
        if self.take("cgroup-parent").is_some() {
            let reason = "each step has a kernel of its own";
            return Err(unsupported("--cgroup-parent", reason));
        }
        for (kind, value) in self.take_prefixed("attest:") {
            // buildx asks for provenance by default, but only if the output can hold it without changing its form.
            if !value.contains("disabled=true") && !value.contains("inline-only=true") {
                return Err(unsupported(&format!("{kind} attestations"), OTHER_DRIVER));
            }
        }
        Ok(())
    }

    fn take_cache_use(&mut self, imports: &[CacheOptionsEntry]) -> Result<CacheUse> {
        let text = self
            .take("cache-imports")
            .unwrap_or_else(|| "[]".to_owned());
        let listed: Vec<CacheImport> =
            serde_json::from_str(&text).map_err(|_| invalid("cache-imports", &text))?;
        let listed = listed.iter().map(|entry| (&entry.r#type, &entry.attrs));
        let mut names = self.take_list("cache-from");
        for (kind, attributes) in
            listed.chain(imports.iter().map(|entry| (&entry.r#type, &entry.attrs)))
        {
            match attributes.get("ref") {
                Some(name) if kind == "registry" => names.push(name.clone()),
                _ => {
                    return Err(unsupported(
                        &format!("--cache-from type={kind}"),
                        OTHER_DRIVER,
                    ));
                }
            }
        }
        names.sort();
        names.dedup();
        let uncached = self.0.remove("no-cache").map(|names| names.to_lowercase());
        Ok(match uncached.as_deref() {
            Some("") => CacheUse::Off,
            stages => CacheUse::Selected {
                imports: names,
                uncached_stages: stages
                    .iter()
                    .flat_map(|names| names.split(','))
                    .map(str::to_owned)
                    .collect(),
            },
        })
    }

    fn take_host_config(&mut self) -> Result<StepHostConfig> {
        let mut ulimits = Vec::new();
        for text in self.take_list("ulimit") {
            ulimits.push(parse_ulimit(&text).ok_or_else(|| invalid("ulimit", &text))?);
        }
        Ok(StepHostConfig {
            ulimits,
            extra_hosts: self.take_list("add-hosts"),
            shm_size: self.take_number("shm-size")?,
            network_mode: self
                .take("force-network-mode")
                .filter(|mode| mode != "sandbox"),
            ..StepHostConfig::default()
        })
    }

    /// `linked` finds the result of another build by its key among the request's inputs.
    pub fn parse(
        mut self,
        engine: &Engine,
        caller: Caller,
        client: Arc<dyn Client>,
        cache_imports: &[CacheOptionsEntry],
        linked: impl Fn(&str) -> Result<PinnedImage>,
    ) -> Result<Options> {
        self.refuse_unsupported()?;
        let platform = match &self.take_list("platform")[..] {
            [] => None,
            [only] => Some(only.parse()?),
            _ => return Err(unsupported("several platforms at once", OTHER_DRIVER)),
        };
        let mut arguments = self.take_prefixed("build-arg:");
        if let Some(name) = self.take("hostname") {
            arguments.insert("BUILDKIT_SANDBOX_HOSTNAME".to_owned(), name);
        }
        let request = BuildRequest {
            tags: Vec::new(),
            arguments,
            platform,
            pull: self.take("image-resolve-mode").as_deref() == Some("pull"),
            keyring: Keyring::default(),
            cache: self.take_cache_use(cache_imports)?,
            run_options: self.take_host_config()?.into_run_options(engine, caller)?,
            cleanup: Cleanup::Always,
        };

        let mut named = BTreeMap::new();
        for (name, value) in self.take_prefixed("context:") {
            named.insert(name, parse_named_context(&value, &linked)?);
        }
        let folder = self.take("contextkey");
        let mut dockerfile_folder = self.take("dockerfilekey");
        let context = match self.take("context") {
            Some(url) => ContextSource::remote(&url),
            None => {
                dockerfile_folder.get_or_insert_with(|| "dockerfile".to_owned());
                ContextSource::folder(folder.as_deref().unwrap_or("context"))
            }
        };
        let filename = self.take("filename");
        let target = self.take("target");
        let labels = self.take_prefixed("label:");
        let unknown = self
            .0
            .keys()
            .filter(|key| !WITHOUT_EFFECT.iter().any(|known| key.starts_with(known)));
        let warning = |key| format!("Bulkhead does not know the option {key}, so it was discarded");
        Ok(Options {
            request,
            inputs: Inputs {
                context,
                buildkit: Some(BuildKitInputs { client, named }),
            },
            filename: filename.unwrap_or_else(|| "Dockerfile".to_owned()),
            dockerfile_folder,
            target,
            labels,
            warnings: unknown.map(warning).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dockers_own_frontend_is_built_in() {
        for image in [
            "docker/dockerfile",
            "docker/dockerfile:1.7-labs",
            "docker.io/docker/dockerfile:1 # a comment",
            "docker/dockerfile-upstream:master",
        ] {
            assert_eq!(check_frontend(image), Ok(()), "{image}");
        }
        for image in ["docker/dockerfile2", "example.test/docker/dockerfile:1", ""] {
            assert!(check_frontend(image).is_err(), "{image}");
        }
    }
}
