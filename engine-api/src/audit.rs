//! The audit log: who created, executed and was refused what.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::{Value, json};

use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::lock;
use crate::metrics::Metrics;

const ROTATED_AT: u64 = 100 << 20;

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Who {
    /// A client of the API socket, as the kernel named it when it connected.
    Client {
        uid: u32,
        pid: Option<i32>,
        program: String,
    },
    Guest {
        container: Id,
    },
}

pub struct Audit {
    path: Mutex<PathBuf>,
    /// When an earlier daemon last wrote to it.
    pub inherited_until: SystemTime,
    pub metrics: Metrics,
}

fn open(path: &PathBuf) -> io::Result<fs::File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}

impl Audit {
    pub fn open(path: PathBuf) -> Result<Self> {
        let inherited_until = fs::metadata(&path)
            .and_then(|found| found.modified())
            .unwrap_or(UNIX_EPOCH);
        open(&path).context(format_args!("open the audit log {}", path.display()))?;
        Ok(Self {
            path: Mutex::new(path),
            inherited_until,
            metrics: Metrics::default(),
        })
    }

    /// `details` is an object.
    pub fn note(&self, who: &Who, action: &str, mut details: Value) {
        details["time"] = json!(jiff::Timestamp::now().to_string());
        details["action"] = json!(action);
        details["who"] = json!(who);
        let path = lock(&self.path);
        let write = || {
            if path.metadata().is_ok_and(|found| found.len() >= ROTATED_AT) {
                fs::rename(&*path, path.with_added_extension("1"))?;
            }
            open(&path)?.write_all(format!("{details}\n").as_bytes())
        };
        if let Err(error) = write() {
            tracing::warn!("write the audit log: {error}");
        }
    }

    /// Other errors than refusals are not its business.
    pub fn note_failure(&self, who: &Who, request: &str, error: &Error) {
        if let Error::Refused { limit, message } = error {
            self.metrics.count_refusal(limit);
            self.note(
                who,
                "refusal",
                json!({"limit": limit, "request": request, "message": message}),
            );
        }
    }
}
