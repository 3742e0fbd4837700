//! `docker ps` and `docker container prune`.

use std::cmp::Reverse;
use std::sync::Arc;

use bulkhead_vmm::network::Port;
use bulkhead_vmm::task::{HealthStatus, Phase};
use regex_lite::Regex;

use super::index::Index;
use super::{Container, Force, Services, View};
use crate::digest::Id;
use crate::error::Result;
use crate::filters::{Filters, any_of};
use crate::networks::parse_ports;

const FILTERS: &str = "ancestor before exited expose health id is-task isolation \
    label name network publish since status volume";
/// The states that a container can be in.
pub const STATE_NAMES: [&str; 5] = ["created", "running", "paused", "restarting", "exited"];
/// The states that Docker's filter accepts.
const STATES: [&str; 7] = [
    "created",
    "restarting",
    "running",
    "removing",
    "paused",
    "exited",
    "dead",
];
const HEALTH_STATES: [&str; 4] = ["starting", "healthy", "unhealthy", "none"];

impl View {
    /// Docker's word for the container's state.
    pub fn state_name(&self) -> &'static str {
        match self.status.phase {
            Phase::Created => "created",
            Phase::Running => "running",
            Phase::Paused => "paused",
            Phase::Restarting => "restarting",
            Phase::Exited => "exited",
        }
    }

    /// Docker's word for the container's health, or `none` if it has no health check.
    pub fn health_name(&self) -> &'static str {
        self.status
            .health
            .as_ref()
            .map_or("none", |health| match health.verdict {
                HealthStatus::Starting => "starting",
                HealthStatus::Healthy => "healthy",
                HealthStatus::Unhealthy => "unhealthy",
            })
    }
}

/// What `docker ps` asks for.
#[derive(Default)]
pub struct ListRequest {
    pub filters: Filters,
    /// Whether to include the containers that are not running. A limit, or a filter on status, includes them too.
    pub all: bool,
    /// How many of the newest to list.
    pub limit: Option<usize>,
}

/// Lists the containers that pass the filters, newest first.
pub(super) fn list(
    index: &Index,
    services: &Services,
    request: &ListRequest,
) -> Result<Vec<(Arc<Container>, Arc<View>)>> {
    let ListRequest {
        filters,
        all,
        limit,
    } = request;
    filters.allow_only(&FILTERS.split(' ').collect::<Vec<_>>())?;
    let one_of = |key, known: &[&'static str]| {
        filters.parsed(key, |value| {
            known.iter().copied().find(|name| *name == value)
        })
    };
    let states = one_of("status", &STATES)?;
    let healths = one_of("health", &HEALTH_STATES)?;
    let ports = |key| filters.parsed(key, |text| parse_ports(text).map(Vec::from_iter));
    let codes = filters.parsed("exited", |code| code.parse::<i64>().ok())?;
    let exposed = ports("expose")?;
    let creation_times = |key| {
        filters
            .values(key)
            .iter()
            .map(|name| Ok(index.find(name)?.view().created))
            .collect::<Result<Vec<_>>>()
    };
    let before = creation_times("before")?;
    let since = creation_times("since")?;
    // In the next lists, `None` stands for a value that names nothing, and so matches no container.
    let ancestors: Vec<_> = filters
        .values("ancestor")
        .iter()
        .map(|name| services.images.id_of(name).ok())
        .collect();
    let names: Vec<_> = filters
        .values("name")
        .iter()
        .map(|pattern| Regex::new(pattern).ok())
        .collect();
    let published = ports("publish")?;
    let networks: Vec<_> = filters
        .values("network")
        .iter()
        .map(|name| services.networks.find(name).ok())
        .collect();
    // No container is a swarm's task.
    let wants_tasks = filters.flag("is-task")? == Some(true);

    let is_wanted = |view: &View| {
        (*all || limit.is_some() || !states.is_empty() || view.status.is_active())
            && !wants_tasks
            && any_of(&states, |state| *state == view.state_name())
            && any_of(&healths, |health| *health == view.health_name())
            && any_of(&codes, |code| {
                view.status.phase == Phase::Exited && *code == i64::from(view.status.exit_code)
            })
            && any_of(&exposed, |wanted| {
                view.exposed_ports().any(|port| wanted.contains(&port))
            })
            && any_of(&published, |wanted| {
                view.published.iter().any(|found| {
                    wanted.contains(&Port {
                        number: found.host.port(),
                        ..found.port
                    })
                })
            })
            && any_of(&networks, |wanted| {
                wanted.iter().any(|wanted| {
                    view.attachments
                        .iter()
                        .any(|found| found.network == wanted.spec.name)
                })
            })
            && any_of(&ancestors, |image| image.as_ref() == Some(&view.image))
            && any_of(&names, |pattern| {
                pattern.iter().any(|pattern| {
                    pattern.is_match(view.name.as_str()) || pattern.is_match(&view.name.to_string())
                })
            })
            && before.iter().all(|time| view.created < *time)
            && since.iter().all(|time| view.created > *time)
            && filters.any("id", |prefix| view.id.as_str().starts_with(prefix))
            && filters.any("volume", |wanted| {
                view.mounts.iter().any(|mount| mount.is_known_as(wanted))
            })
            && filters.any("isolation", |isolation| isolation == "default")
            && filters.match_labels(&view.config.labels)
    };
    let mut found: Vec<_> = index
        .all()
        .into_iter()
        .map(|container| (container.clone(), container.view()))
        .collect();
    found.retain(|(_, view)| is_wanted(view));
    found.sort_by_key(|(_, view)| Reverse(view.created));
    found.truncate(limit.unwrap_or(usize::MAX));
    Ok(found)
}

/// Removes the containers that are not running, and returns their ids and the bytes that they held.
pub(super) async fn prune(index: &Index, filters: &Filters) -> Result<(Vec<Id>, u64)> {
    filters.allow_only(&["label", "label!", "until"])?;
    let until = filters.time("until")?;
    let mut removed = Vec::new();
    let mut reclaimed = 0;
    for container in index.all() {
        let view = container.view();
        if !view.status.is_active()
            && until.is_none_or(|until| view.created < until)
            && filters.match_labels(&view.config.labels)
        {
            let size = container.written_size().await;
            // The removal refuses a container that has been started meanwhile.
            if container
                .remove(Force::No, super::AnonymousVolumes::Keep)
                .await
                .is_ok()
            {
                removed.push(container.id.clone());
                reclaimed += size;
            }
        }
    }
    Ok((removed, reclaimed))
}
