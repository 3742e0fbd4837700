//! The events that `docker events` shows: the most recent ones, and a broadcast of new ones.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tokio::sync::broadcast;

use crate::filters::{Filters, Labels};
use crate::lock;
use crate::reference::Reference;

/// How many past events are kept for `--since`, as on Docker.
const MAX_RECENT_EVENTS: usize = 256;
/// A subscriber that falls this many events behind is cut off, and so knows that it has missed some.
const MAX_SUBSCRIBER_LAG: usize = 4096;
/// Docker's kinds of object that Bulkhead does not have. A filter on one of them matches nothing.
const UNSUPPORTED_SUBJECTS: [&str; 6] = ["config", "daemon", "node", "plugin", "secret", "service"];

/// The kind of object that an event is about, which is the event's `Type` in the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Container,
    Image,
    Network,
    Volume,
}

impl Subject {
    /// Returns the kind's name in the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Image => "image",
            Self::Network => "network",
            Self::Volume => "volume",
        }
    }
}

/// One thing that has happened to a container, an image, a network or a volume.
#[derive(Debug)]
pub struct Event {
    pub subject: Subject,
    /// What happened, in Docker's words, such as `die` or `exec_start: sh`.
    pub action: String,
    /// The object's id or name, which is `Actor.ID` in the API.
    pub id: String,
    /// Details such as `name`, `image` and `exitCode`, together with the object's labels.
    pub attributes: Labels,
    pub time: SystemTime,
}

impl Event {
    /// Whether the event passes the filters of `docker events`.
    pub fn matches(&self, filters: &Filters) -> bool {
        let attribute = |key: &str| self.attributes.get(key).map_or("", String::as_str);
        let image = attribute(if self.subject == Subject::Image {
            "name"
        } else {
            "image"
        });
        let repository = |name: &str| {
            name.parse::<Reference>()
                .ok()
                .map(|reference| reference.repository.familiar())
        };
        let is_image = |name: &str, wanted: &str| {
            name == wanted || repository(name).is_some_and(|name| name == wanted)
        };
        let is_named =
            |wanted: &str| self.id.starts_with(wanted) || attribute("name").starts_with(wanted);
        filters.any("type", |wanted| wanted == self.subject.name())
            // `exec_start` also finds `exec_start: sh`.
            && filters.any("event", |wanted| wanted == self.action || self.action.split(':').next() == Some(wanted))
            && filters.any("container", is_named)
            && filters.any("image", |wanted| is_image(image, wanted) || is_image(&self.id, wanted))
            && filters.any("network", |wanted| self.subject == Subject::Network && is_named(wanted))
            && filters.any("volume", |wanted| self.subject == Subject::Volume && is_named(wanted))
            && filters.any("scope", |wanted| wanted == "local")
            && UNSUPPORTED_SUBJECTS.iter().all(|other| filters.values(other).is_empty())
            && filters.match_labels(&self.attributes)
    }
}

/// Passes each published event to every subscriber, and keeps the most recent ones for those who subscribe later.
pub struct Events {
    recent: Mutex<VecDeque<Arc<Event>>>,
    live: broadcast::Sender<Arc<Event>>,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            recent: Mutex::default(),
            live: broadcast::Sender::new(MAX_SUBSCRIBER_LAG),
        }
    }
}

impl Events {
    /// Sends an event to the subscribers, and adds it to the recent ones. It never waits for a subscriber.
    pub fn publish(&self, event: Event) {
        let event = Arc::new(event);
        let mut recent = lock(&self.recent);
        if recent.len() == MAX_RECENT_EVENTS {
            recent.pop_front();
        }
        recent.push_back(event.clone());
        // This fails only when nobody is subscribed.
        let _ = self.live.send(event);
    }

    /// Returns the recent events and a receiver of all later ones, with none missed or repeated between the two.
    pub fn subscribe(&self) -> (Vec<Arc<Event>>, broadcast::Receiver<Arc<Event>>) {
        let recent = lock(&self.recent);
        (recent.iter().cloned().collect(), self.live.subscribe())
    }

    /// How many clients are subscribed.
    pub fn subscriber_count(&self) -> usize {
        self.live.receiver_count()
    }
}
