//! `GET /events`.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::format;
use super::request::Request;
use super::response::{self, Answer, JSON};
use crate::error::{Context, Error, Result};
use crate::events::{Event, Subject};

fn render(event: &Event) -> Value {
    let time = format::since_epoch(event.time);
    let mut rendered = json!({
        "Type": event.subject.name(),
        "Action": event.action,
        "Actor": {"ID": event.id, "Attributes": event.attributes},
        "scope": "local",
        "time": time.as_secs(),
        "timeNano": u64::try_from(time.as_nanos()).unwrap_or(0),
        "status": event.action,
        "id": event.id,
    });
    if event.subject == Subject::Container {
        rendered["from"] = json!(event.attributes.get("image"));
    }
    rendered
}

pub async fn follow(request: Request) -> Result<Answer> {
    let (filters, since, until) = (
        request.filters()?,
        request.time("since")?,
        request.time("until")?,
    );
    if until.is_some() && since > until {
        return Err(Error::invalid("`since` time cannot be after `until` time"));
    }
    let (recent, mut live) = request.engine.events.subscribe();
    let replayed = if request.text("since").is_some() || until.is_some() {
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
        let left = || {
            until.map_or(Duration::MAX, |until| {
                until.duration_since(SystemTime::now()).unwrap_or_default()
            })
        };
        while let Ok(event) = tokio::time::timeout(left(), live.recv()).await {
            let event = event.context("follow events")?;
            if is_wanted(&event) {
                sink.json(&render(&event)).await;
            }
        }
        Ok(())
    }))
}
