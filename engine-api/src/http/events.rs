//! `docker events`: a stream with a line of JSON for each thing that happens.

use std::time::{Duration, SystemTime};

use bollard_stubs::models::{
    EventActor, EventMessage, EventMessageScopeEnum, EventMessageTypeEnum,
};
use serde::Serialize;

use super::format;
use super::models::{int64, string_map};
use super::request::Request;
use super::response::{self, Answer, JSON};
use crate::error::{Context, Error, Result};
use crate::events::{Event, Subject};

/// One event, with the fields from before API 1.22 that some clients still read.
#[derive(Serialize)]
struct EventLine<'a> {
    #[serde(flatten)]
    model: EventMessage,
    status: &'a str,
    id: &'a str,
    /// A container's image, or `null` if the event names none. Other objects' events lack the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<Option<&'a String>>,
}

fn render(event: &Event) -> EventLine<'_> {
    EventLine {
        model: EventMessage {
            typ: Some(match event.subject {
                Subject::Container => EventMessageTypeEnum::CONTAINER,
                Subject::Image => EventMessageTypeEnum::IMAGE,
                Subject::Network => EventMessageTypeEnum::NETWORK,
                Subject::Volume => EventMessageTypeEnum::VOLUME,
            }),
            action: Some(event.action.clone()),
            actor: Some(EventActor {
                id: Some(event.id.clone()),
                attributes: Some(string_map(&event.attributes)),
            }),
            scope: Some(EventMessageScopeEnum::LOCAL),
            time: Some(format::unix_seconds(event.time)),
            time_nano: Some(int64(format::since_epoch(event.time).as_nanos())),
        },
        status: &event.action,
        id: &event.id,
        from: (event.subject == Subject::Container).then(|| event.attributes.get("image")),
    }
}

/// Handles `GET /events`. Past events are replayed only if `since` or `until` is given, and the stream ends at `until`.
pub async fn follow(request: Request) -> Result<Answer> {
    let filters = request.filters()?;
    let since = request.time("since")?;
    let until = request.time("until")?;
    if until.is_some() && since > until {
        return Err(Error::invalid("`since` time cannot be after `until` time"));
    }
    let (recent, mut live) = request.engine.events.subscribe();
    let replayed = if request.param("since").is_some() || until.is_some() {
        recent
    } else {
        Vec::new()
    };
    Ok(response::streamed(JSON, async move |sink| {
        let is_wanted = |event: &Event| {
            Some(event.time) >= since
                && until.is_none_or(|until| event.time <= until)
                && event.matches(&filters)
        };
        for event in replayed {
            if is_wanted(&event) {
                sink.json(&render(&event)).await;
            }
        }
        let time_left = || {
            until.map_or(Duration::MAX, |until| {
                until.duration_since(SystemTime::now()).unwrap_or_default()
            })
        };
        while let Ok(event) = tokio::time::timeout(time_left(), live.recv()).await {
            let event = event.context("follow events")?;
            if is_wanted(&event) {
                sink.json(&render(&event)).await;
            }
        }
        Ok(())
    }))
}
