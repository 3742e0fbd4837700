//! What has happened, for those who follow `docker events`.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tokio::sync::broadcast;

use crate::filters::{Filters, Labels};
use crate::lock;
use crate::reference::Reference;

/// As on Docker.
const KEPT: usize = 256;
/// A follower this far behind is cut off, and so knows that it has missed something.
const BACKLOG: usize = 4096;
const OTHER_SUBJECTS: [&str; 6] = ["config", "daemon", "node", "plugin", "secret", "service"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Container,
    Image,
    Network,
    Volume,
}

impl Subject {
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Image => "image",
            Self::Network => "network",
            Self::Volume => "volume",
        }
    }
}

#[derive(Debug)]
pub struct Event {
    pub subject: Subject,
    pub action: String,
    pub id: String,
    pub attributes: Labels,
    pub time: SystemTime,
}

impl Event {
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
            && OTHER_SUBJECTS.iter().all(|other| filters.values(other).is_empty())
            && filters.match_labels(&self.attributes)
    }
}

pub struct Events {
    recent: Mutex<VecDeque<Arc<Event>>>,
    live: broadcast::Sender<Arc<Event>>,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            recent: Mutex::default(),
            live: broadcast::Sender::new(BACKLOG),
        }
    }
}

impl Events {
    pub fn publish(&self, event: Event) {
        let (event, mut recent) = (Arc::new(event), lock(&self.recent));
        if recent.len() == KEPT {
            recent.pop_front();
        }
        recent.push_back(event.clone());
        let _ = self.live.send(event);
    }

    /// The recent events and all later ones, with none missed or repeated between the two.
    pub fn subscribe(&self) -> (Vec<Arc<Event>>, broadcast::Receiver<Arc<Event>>) {
        let recent = lock(&self.recent);
        (recent.iter().cloned().collect(), self.live.subscribe())
    }

    pub fn followers(&self) -> usize {
        self.live.receiver_count()
    }
}
