//! `--link` on the default bridge. That network has no name lookup, so as on Docker a link is an entry in `/etc/hosts`
//! and a set of environment variables.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::index::Index;
use super::lifecycle::Command;
use super::{Containers, Record, View, transport_name};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::networks::BRIDGE;

/// What a container's links gave it when it started. This is stored, so its serialized names must never change.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ResolvedLinks {
    /// Lines for `/etc/hosts`.
    pub hosts: String,
    pub environment: Vec<String>,
}

/// One entry of `Links`.
pub struct Link<'a> {
    pub container: &'a str,
    /// The name by which the linking container knows that one.
    pub alias: &'a str,
}

impl<'a> Link<'a> {
    /// Parses `db:database`, `/db:/app/database` or `db`.
    pub fn parse(text: &'a str) -> Self {
        let (container, alias) = text.split_once(':').unwrap_or((text, text));
        Self {
            container: container.trim_start_matches('/'),
            alias: alias.rsplit('/').next().unwrap_or(alias),
        }
    }
}

impl Record {
    /// Removes its link on the default bridge that has this alias, and returns whether there was one.
    pub(super) fn remove_link(&mut self, alias: &str) -> bool {
        let had_link = self.bridge_links().any(|link| link.alias == alias);
        let on_bridge = self
            .attachments
            .iter_mut()
            .filter(|attachment| attachment.network == BRIDGE);
        for links in on_bridge
            .map(|attachment| &mut attachment.links)
            .chain([&mut self.options.links])
        {
            links.retain(|text| !had_link || Link::parse(text).alias != alias);
        }
        had_link
    }

    /// Its links on the default bridge. On other networks a link is only an alias in DNS.
    fn bridge_links(&self) -> impl Iterator<Item = Link<'_>> {
        let on_bridge = self
            .attachments
            .iter()
            .filter(|attachment| attachment.network == BRIDGE);
        on_bridge
            .flat_map(|attachment| &attachment.links)
            .map(|text| Link::parse(text))
    }
}

fn find_target(index: &Index, name: &str) -> Result<Arc<View>> {
    match index.find(name) {
        Ok(container) => Ok(container.view()),
        Err(error) => Err(Error::Invalid(format!(
            "could not get container for {name}: {error}"
        ))),
    }
}

/// Fails if a new container links to one that does not exist.
pub fn check(index: &Index, record: &Record) -> Result<()> {
    record
        .bridge_links()
        .try_for_each(|link| find_target(index, link.container).map(drop))
}

impl Containers {
    /// Returns the containers that `record` links to, each with the further name that the link gives it, such as
    /// `/web/database`.
    pub fn linked_by(&self, record: &Record) -> Vec<(Arc<View>, String)> {
        let find = |link: Link| {
            Some((
                self.find(link.container).ok()?.view(),
                format!("{}/{}", record.name, link.alias),
            ))
        };
        record.bridge_links().filter_map(find).collect()
    }

    /// Removes the link that gives a container the name `/web/database`. As on Docker, a running `web` keeps its entry in
    /// `/etc/hosts` and its variables until its next start.
    pub async fn remove_link(&self, name: &str) -> Result<()> {
        let Some((parent, alias)) = name.trim_start_matches('/').split_once('/') else {
            self.find(name)?;
            return Err(Error::Internal(
                "Conflict, cannot remove the default link name of the container".to_owned(),
            ));
        };
        let alias = alias.to_owned();
        self.find(parent)?
            .send(|reply| Command::RemoveLink { alias, reply })
            .await
    }

    /// Returns the names that links give to containers, by the container's id.
    pub fn link_names(&self) -> HashMap<Id, BTreeSet<String>> {
        let mut names: HashMap<_, BTreeSet<_>> = HashMap::new();
        for (target, name) in self
            .all()
            .iter()
            .flat_map(|container| self.linked_by(&container.view()))
        {
            names.entry(target.id.clone()).or_default().insert(name);
        }
        names
    }
}

/// Looks up the containers that `record` links to, which must be running.
pub fn resolve(index: &Index, record: &Record) -> Result<ResolvedLinks> {
    let mut resolved = ResolvedLinks::default();
    for Link { container, alias } in record.bridge_links() {
        let target = find_target(index, container)?;
        let Some(endpoint) = target.bridge_endpoint() else {
            return Err(Error::Internal(format!(
                "Cannot link to a non running container: {} AS {}/{alias}",
                target.name, record.name
            )));
        };
        let address = endpoint.interface.address;
        resolved.hosts += &format!(
            "{address}\t{alias} {} {}\n",
            target.config.hostname,
            target.name.as_str()
        );

        let prefix = alias.to_uppercase().replace('-', "_");
        let variables = [format!("NAME={}/{alias}", record.name)]
            .into_iter()
            .chain(port_variables(&target, address))
            .chain(inherited_variables(&target));
        resolved
            .environment
            .extend(variables.map(|variable| format!("{prefix}_{variable}")));
    }
    Ok(resolved)
}

/// `PORT` for the target's lowest exposed port, and four variables for each, such as `PORT_80_TCP_ADDR`.
fn port_variables(target: &Record, address: Ipv4Addr) -> Vec<String> {
    let mut ports: Vec<_> = target.exposed_ports().collect();
    ports.sort();
    let mut variables = Vec::new();
    for port in ports {
        let (number, protocol) = (port.number, transport_name(port));
        let key = format!("PORT_{number}_{}", protocol.to_uppercase());
        let url = format!("{protocol}://{address}:{number}");
        if variables.is_empty() {
            variables.push(format!("PORT={url}"));
        }
        variables.extend([
            format!("{key}={url}"),
            format!("{key}_ADDR={address}"),
            format!("{key}_PORT={number}"),
            format!("{key}_PROTO={protocol}"),
        ]);
    }
    variables
}

/// The target's own environment, as `ENV_NAME=value`.
fn inherited_variables(target: &Record) -> impl Iterator<Item = String> {
    target
        .config
        .env
        .iter()
        .filter(|entry| !entry.starts_with("PATH=") && !entry.starts_with("HOME="))
        .map(|entry| format!("ENV_{entry}"))
}
