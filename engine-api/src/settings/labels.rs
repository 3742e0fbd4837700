//! `[labels]`: the operator's defaults for the `bulkhead.*` labels, and the syntax of the lists that both share.

use std::collections::BTreeMap;

use bulkhead_vmm::egress::Rule;
use serde::{Deserialize, Serialize};

use super::TimeSpan;
use crate::error::{Error, Result};

/// The most entries of `secret-hosts`. Every answer from their hosts is searched for each secret.
const MAX_SECRET_HOSTS: usize = 256;

/// The hosts that may get each variable's value, by the variable's name.
pub type SecretHosts = BTreeMap<String, Vec<Rule>>;

/// Each key is a label's name without `bulkhead.`. A container's own label may only be stricter.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct LabelSettings {
    pub ttl: Option<TimeSpan>,
    pub idle_timeout: Option<TimeSpan>,
    pub suspend_after: Option<TimeSpan>,
    egress: Option<Vec<String>>,
    secret_env: Option<Vec<String>>,
    secret_hosts: Option<Vec<String>>,
    pub restart_unhealthy: Option<bool>,
}

impl LabelSettings {
    /// The default egress list, or `None` if containers may reach anything.
    pub fn egress_rules(&self) -> Result<Option<Vec<Rule>>> {
        let parsed = self
            .egress
            .as_ref()
            .map(|list| parse_egress(&list.join(",")));
        parsed.transpose().map_err(|error| error.prefixed("egress"))
    }

    /// The variables that stay outside every container's VM.
    pub fn secret_hosts(&self) -> Result<SecretHosts> {
        match self.secret_hosts.as_deref().unwrap_or_default() {
            [] => Ok(SecretHosts::new()),
            list => {
                parse_secret_hosts(&list.join(",")).map_err(|error| error.prefixed("secret-hosts"))
            }
        }
    }

    /// The names of the variables that are secret in every container.
    pub fn secret_names(&self) -> Result<Vec<String>> {
        let list = self.secret_env.as_deref().unwrap_or_default().join(",");
        parse_secret_names(&list).map_err(|error| error.prefixed("secret-env"))
    }
}

fn split_list(list: &str) -> Vec<&str> {
    list.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .collect()
}

/// Parses destinations that are separated by commas, or the word `none`.
pub fn parse_egress(list: &str) -> Result<Vec<Rule>> {
    let entries = split_list(list);
    match entries[..] {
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

/// Parses entries of the form `NAME@HOST`, separated by commas.
pub fn parse_secret_hosts(list: &str) -> Result<SecretHosts> {
    let entries = split_list(list);
    if !(1..=MAX_SECRET_HOSTS).contains(&entries.len()) {
        return Err(Error::Invalid(format!(
            "it takes from 1 to {MAX_SECRET_HOSTS} entries"
        )));
    }
    let mut hosts = SecretHosts::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let is_name = |name: &str| parse_secret_names(name).is_ok_and(|names| names == [name]);
        // The entry may be the secret itself, so the message leaves it out.
        let (name, host) = (entry.split_once('@').filter(|(name, _)| is_name(name)))
            .ok_or_else(|| Error::Invalid(format!("entry {} is not VARIABLE@HOST", index + 1)))?;
        hosts
            .entry(name.to_owned())
            .or_default()
            .push(host.parse().map_err(Error::invalid)?);
    }
    Ok(hosts)
}

/// Parses the names of environment variables, separated by commas.
pub fn parse_secret_names(list: &str) -> Result<Vec<String>> {
    let names = split_list(list);
    let is_malformed =
        |name: &&&str| name.contains(|letter: char| letter == '=' || letter.is_whitespace());
    if let Some(entry) = names.iter().find(is_malformed) {
        // What follows the name may be the secret itself, so the message leaves it out.
        let name = entry.split(['=', ' ']).next().unwrap_or_default();
        return Err(Error::Invalid(format!(
            "it takes names separated by commas, and {name} is followed by something else"
        )));
    }
    Ok(names.into_iter().map(str::to_owned).collect())
}
