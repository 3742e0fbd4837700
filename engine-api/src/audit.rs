//! The audit log: one line of JSON for each container that is created, each exec, each use of a secret, each change
//! of policy and each refusal by it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_vmm::egress::Rule;
use bulkhead_vmm::secrets::SecretUse;
use serde::Serialize;
use tokio::task::block_in_place;

use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::metrics::Metrics;
use crate::settings::TimeSpan;

/// A log of this size is renamed to `NAME.1`, which replaces the one before it.
const ROTATION_SIZE: u64 = 100 << 20;

/// Who made a request.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Who {
    /// A client of the API socket, as the kernel named it when it connected.
    Client {
        uid: u32,
        pid: Option<i32>,
        program: String,
    },
    /// A client over TCP, by the subject of its certificate.
    Remote {
        subject: String,
        address: SocketAddr,
    },
    /// A container, through its relayed socket or its network.
    Guest { container: Id },
}

/// What a line of the log reports.
#[derive(Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action<'a> {
    Create {
        container: &'a Id,
        name: &'a str,
        image: &'a str,
    },
    Exec {
        container: &'a Id,
        user: &'a str,
        command: &'a [String],
    },
    /// A container's policy has been changed, to this.
    Policy {
        container: &'a Id,
        ttl: Option<TimeSpan>,
        egress: Option<&'a [Rule]>,
    },
    SecretUse(&'a SecretUse),
    Refusal {
        /// The key of the setting or label that refused.
        limit: &'a str,
        /// The method and path, or the destination that a guest dialled.
        request: &'a str,
        message: &'a str,
    },
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    who: &'a Who,
    #[serde(flatten)]
    action: Action<'a>,
}

/// The open audit log.
pub struct Audit {
    path: PathBuf,
    metrics: Arc<Metrics>,
    is_rotating: AtomicBool,
    /// When an earlier daemon last wrote to the log. What happened before then has been logged already.
    pub last_written_before_start: SystemTime,
}

fn open_for_append(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}

impl Audit {
    /// Fails if the log cannot be written, so that the daemon does not start without it.
    pub fn open(path: PathBuf, metrics: Arc<Metrics>) -> Result<Self> {
        block_in_place(|| {
            let last_written_before_start = fs::metadata(&path)
                .and_then(|metadata| metadata.modified())
                .unwrap_or(UNIX_EPOCH);
            open_for_append(&path)
                .context(format_args!("open the audit log {}", path.display()))?;
            Ok(Self {
                path,
                metrics,
                is_rotating: AtomicBool::new(false),
                last_written_before_start,
            })
        })
    }

    /// Appends a line. A failure to write it goes to the daemon's log, and does not fail the request.
    pub fn record(&self, who: &Who, action: Action) {
        let line = Line {
            time: jiff::Timestamp::now().to_string(),
            who,
            action,
        };
        if let Err(error) = block_in_place(|| self.append(&line)) {
            tracing::warn!("write the audit log: {error}");
        }
    }

    /// Logs and counts `error` if it is a refusal by policy. Any other error is ignored.
    pub fn record_if_refusal(&self, who: &Who, request: &str, error: &Error) {
        if let Error::Refused { limit, message } = error {
            self.metrics.count_refusal(limit);
            self.record(
                who,
                Action::Refusal {
                    limit,
                    request,
                    message,
                },
            );
        }
    }

    /// Writers need no lock: each line is one write in append mode. The file is opened for each line, so that the
    /// operator may move it away at any time.
    fn append(&self, line: &Line) -> io::Result<()> {
        self.rotate_if_full()?;
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        open_for_append(&self.path)?.write_all(&bytes)
    }

    fn rotate_if_full(&self) -> io::Result<()> {
        // Only one writer may look and rename, or a second would rename the new, empty log over the full one.
        if self.is_rotating.swap(true, Ordering::Acquire) {
            return Ok(());
        }
        let rotated = match self.path.metadata() {
            Ok(metadata) if metadata.len() >= ROTATION_SIZE => {
                fs::rename(&self.path, self.path.with_added_extension("1"))
            }
            _ => Ok(()),
        };
        self.is_rotating.store(false, Ordering::Release);
        rotated
    }
}
