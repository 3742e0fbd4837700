//! `docker ps` and `docker container prune`.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bulkhead_vmm::task::{Phase, Verdict};
use regex_lite::Regex;

use super::{Container, Containers, View};
use crate::digest::Id;
use crate::error::Result;
use crate::filters::{Filters, any_of};

const FILTERS: &str = "ancestor before exited expose health id is-task isolation label name network publish since status volume";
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
    pub fn state_name(&self) -> &'static str {
        match self.status.phase {
            Phase::Created => "created",
            Phase::Running => "running",
            Phase::Paused => "paused",
            Phase::Restarting => "restarting",
            Phase::Exited => "exited",
        }
    }

    pub fn health_name(&self) -> &'static str {
        self.status
            .health
            .as_ref()
            .map_or("none", |health| match health.verdict {
                Verdict::Starting => "starting",
                Verdict::Healthy => "healthy",
                Verdict::Unhealthy => "unhealthy",
            })
    }

    /// Each number and protocol.
    pub fn exposed_ports(&self) -> impl Iterator<Item = (u16, String)> {
        self.config
            .exposed_ports
            .keys()
            .filter_map(|port| port_range(port))
            .map(|(range, protocol)| (*range.start(), protocol))
    }
}

/// `80`, `53/udp` or `8000-8080/tcp`.
fn port_range(text: &str) -> Option<(RangeInclusive<u16>, String)> {
    let (numbers, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
    Some((
        first.parse().ok()?..=last.parse().ok()?,
        protocol.to_owned(),
    ))
}

impl Containers {
    /// Newest first. A limit, or a filter on status, brings in those that are not running.
    pub fn list(
        &self,
        filters: &Filters,
        all: bool,
        limit: Option<usize>,
    ) -> Result<Vec<(Arc<Container>, Arc<View>)>> {
        filters.allow_only(&FILTERS.split(' ').collect::<Vec<_>>())?;
        let one_of = |key, known: &[&'static str]| {
            filters.parsed(key, |value| {
                known.iter().copied().find(|name| *name == value)
            })
        };
        let (states, healths) = (
            one_of("status", &STATES)?,
            one_of("health", &HEALTH_STATES)?,
        );
        let (codes, exposed) = (
            filters.parsed("exited", |code| code.parse::<i64>().ok())?,
            filters.parsed("expose", port_range)?,
        );
        let creation_times = |key| {
            filters
                .values(key)
                .iter()
                .map(|name| Ok(self.find(name)?.view().created))
                .collect::<Result<Vec<_>>>()
        };
        let (before, since) = (creation_times("before")?, creation_times("since")?);
        let ancestors: Vec<_> = filters
            .values("ancestor")
            .iter()
            .map(|name| self.images.id_of(name).ok())
            .collect();
        let names: Vec<_> = filters
            .values("name")
            .iter()
            .map(|pattern| Regex::new(pattern).ok())
            .collect();
        // No container has any of these.
        let wants_the_absent = ["network", "publish", "volume"]
            .iter()
            .any(|key| !filters.values(key).is_empty())
            || filters.flag("is-task")? == Some(true);

        let is_wanted = |view: &View| {
            (all || limit.is_some() || !states.is_empty() || view.status.is_active())
                && !wants_the_absent
                && any_of(&states, |state| *state == view.state_name())
                && any_of(&healths, |health| *health == view.health_name())
                && any_of(&codes, |code| {
                    view.status.phase == Phase::Exited && *code == i64::from(view.status.exit_code)
                })
                && any_of(&exposed, |(range, wanted)| {
                    view.exposed_ports()
                        .any(|(port, protocol)| range.contains(&port) && protocol == *wanted)
                })
                && any_of(&ancestors, |image| image.as_ref() == Some(&view.image))
                && any_of(&names, |pattern| {
                    pattern.iter().any(|pattern| {
                        pattern.is_match(view.name.as_str())
                            || pattern.is_match(&view.name.to_string())
                    })
                })
                && before.iter().all(|time| view.created < *time)
                && since.iter().all(|time| view.created > *time)
                && filters.any("id", |prefix| view.id.as_str().starts_with(prefix))
                && filters.any("isolation", |isolation| isolation == "default")
                && filters.match_labels(&view.config.labels)
        };
        let mut found: Vec<_> = self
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
    pub async fn prune(&self, filters: &Filters) -> Result<(Vec<Id>, u64)> {
        filters.allow_only(&["label", "label!", "until"])?;
        let (until, mut removed, mut reclaimed) = (filters.time("until")?, Vec::new(), 0);
        for container in self.all() {
            let view = container.view();
            if !view.status.is_active()
                && until.is_none_or(|until| view.created < until)
                && filters.match_labels(&view.config.labels)
            {
                let size = container.written_size().await;
                if container.remove(false).await.is_ok() {
                    removed.push(container.id.clone());
                    reclaimed += size;
                }
            }
        }
        Ok((removed, reclaimed))
    }
}
