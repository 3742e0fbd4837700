//! `GET /containers/json`, which is `docker ps`.

use std::sync::Arc;

use bollard_stubs::models::{self, ContainerSummaryHostConfig, ContainerSummaryStateEnum};
use bulkhead_vmm::task::Phase;
use serde::Serialize;

use super::format;
use super::inspect::{self, Sizes};
use super::models::{non_empty_map, string_map};
use super::network_settings::{self, Endpoints};
use super::request::Request;
use super::response::{self, Answer};
use crate::containers::{Container, ListRequest, View};
use crate::engine::Engine;
use crate::error::Result;

/// One container in the list, and in `docker system df`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ContainerSummary {
    #[serde(flatten)]
    model: models::ContainerSummary,
    #[serde(flatten)]
    sizes: Option<Sizes>,
    network_settings: Endpoints,
}

/// Words the `STATUS` column, such as `Up 2 minutes (healthy)`.
fn status_line(view: &View) -> String {
    let status = &view.status;
    let up = format::age(status.started_at);
    let down = format::age(status.finished_at);
    let code = status.exit_code;
    match (status.phase, view.health_name()) {
        (Phase::Created, _) => "Created".to_owned(),
        (Phase::Running, "none") => format!("Up {up}"),
        (Phase::Running, "starting") => format!("Up {up} (health: starting)"),
        (Phase::Running, health) => format!("Up {up} ({health})"),
        (Phase::Paused, _) => format!("Up {up} (Paused)"),
        (Phase::Restarting, _) => format!("Restarting ({code}) {down} ago"),
        (Phase::Exited, _) => format!("Exited ({code}) {down} ago"),
    }
}

/// Words the `COMMAND` column. As on Docker, an argument with a space is quoted, but the program never is.
fn command_line(view: &View) -> String {
    let mut words = view.command();
    for argument in words.iter_mut().skip(1) {
        if argument.contains(' ') {
            *argument = format!("'{argument}'");
        }
    }
    words.join(" ")
}

/// Returns the name by which the container's image was asked for, or the image's id if it no longer has that name.
fn image_name(engine: &Engine, view: &View) -> String {
    match engine.images.id_of(&view.config.image) {
        Ok(id) if id == view.image => view.config.image.clone(),
        _ => view.image.to_string(),
    }
}

/// Renders containers for the list, and for `docker system df`.
pub async fn summaries(
    engine: &Engine,
    found: Vec<(Arc<Container>, Arc<View>)>,
    with_sizes: bool,
) -> Vec<ContainerSummary> {
    let mut link_names = engine.containers.link_names();
    let mut summaries = Vec::with_capacity(found.len());
    for (container, view) in found {
        let sizes = if with_sizes {
            Some(inspect::sizes(engine, &container).await)
        } else {
            None
        };
        let mut summary = summary(engine, &view, sizes);
        let names = summary.model.names.get_or_insert_default();
        names.extend(link_names.remove(&view.id).unwrap_or_default());
        summaries.push(summary);
    }
    summaries
}

fn summary(engine: &Engine, view: &View, sizes: Option<Sizes>) -> ContainerSummary {
    ContainerSummary {
        model: models::ContainerSummary {
            id: Some(view.id.to_string()),
            names: Some(vec![view.name.to_string()]),
            image: Some(image_name(engine, view)),
            image_id: Some(view.image.to_string()),
            command: Some(command_line(view)),
            created: Some(format::unix_seconds(view.created)),
            ports: Some(network_settings::port_list(view)),
            labels: Some(string_map(&view.config.labels)),
            state: Some(match view.status.phase {
                Phase::Created => ContainerSummaryStateEnum::CREATED,
                Phase::Running => ContainerSummaryStateEnum::RUNNING,
                Phase::Paused => ContainerSummaryStateEnum::PAUSED,
                Phase::Restarting => ContainerSummaryStateEnum::RESTARTING,
                Phase::Exited => ContainerSummaryStateEnum::EXITED,
            }),
            status: Some(status_line(view)),
            host_config: Some(ContainerSummaryHostConfig {
                network_mode: Some(view.options.network_mode.clone()),
                annotations: non_empty_map(&view.options.annotations),
            }),
            mounts: Some(inspect::mount_points(&engine.volumes, view)),
            ..Default::default()
        },
        sizes,
        network_settings: network_settings::endpoints(&engine.networks, view),
    }
}

/// Handles `GET /containers/json`. A `limit` of zero or less is no limit.
pub async fn list(request: Request) -> Result<Answer> {
    let engine = &request.engine;
    let limit = request
        .number::<i64>("limit")?
        .and_then(|limit| limit.try_into().ok())
        .filter(|limit| *limit > 0);
    let with_sizes = request.flag("size");
    let found = engine.containers.list(&ListRequest {
        filters: request.filters()?,
        all: request.flag("all"),
        limit,
    })?;
    Ok(response::json(&summaries(engine, found, with_sizes).await))
}
