//! The limits that the operator and a request's labels put on a container.

mod admission;
mod binds;
mod images;
mod resources;
mod secrets;

use std::collections::BTreeSet;
use std::time::SystemTime;

use bulkhead_vmm::egress::{Egress, Rule};
use serde::{Deserialize, Serialize};

pub use self::admission::{Admission, Ticket, available_memory};
pub use self::binds::{AllowedBind, admit_bind};
pub use self::images::ImagePattern;
pub use self::resources::Ceiling;
pub use self::secrets::Vault;
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::filters::Labels;
use crate::settings::{Profile, Settings, Size, Span, suggest};

const PREFIX: &str = "bulkhead.";
const LABELS: [&str; 5] = [
    "ttl",
    "idle-timeout",
    "egress",
    "secret-env",
    "restart-unhealthy",
];

/// What is in force for one container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub profile: Profile,
    pub ttl: Option<Span>,
    /// Sooner than its `ttl` says if its creator's is.
    pub expires: Option<SystemTime>,
    pub idle_timeout: Option<Span>,
    pub egress: Egress,
    pub secret_env: BTreeSet<String>,
    pub restart_unhealthy: bool,
    pub ceiling: Ceiling,
    pub disk: Option<Size>,
    /// The container through whose socket it was made.
    pub creator: Option<Id>,
}

fn items(list: &str) -> Vec<&str> {
    list.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .collect()
}

fn parse_rules(entries: &[&str]) -> Result<Vec<Rule>> {
    match entries {
        ["none"] => Ok(Vec::new()),
        [] => Err(Error::invalid(
            "the list is empty; to allow nothing, say none",
        )),
        _ if entries.contains(&"none") => Err(Error::invalid("none must stand alone")),
        _ => entries
            .iter()
            .map(|entry| entry.parse().map_err(Error::invalid))
            .collect(),
    }
}

fn shorten(key: &'static str, limit: &mut Option<Span>, wanted: Span) -> Result<()> {
    match limit.replace(wanted) {
        Some(longest) if longest < wanted => Err(Error::refused(
            key,
            format_args!("{wanted} is longer than {longest}"),
        )),
        _ => Ok(()),
    }
}

impl Policy {
    /// For a request with no labels.
    pub fn of_operator(settings: &Settings) -> Result<Self> {
        let (labels, profile) = (&settings.labels, settings.profile);
        let mut policy = Self {
            profile,
            ttl: labels.ttl,
            idle_timeout: labels.idle_timeout,
            ..Self::default()
        };
        policy.restart_unhealthy = labels.restart_unhealthy == Some(true);
        for (key, list) in [
            ("egress", &labels.egress),
            ("secret-env", &labels.secret_env),
        ] {
            list.iter()
                .try_for_each(|list| policy.tighten_one(key, &list.join(",")))
                .map_err(|error| error.prefixed(key))?;
        }
        policy.egress.no_private = profile == Profile::Hardened && policy.egress.rules.is_none();
        Ok(policy)
    }

    /// With the labels of a container that is created now.
    pub fn tightened(mut self, labels: &Labels) -> Result<Self> {
        for (label, value) in labels {
            // In another case it would be ours to the reader, and limit nothing.
            let Some((_, key)) = label
                .split_at_checked(PREFIX.len())
                .filter(|(start, _)| start.eq_ignore_ascii_case(PREFIX))
            else {
                continue;
            };
            if !LABELS.contains(&key) || !label.starts_with(PREFIX) {
                let known = LABELS.map(|key| format!("{PREFIX}{key}"));
                return Err(Error::Invalid(format!(
                    "unknown label {label}{}",
                    suggest(label, known.iter().map(String::as_str))
                )));
            }
            self.tighten_one(key, value.trim())
                .map_err(|error| match error {
                    Error::Invalid(_) => error.prefixed(format_args!("invalid label {label}")),
                    _ => error,
                })?;
        }
        self.expires = self
            .ttl
            .map(|ttl| SystemTime::now() + ttl.0)
            .into_iter()
            .chain(self.expires)
            .min();
        Ok(self)
    }

    fn tighten_one(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("ttl", _) => shorten("ttl", &mut self.ttl, value.parse()?)?,
            ("idle-timeout", _) => shorten("idle-timeout", &mut self.idle_timeout, value.parse()?)?,
            ("egress", _) => {
                let rules = parse_rules(&items(value))?;
                if let Some(rule) = rules.iter().find(|rule| !self.egress.allows(rule)) {
                    return Err(Error::refused(
                        "egress",
                        format_args!("{rule} is beyond what the container may be allowed"),
                    ));
                }
                self.egress.rules = Some(rules);
            }
            ("secret-env", _) => {
                if let Some(name) = items(value).iter().find(|name| {
                    name.contains(|letter: char| letter == '=' || letter.is_whitespace())
                }) {
                    // Its value may be the secret.
                    let name = name.split(['=', ' ']).next().unwrap_or_default();
                    return Err(Error::Invalid(format!(
                        "it takes names separated by commas, and {name} is followed by something else"
                    )));
                }
                self.secret_env
                    .extend(items(value).into_iter().map(str::to_owned));
            }
            (_, "true") => self.restart_unhealthy = true,
            (_, "false") if self.restart_unhealthy => {
                return Err(Error::refused(
                    "restart-unhealthy",
                    "it cannot be turned off",
                ));
            }
            (_, "false") => {}
            _ => {
                return Err(Error::Invalid(format!(
                    "{value:?} is neither true nor false"
                )));
            }
        }
        Ok(())
    }

    /// For a container or an exec that asks for it.
    pub fn check_privileged(&self) -> Result<()> {
        match self.profile {
            Profile::Hardened => Err(Error::refused(
                "profile",
                "nothing in a hardened container can be privileged",
            )),
            Profile::Default => Ok(()),
        }
    }

    /// For what the daemon dials on a container's behalf. `host` may be followed by a port.
    pub fn check_destination(&self, host: &str, default_port: u16) -> Result<()> {
        let destination = if host.contains(':') {
            host.to_owned()
        } else {
            format!("{host}:{default_port}")
        };
        if self.egress.is_open()
            || destination
                .parse()
                .is_ok_and(|rule| self.egress.allows(&rule))
        {
            return Ok(());
        }
        Err(Error::refused(
            "egress",
            format_args!("{destination} may not be reached"),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tighten(policy: &Policy, key: &str, value: &str) -> Result<Policy> {
        policy
            .clone()
            .tightened(&[(format!("{PREFIX}{key}"), value.to_owned())].into())
    }

    #[test]
    fn a_label_tightens_and_never_loosens() {
        let cases = [
            ("ttl", "10m", "600s", "601s"),
            ("idle-timeout", "1h", "1m", "2h"),
            ("egress", "a.example, b.example", "none", "c.example"),
            ("restart-unhealthy", "true", "true", "false"),
        ];
        for (key, limit, tighter, looser) in cases {
            let policy = tighten(&Policy::default(), key, limit).unwrap();
            assert!(tighten(&policy, key, tighter).is_ok(), "{key}");
            assert!(
                matches!(tighten(&policy, key, looser), Err(Error::Refused { limit, .. }) if limit == key)
            );
        }
    }

    #[test]
    fn a_container_does_not_outlive_its_creator() {
        let creator = tighten(&Policy::default(), "ttl", "1h").unwrap();
        assert_eq!(
            tighten(&creator, "ttl", "1h").unwrap().expires,
            creator.expires
        );
    }

    #[test]
    fn a_label_that_would_limit_nothing_is_an_error() {
        for (key, value) in [
            ("tll", "1m"),
            ("ttl", ""),
            ("ttl", "0s"),
            ("egress", ""),
            ("egress", "none,a.example"),
            ("secret-env", "A B"),
        ] {
            assert!(
                matches!(
                    tighten(&Policy::default(), key, value),
                    Err(Error::Invalid(_))
                ),
                "{key}={value}"
            );
        }
    }
}
