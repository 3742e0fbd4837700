//! The limits that the operator and a request's labels put on a container.

mod admission;
mod binds;
mod resources;
mod secrets;

use std::collections::BTreeSet;
use std::time::SystemTime;

use bulkhead_vmm::egress::{Egress, Rule};
use serde::{Deserialize, Serialize};

pub use self::admission::{Admission, AdmissionPermit};
pub use self::binds::admit_bind;
pub use self::resources::{Quota, Quotas};
pub use self::secrets::{SecretStore, SecretVariables};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::filters::Labels;
use crate::settings::{
    Profile, SecretHosts, Settings, Size, TimeSpan, parse_egress, parse_secret_hosts,
    parse_secret_names, suggest,
};

const PREFIX: &str = "bulkhead.";
const LABELS: [&str; 7] = [
    "ttl",
    "idle-timeout",
    "suspend-after",
    "egress",
    "secret-env",
    "secret-hosts",
    "restart-unhealthy",
];

/// The limits that are in force for one container. They are stored in its record, so a field's serialized name must never
/// change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub profile: Profile,
    /// How long after its creation the container is removed.
    pub ttl: Option<TimeSpan>,
    /// When it is removed. This is sooner than `ttl` says if the container that created it expires sooner.
    pub expires: Option<SystemTime>,
    /// How long it may go unused before it is stopped.
    pub idle_timeout: Option<TimeSpan>,
    /// How long it may be idle before it is suspended.
    pub suspend_after: Option<TimeSpan>,
    /// What it may reach over the network.
    pub egress: Egress,
    /// The names of the environment variables whose values are secret.
    pub secret_env: BTreeSet<String>,
    /// The variables whose values stay outside the VM, each with the hosts that get it.
    pub secret_hosts: SecretHosts,
    /// Whether an unhealthy container is stopped, so that its restart policy applies.
    pub restart_unhealthy: bool,
    /// The most that it may be given, also by `docker update`.
    #[serde(rename = "ceiling")]
    pub max: Quota,
    /// The size of its disk, if that is limited.
    pub disk: Option<Size>,
    /// The container through whose relayed socket it was created.
    pub creator: Option<Id>,
    /// The other containers that it comes from: its creator's creators, and one that has forked it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub earlier_creators: BTreeSet<Id>,
}

/// Sets a time limit to `wanted`, and refuses to make it longer than it was.
fn shorten(key: &'static str, limit: &mut Option<TimeSpan>, wanted: TimeSpan) -> Result<()> {
    match limit.replace(wanted) {
        Some(longest) if longest < wanted => Err(Error::refused(
            key,
            format_args!("{wanted} is longer than {longest}"),
        )),
        _ => Ok(()),
    }
}

impl Policy {
    /// The policy that the operator's settings give a container with no labels of its own.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let labels = &settings.labels;
        let rules = labels.egress_rules()?;
        Ok(Self {
            profile: settings.profile,
            ttl: labels.ttl,
            idle_timeout: labels.idle_timeout,
            suspend_after: labels.suspend_after,
            egress: Egress {
                no_private: settings.profile == Profile::Hardened && rules.is_none(),
                rules,
            },
            secret_env: labels.secret_names()?.into_iter().collect(),
            secret_hosts: labels.secret_hosts()?,
            restart_unhealthy: labels.restart_unhealthy == Some(true),
            ..Self::default()
        })
    }

    /// Applies the labels of a container that is created now. A label that would loosen the policy is refused.
    pub fn tightened(mut self, labels: &Labels) -> Result<Self> {
        for (label, value) in labels {
            // `Bulkhead.ttl` is refused too: its writer means it as a limit, and it would limit nothing.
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
        let own_expiry = self.ttl.map(|ttl| SystemTime::now() + ttl.0);
        self.expires = own_expiry.into_iter().chain(self.expires).min();
        Ok(self)
    }

    fn tighten_one(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("ttl", _) => shorten("ttl", &mut self.ttl, value.parse()?)?,
            ("idle-timeout", _) => shorten("idle-timeout", &mut self.idle_timeout, value.parse()?)?,
            ("suspend-after", _) => {
                shorten("suspend-after", &mut self.suspend_after, value.parse()?)?
            }
            ("egress", _) => {
                let rules = parse_egress(value)?;
                self.check_egress(&rules)?;
                self.egress.rules = Some(rules);
            }
            ("secret-env", _) => self.secret_env.extend(parse_secret_names(value)?),
            ("secret-hosts", _) => self.tighten_secret_hosts(parse_secret_hosts(value)?)?,
            // The one key that is left is restart-unhealthy.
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

    /// Adds further secrets, and narrows the hosts of those that the policy has already.
    fn tighten_secret_hosts(&mut self, wanted: SecretHosts) -> Result<()> {
        for (name, hosts) in wanted {
            let is_allowed = |host: &Rule| {
                let allowed = self.secret_hosts.get(&name);
                allowed.is_none_or(|allowed| allowed.iter().any(|rule| rule.covers(host)))
            };
            if let Some(host) = hosts.iter().find(|host| !is_allowed(host)) {
                return Err(Error::refused(
                    "secret-hosts",
                    format_args!("{name} may not go to {host}"),
                ));
            }
            self.secret_hosts.insert(name, hosts);
        }
        Ok(())
    }

    /// Returns the containers whose policies this one has to stay within.
    pub fn ancestors(&self) -> impl Iterator<Item = &Id> {
        self.creator.iter().chain(&self.earlier_creators)
    }

    /// Whether the value of the environment variable `name` is a secret of either kind.
    pub fn is_secret(&self, name: &str) -> bool {
        self.secret_env.contains(name) || self.secret_hosts.contains_key(name)
    }

    /// Refuses an egress list that allows more than this policy does.
    pub fn check_egress(&self, rules: &[Rule]) -> Result<()> {
        match rules.iter().find(|rule| !self.egress.allows(rule)) {
            Some(rule) => Err(Error::refused(
                "egress",
                format_args!("{rule} is beyond what the container may be allowed"),
            )),
            None => Ok(()),
        }
    }

    pub fn check_not_expired(&self) -> Result<()> {
        if self
            .expires
            .is_some_and(|expires| expires <= SystemTime::now())
        {
            return Err(Error::refused("ttl", "the container's time is up"));
        }
        Ok(())
    }

    /// Refuses a privileged container or exec under the hardened profile.
    pub fn check_privileged(&self) -> Result<()> {
        match self.profile {
            Profile::Hardened => Err(Error::refused(
                "profile",
                "nothing in a hardened container can be privileged",
            )),
            Profile::Default => Ok(()),
        }
    }

    /// Refuses a connection that the daemon would make on the container's behalf, if the container could not make it
    /// itself. `host` may be followed by a port.
    pub fn check_destination(&self, host: &str, default_port: u16) -> Result<()> {
        let destination = if host.contains(':') && !host.ends_with(']') {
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

    #[test]
    fn the_manual_has_every_label() {
        let manual = std::fs::read_to_string("../docs/labels.md").unwrap();
        for key in LABELS {
            assert!(manual.contains(&format!("| `{PREFIX}{key}=")), "{key}");
        }
    }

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
            ("suspend-after", "30s", "10s", "1m"),
            ("egress", "a.example, b.example", "none", "c.example"),
            (
                "secret-hosts",
                "A@*.a.example",
                "A@b.a.example:443, B@c.example",
                "A@c.example",
            ),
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
            ("secret-hosts", ""),
            ("secret-hosts", "A"),
            ("secret-hosts", "@a.example"),
            ("secret-hosts", "A=b@a.example"),
            ("secret-hosts", "A@https://a.example"),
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
