//! `--log-driver` and `--log-opt`: how much of a container's output is kept, and the details that `docker logs
//! --details` shows with each line.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::Record;
use crate::error::{Error, Result};

/// The bytes of output that are kept, unless `max-size` says otherwise.
const DEFAULT_LOG_LIMIT: u64 = 100 << 20;
/// The drivers that Docker has and Bulkhead does not. They get another message than a name that nobody knows.
const DOCKERS_LOG_DRIVERS: &str = "awslogs fluentd gcplogs gelf journald splunk syslog";
/// The most bytes of details, which go out with every line.
const MAX_DETAILS: usize = 64 << 10;

/// A container's log driver and its options.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LogConfig {
    #[serde(rename = "Type")]
    pub driver: String,
    #[serde(rename = "Config")]
    pub settings: BTreeMap<String, String>,
}

impl LogConfig {
    fn get(&self, key: &str) -> &str {
        self.settings.get(key).map_or("", String::as_str)
    }

    /// Checks the driver and its options. Returns the bytes of output to keep, or `None` for no log.
    pub fn limit(&self) -> Result<Option<u64>> {
        let driver = &self.driver;
        match driver.as_str() {
            "none" => return Ok(None),
            "json-file" | "local" => {}
            _ if !DOCKERS_LOG_DRIVERS.split(' ').any(|known| known == driver) => {
                return Err(Error::Invalid(format!(
                    "error looking up logging plugin {driver}: plugin {driver:?} not found"
                )));
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "Bulkhead does not support the log driver {driver:?}, only json-file, local and none"
                )));
            }
        }
        let (mut size, mut files) = (DEFAULT_LOG_LIMIT, 1);
        for (key, value) in &self.settings {
            let invalid = || {
                Error::Invalid(format!(
                    "log opt {key} must be a positive size or number, not {value:?}"
                ))
            };
            match (key.as_str(), value.as_str()) {
                ("max-size", "-1") => size = u64::MAX,
                ("max-size", _) => size = parse_size(value).ok_or_else(invalid)?,
                ("max-file", _) => {
                    files = value
                        .parse()
                        .ok()
                        .filter(|files| *files > 0)
                        .ok_or_else(invalid)?
                }
                ("max-buffer-size", _) if self.get("mode") == "non-blocking" => {
                    parse_size(value).ok_or_else(invalid)?;
                }
                (key, value) => self.check_option(key, value)?,
            }
        }
        Ok(Some(size.saturating_mul(files)))
    }

    /// Checks an option that is no size. The log has no rotated files to compress, and no queue that could block.
    fn check_option(&self, key: &str, value: &str) -> Result<()> {
        Err(Error::Invalid(match (key, value.to_lowercase().as_str()) {
            ("compress", "true" | "t" | "1" | "false" | "f" | "0")
            | ("mode", "" | "blocking" | "non-blocking")
            | ("tag" | "labels" | "labels-regex" | "env" | "env-regex", _) => return Ok(()),
            ("compress", _) => format!("log opt compress must be true or false, not {value:?}"),
            ("mode", _) => format!("logger: logging mode not supported: {value}"),
            ("max-buffer-size", _) => {
                "logger: max-buffer-size option is only supported with 'mode=non-blocking'"
                    .to_owned()
            }
            _ => format!("unknown log opt '{key}' for {} log driver", self.driver),
        }))
    }

    /// Returns those of `pairs` whose names the option `key` lists, or the option `KEY-regex` matches.
    fn select<'a>(
        &self,
        key: &str,
        pairs: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Vec<(&'a str, &'a str)>> {
        let pattern = Some(self.get(&format!("{key}-regex")))
            .filter(|pattern| !pattern.is_empty())
            .map(Regex::new)
            .transpose()
            .map_err(|error| Error::Invalid(format!("log opt {key}-regex: {error}")))?;
        let is_selected = |name: &str| {
            self.get(key)
                .split_terminator(',')
                .any(|listed| listed == name)
                || pattern
                    .as_ref()
                    .is_some_and(|pattern| pattern.is_match(name))
        };
        Ok(pairs.filter(|(name, _)| is_selected(name)).collect())
    }
}

impl Record {
    /// Returns the details of each line of the log, as `name=value` pairs between commas. This fails on options that make
    /// no sense, so `create` calls it as a check.
    pub fn log_details(&self) -> Result<String> {
        let config = &self.options.log_config;
        if config.limit()?.is_none() {
            return Ok(String::new());
        }
        let labels = self
            .config
            .labels
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()));
        let variables = self
            .config
            .env
            .iter()
            .filter_map(|entry| entry.split_once('='));
        let tag = expand_template(config.get("tag"), |action| self.tag_field(action))?;
        let mut details = BTreeMap::from_iter(config.select("labels", labels)?);
        details.extend(config.select("env", variables)?);
        if !tag.is_empty() {
            details.insert("tag", &tag);
        }
        let escape =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let pairs: Vec<_> = details
            .iter()
            .map(|(name, value)| format!("{}={}", escape(name), escape(value)))
            .collect();
        Some(pairs.join(","))
            .filter(|details| details.len() <= MAX_DETAILS)
            .ok_or_else(too_long)
    }

    /// Evaluates what a tag's template has between `{{` and `}}`.
    fn tag_field(&self, action: &str) -> Option<String> {
        let image = self.image.to_string();
        Some(match action.split_whitespace().collect::<Vec<_>>()[..] {
            [".ID"] => self.id.short().to_owned(),
            [".FullID" | ".ContainerID"] => self.id.to_string(),
            [".Name"] => self.name.as_str().to_owned(),
            [".ContainerName"] => self.name.to_string(),
            // Docker cuts the id to 12 characters without taking its `sha256:` off.
            [".ImageID"] => image.get(..12)?.to_owned(),
            [".ImageFullID" | ".ContainerImageID"] => image,
            [".ImageName" | ".ContainerImageName"] => self.config.image.clone(),
            [".DaemonName"] => "docker".to_owned(),
            [".Command"] => self.command().join(" "),
            [".Hostname"] => rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
            ["index", ".ContainerLabels", name] => {
                let name = name.strip_prefix('"')?.strip_suffix('"')?;
                self.config.labels.get(name).cloned().unwrap_or_default()
            }
            _ => return None,
        })
    }
}

fn too_long() -> Error {
    Error::Invalid(format!(
        "the log's tag, labels and env are over the limit of {MAX_DETAILS} bytes"
    ))
}

/// Replaces each `{{ACTION}}` of a Go template with what `evaluate` makes of it.
fn expand_template(template: &str, evaluate: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut expanded = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once("{{") {
        let (action, after) = after
            .split_once("}}")
            .ok_or_else(|| Error::invalid("log opt tag: unclosed action"))?;
        expanded += before;
        expanded += &evaluate(action).ok_or_else(|| {
            Error::Invalid(format!(
                "Bulkhead does not support {{{{{action}}}}} in log opt tag, only fields such as {{{{.Name}}}} \
                 and {{{{index .ContainerLabels \"NAME\"}}}}"
            ))
        })?;
        if expanded.len() > MAX_DETAILS {
            return Err(too_long());
        }
        rest = after;
    }
    Ok(expanded + rest)
}

/// A size such as `10m` or `1.5GB`, in Docker's decimal units.
fn parse_size(text: &str) -> Option<u64> {
    // Docker takes KiB for 1,000 here.
    parse_size::parse_size(text.replace(['i', 'I'], ""))
        .ok()
        .filter(|bytes| *bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_has_its_actions_replaced_or_refused_by_name() {
        let expand = |template| {
            expand_template(template, |action| {
                (action.trim() == ".A").then(|| "{{a}}".to_owned())
            })
        };
        assert_eq!(expand("x{{.A}}/{{ .A }}}").unwrap(), "x{{a}}/{{a}}}");
        assert!(expand("{{.B}}").unwrap_err().to_string().contains("{{.B}}"));
        assert!(expand("{{.A").unwrap_err().to_string().contains("unclosed"));
    }

    #[test]
    fn sizes_are_decimal() {
        for (text, bytes) in [
            ("7", 7),
            ("1k", 1000),
            ("10m", 10_000_000),
            ("1.5 GB", 1_500_000_000),
            ("2KiB", 2000),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        assert!(
            ["", "0", "k", "-1k", "1x", "1.2.3k", "99999999999t"]
                .iter()
                .all(|text| parse_size(text).is_none())
        );
    }
}
