//! The handle on one container, through which everything but its lifecycle reads and changes it.
//!
//! Its other methods are in the files for their subjects: `signals`, `console`, `logs`, `files`, `checkpoints` and
//! `suspension`.

use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_protocol::{ProcessInfo, ProcessName, Request, TerminalSize, Usage};
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::task::Phase;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::console::Console;
use super::files::read_list;
use super::lifecycle::{Command, Reply};
use super::timeouts::Activity;
use super::{Name, Record, Resources, Restart, no_such_container};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::events::{Event, Events, Subject};
use crate::networks::Attachment;
use crate::sandboxes::SandboxDirectory;

/// A container at one moment. Its lifecycle publishes a new view after each change, so readers need no lock.
pub struct View {
    pub(super) record: Record,
    /// Its runner, while it is running or paused.
    pub runner: Option<Arc<Runner>>,
    /// The runner that has its task, which is also there while that waits to restart the workload.
    pub(super) task_runner: Option<Arc<Runner>>,
    /// Whether its removal has begun.
    pub(super) is_being_removed: bool,
}

impl View {
    /// The pid of the runner that has its task, which is the same for all containers in one VM.
    pub(super) fn runner_pid(&self) -> Option<u32> {
        self.task_runner.as_ref().map(|runner| runner.pid())
    }
}

impl Deref for View {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

/// What `docker wait` waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitCondition {
    NotRunning,
    NextExit,
    Removed,
}

/// Tells those who wait that a run has ended, or that the container has been removed.
#[derive(Clone, Copy)]
pub(super) struct ExitNotice {
    pub exit_code: u8,
    pub is_removed: bool,
}

/// A handle on one container. It stays valid after the container's removal, when its commands fail.
pub struct Container {
    pub id: Id,
    pub(super) directory: SandboxDirectory,
    pub(super) views: watch::Receiver<Arc<View>>,
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) exits: broadcast::Sender<ExitNotice>,
    pub(super) console: Arc<Console>,
    pub(super) events: Arc<Events>,
    pub(super) activity: Activity,
}

impl Container {
    /// The container as it is now.
    pub fn view(&self) -> Arc<View> {
        self.views.borrow().clone()
    }

    pub fn is_removed(&self) -> bool {
        self.commands.is_closed()
    }

    /// Publishes an event about this container. Its attributes are the labels, the image, the name and `details`.
    pub fn emit_event<const N: usize>(&self, action: &str, details: [(&str, String); N]) {
        self.emit_event_at(SystemTime::now(), action, details);
    }

    pub(super) fn emit_event_at<const N: usize>(
        &self,
        time: SystemTime,
        action: &str,
        details: [(&str, String); N],
    ) {
        let view = self.view();
        let mut attributes = view.config.labels.clone();
        attributes.insert("image".to_owned(), view.config.image.clone());
        attributes.insert("name".to_owned(), view.name.as_str().to_owned());
        attributes.extend(details.map(|(key, value)| (key.to_owned(), value)));
        self.events.publish(Event {
            subject: Subject::Container,
            action: action.to_owned(),
            id: self.id.to_string(),
            attributes,
            time,
        });
    }

    /// Sends the lifecycle a command, and waits for its reply.
    pub(super) async fn send<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, replied) = oneshot::channel();
        self.commands
            .send(command(reply))
            .map_err(|_| no_such_container(&self.id))?;
        replied.await.map_err(|_| no_such_container(&self.id))?
    }

    pub(super) fn not_running(&self) -> Error {
        Error::Conflict(format!("container {} is not running", self.id))
    }

    /// Returns the runner, or Docker's error for a container that is not running.
    pub(super) fn runner(&self) -> Result<Arc<Runner>> {
        let view = self.view();
        view.runner.clone().ok_or_else(|| match view.status.phase {
            Phase::Restarting => Error::Conflict(format!(
                "Container {} is restarting, wait until the container is running",
                self.id
            )),
            _ => self.not_running(),
        })
    }

    /// Starts the container. Returns false if it was running already.
    pub async fn start(&self) -> Result<bool> {
        self.send(|reply| Command::Start {
            checkpoint: None,
            reply,
        })
        .await
    }

    pub async fn pause(&self) -> Result<()> {
        self.send(|reply| Command::SetPaused {
            paused: true,
            reply,
        })
        .await
    }

    pub async fn unpause(&self) -> Result<()> {
        self.send(|reply| Command::SetPaused {
            paused: false,
            reply,
        })
        .await
    }

    /// Turns a build step's temporary container into an ordinary one, which outlives the daemon.
    pub async fn keep(&self) -> Result<()> {
        self.send(|reply| Command::Keep { reply }).await
    }

    pub async fn rename(&self, name: Name) -> Result<()> {
        self.send(|reply| Command::Rename { name, reply }).await
    }

    /// Changes the limits that `resources` sets, and the restart policy if `restart` names one.
    pub async fn update(&self, resources: Resources, restart: Restart) -> Result<()> {
        self.send(|reply| Command::Update {
            resources,
            restart,
            reply,
        })
        .await
    }

    /// Connects the container to a network.
    pub async fn connect(&self, attachment: Attachment) -> Result<()> {
        self.send(|reply| Command::Connect { attachment, reply })
            .await
    }

    /// Disconnects the container from the network with this name.
    pub async fn disconnect(&self, network: String) -> Result<()> {
        self.send(|reply| Command::Disconnect { network, reply })
            .await
    }

    /// Has the lifecycle send the gateway its settings anew, without waiting for that.
    pub(super) fn refresh_gateway(&self) {
        // This fails only for a container that has been removed, which has no gateway.
        let _ = self.commands.send(Command::RefreshGateway);
    }

    /// Returns a future of the exit code. The wait begins with this call and not with the first poll, so that a caller
    /// can start the container afterwards and not miss its exit.
    pub fn wait(&self, condition: WaitCondition) -> impl Future<Output = u8> + use<> {
        let mut exits = self.exits.subscribe();
        let view = self.view();
        let is_met = self.is_removed()
            || (condition == WaitCondition::NotRunning && !view.status.is_active());
        async move {
            if is_met {
                return view.status.exit_code;
            }
            loop {
                match exits.recv().await {
                    Ok(exit) if exit.is_removed || condition != WaitCondition::Removed => {
                        return exit.exit_code;
                    }
                    Err(RecvError::Closed) => return view.status.exit_code,
                    Ok(_) | Err(RecvError::Lagged(_)) => {}
                }
            }
        }
    }

    /// Resizes the workload's terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.runner()?
            .call_init::<()>(&Request::Resize(ProcessName::Workload, size))
            .await?;
        self.emit_event(
            "resize",
            [
                ("height", size.rows.to_string()),
                ("width", size.columns.to_string()),
            ],
        );
        Ok(())
    }

    /// What the container has used, for `docker stats`. It is `None` unless the container runs and its guest answers.
    pub async fn usage(&self) -> Option<Usage> {
        self.runner().ok()?.usage().await.ok()
    }

    /// The container's processes, for `docker top`.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        let ((), connection) = self.runner()?.call_init(&Request::Processes).await?;
        self.emit_event("top", []);
        read_list(connection.reader).await
    }
}
