//! The options that say which namespaces and which control group a container has. Where Docker means the host's, they
//! are the guest's. `sharing` has what follows from joining another container's.

use std::path::{Component, Path};

use bulkhead_protocol::{IpcMode, Namespaces, PidMode};

use super::sharing::owner_in;
use super::{Options, Record};
use crate::error::{Error, Result};
use crate::images::RunConfig;
use crate::networks::{Attachment, HOST};

/// Where Docker puts a container's control group unless it is given a parent.
const DEFAULT_CGROUP_PARENT: &str = "docker";
const MAX_CGROUP_PARENT: usize = 1024;

impl Options {
    /// Parses the modes into what init has to do.
    pub(super) fn namespaces(&self) -> Result<Namespaces> {
        let invalid =
            |kind: &str, mode: &str| Error::Invalid(format!("invalid {kind} mode: {mode}"));
        let owner = |kind: &str, mode: &str| match owner_in(mode) {
            Some(name) if !name.is_empty() => Ok(name.to_owned()),
            _ => Err(invalid(kind, mode)),
        };
        let is_host = |kind: &str, mode: &str, private: &str| match mode {
            "host" => Ok(true),
            _ if mode == private => Ok(false),
            _ => Err(invalid(kind, mode)),
        };
        Ok(Namespaces {
            network: (owner_in(&self.network_mode).map(|_| owner("network", &self.network_mode)))
                .transpose()?,
            pid: match self.pid_mode.as_str() {
                "" => PidMode::Private,
                "host" => PidMode::Guest,
                mode => PidMode::Container(owner("PID", mode)?),
            },
            ipc: match self.ipc_mode.as_str() {
                "private" => IpcMode::Private,
                "none" => IpcMode::NoSharedMemory,
                "shareable" => IpcMode::Shareable,
                "host" => IpcMode::Guest,
                mode => IpcMode::Container(owner("IPC", mode)?),
            },
            has_guest_uts: is_host("UTS", &self.uts_mode, "")?,
            has_guest_cgroups: is_host("cgroup namespace", &self.cgroupns_mode, "private")?,
        })
    }

    /// Refuses what cannot go with a shared namespace, with Docker's messages. `config` is the request's own.
    pub(super) fn check_conflicts(
        &self,
        config: &RunConfig,
        attachments: &[Attachment],
    ) -> Result<()> {
        let joins_network = owner_in(&self.network_mode).is_some();
        let is_on_host = attachments
            .iter()
            .any(|attachment| attachment.network == HOST);
        let (has_hostname, has_links) = (!config.hostname.is_empty(), !self.links.is_empty());
        let publishes = !self.port_bindings.is_empty() || self.publish_all_ports;
        let with_joined_network = [
            (has_hostname, "hostname and the network mode"),
            (has_links, "container type network can't be used with links"),
            (!self.dns.is_empty(), "dns and the network mode"),
            (
                !self.extra_hosts.is_empty(),
                "custom host-to-IP mapping and the network mode",
            ),
            (
                publishes,
                "port publishing and the container type network mode",
            ),
            (
                !config.exposed_ports.is_empty(),
                "port exposing and the container type network mode",
            ),
        ];
        let others = [
            (
                has_hostname && self.uts_mode == "host",
                "hostname and the UTS mode",
            ),
            (
                has_links && is_on_host,
                "host type networking can't be used with links",
            ),
        ];
        let mut conflicts = with_joined_network
            .into_iter()
            .filter(|_| joins_network)
            .chain(others);
        match conflicts.find(|(applies, _)| *applies) {
            Some((_, conflict)) => Err(Error::Invalid(format!("conflicting options: {conflict}"))),
            None => Ok(()),
        }
    }
}

impl Record {
    /// Returns where its control group is to be, if it can see that or has asked for a place.
    pub(super) fn cgroup_path(&self) -> Result<Option<String>> {
        let parent = match self.options.cgroup_parent.as_str() {
            "" if self.options.cgroupns_mode == "host" => DEFAULT_CGROUP_PARENT,
            "" => return Ok(None),
            parent => parent,
        };
        let mut names = Vec::new();
        let mut is_valid = parent.len() <= MAX_CGROUP_PARENT && !parent.contains(char::is_control);
        for component in Path::new(parent).components() {
            match component {
                Component::Normal(name) => names.push(name.to_string_lossy()),
                Component::ParentDir => is_valid = false,
                _ => {}
            }
        }
        if !is_valid {
            return Err(Error::Invalid(format!(
                "invalid CgroupParent {parent:?}: it may have {MAX_CGROUP_PARENT} bytes, no \"..\" and no control character"
            )));
        }
        names.push(self.id.as_str().into());
        Ok(Some(names.join("/")))
    }
}
