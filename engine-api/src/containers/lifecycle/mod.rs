//! The task that owns one container's state.
//!
//! It handles commands one at a time, and between them follows the runner's journal. [`state`] has the states and
//! their transitions; the other files do the work for one kind of command each.

mod checkpoints;
mod journal;
mod network;
mod remove;
mod start;
mod state;
mod stop;
mod suspension;
mod update;
mod volume_fill;

use std::sync::Arc;

use bulkhead_vmm::client::{Intent, Runner};
use bulkhead_vmm::task::Phase;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use self::state::StateMachine;
use super::container::ExitNotice;
use super::{
    AnonymousVolumes, CheckpointRequest, Container, Containers, Force, Name, PolicyChange, Record,
    Resources, Restart, View, timeouts,
};
use crate::error::Result;
use crate::images::LayerLease;
use crate::networks::Attachment;
use crate::sandboxes::{Checkpoint, Lease, Sandbox};

/// How many exits a client of `docker wait` may fall behind before it misses the oldest.
const EXIT_BACKLOG: usize = 8;

/// Where the result of a command goes.
pub type Reply<T> = oneshot::Sender<Result<T>>;

/// What a [`Container`] handle can ask of its lifecycle.
pub enum Command {
    /// Replies with false if the container was running already.
    Start {
        checkpoint: Option<Checkpoint>,
        reply: Reply<bool>,
    },
    /// Notes that a signal is about to be sent, and replies with where to send it. With `restart`, the container is
    /// started again once it has stopped, and the result of that goes there.
    PrepareSignal {
        intent: Intent,
        restart: Option<Reply<()>>,
        reply: Reply<SignalTarget>,
    },
    SetPaused {
        paused: bool,
        reply: Reply<()>,
    },
    /// Replies with false if the container was in that state already.
    SetSuspended {
        suspended: bool,
        reply: Reply<bool>,
    },
    /// Replies with the container's record and what forks of it start from, both of one moment.
    SaveForForks {
        reply: Reply<(Box<Record>, Checkpoint)>,
    },
    /// Replies with the pid of the runner whose VM was saved.
    Checkpoint {
        request: CheckpointRequest,
        reply: Reply<u32>,
    },
    Rename {
        name: Name,
        reply: Reply<()>,
    },
    Update {
        resources: Resources,
        restart: Restart,
        reply: Reply<()>,
    },
    ChangePolicy {
        change: PolicyChange,
        reply: Reply<()>,
    },
    /// Turns a build step's temporary container into an ordinary one.
    Keep {
        reply: Reply<()>,
    },
    Connect {
        attachment: Attachment,
        reply: Reply<()>,
    },
    Disconnect {
        network: String,
        reply: Reply<()>,
    },
    RemoveLink {
        alias: String,
        reply: Reply<()>,
    },
    /// Sends the gateway its settings anew.
    RefreshGateway,
    /// Leases a sandbox that has the container's files. One is booted if there is none.
    LeaseSandbox {
        reply: Reply<Lease>,
    },
    /// Replies once a container that is not running has no sandbox either.
    EndSandbox {
        reply: Reply<()>,
    },
    Remove {
        force: Force,
        volumes: AnonymousVolumes,
        reply: Reply<()>,
    },
}

/// What there is to send a signal to.
pub enum SignalTarget {
    NotRunning,
    /// The container was waiting for a new VM to restart in, so it has no process.
    PendingRestart,
    Runner(Arc<Runner>),
}

/// One container's state, and the means to change it.
pub struct Lifecycle {
    containers: Arc<Containers>,
    container: Arc<Container>,
    record: Record,
    /// Keeps the image's layers from being deleted.
    layers: LayerLease,
    state: StateMachine,
    views: watch::Sender<Arc<View>>,
    commands: mpsc::UnboundedReceiver<Command>,
}

/// Awaits `future`, or for ever if there is none.
async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

/// Sends a command's result. The command stands even if its client has gone and nobody receives this.
fn send_reply<T>(reply: Reply<T>, result: Result<T>) {
    let _ = reply.send(result);
}

impl Lifecycle {
    /// Returns the lifecycle of a container that has no runner, and the handle on it.
    pub fn new(
        containers: Arc<Containers>,
        record: Record,
        layers: LayerLease,
    ) -> (Arc<Container>, Self) {
        let views = watch::Sender::new(Arc::new(View {
            record: record.clone(),
            runner: None,
            task_runner: None,
            is_being_removed: false,
        }));
        let (sender, commands) = mpsc::unbounded_channel();
        let container = Arc::new(Container {
            id: record.id.clone(),
            directory: containers.records.directory_of(&record.id),
            views: views.subscribe(),
            commands: sender,
            exits: broadcast::Sender::new(EXIT_BACKLOG),
            console: Arc::default(),
            activity: Default::default(),
            events: containers.services.events.clone(),
        });
        let lifecycle = Self {
            containers,
            container: container.clone(),
            record,
            layers,
            state: StateMachine::new(),
            views,
            commands,
        };
        (container, lifecycle)
    }

    /// Runs the lifecycle, and the timers of the container's policy, until the container is removed.
    pub fn spawn(self) {
        timeouts::enforce(&self.container, &self.containers.index);
        tokio::spawn(self.run());
    }

    async fn run(mut self) {
        loop {
            if self.state.is_restart_requested() {
                self.finish_run_and_restart().await;
                continue;
            }
            if self.record.options.auto_remove && self.record.status.phase == Phase::Exited {
                self.remove_automatically().await;
            }
            if self.container.is_removed() {
                break;
            }
            self.handle_next().await;
        }
        self.containers
            .services
            .images
            .release(&self.record.image, self.layers);
    }

    /// Waits for one thing to happen, and handles it. The runner's news come first, so that a command never acts on a
    /// state that is out of date.
    async fn handle_next(&mut self) {
        let restart_due = self.state.restart_time().map(tokio::time::sleep_until);
        let standby_unused = self.state.standby().map(Sandbox::until_unused);
        let journal = self.state.sandbox_mut().map(Sandbox::wait_for_journal);
        tokio::select! {
            biased;
            is_alive = or_never(journal) => {
                if is_alive {
                    self.follow_journal().await;
                } else {
                    self.handle_runner_exit().await;
                }
            }
            Some(command) = self.commands.recv() => self.handle_command(command).await,
            () = or_never(restart_due) => self.restart_by_policy().await,
            () = or_never(standby_unused) => self.end_idle_sandbox().await,
        }
    }

    async fn handle_command(&mut self, command: Command) {
        match command {
            Command::Start {
                checkpoint: None,
                reply,
            } => send_reply(reply, self.start().await),
            Command::Start {
                checkpoint: Some(checkpoint),
                reply,
            } => {
                send_reply(reply, self.start_from(&checkpoint).await);
            }
            Command::PrepareSignal {
                intent,
                restart,
                reply,
            } => self.prepare_signal(intent, restart, reply).await,
            Command::SetPaused { paused, reply } => {
                send_reply(reply, self.set_paused(paused).await)
            }
            Command::SetSuspended { suspended, reply } => {
                send_reply(reply, self.set_suspended(suspended).await)
            }
            Command::SaveForForks { reply } => {
                let saved = self.save_for_forks().await;
                send_reply(
                    reply,
                    saved.map(|checkpoint| (self.record.clone().into(), checkpoint)),
                );
            }
            Command::Checkpoint { request, reply } => {
                send_reply(reply, self.checkpoint(&request).await)
            }
            Command::Rename { name, reply } => send_reply(reply, self.rename(name).await),
            Command::Update {
                resources,
                restart,
                reply,
            } => send_reply(reply, self.update(resources, restart).await),
            Command::ChangePolicy { change, reply } => {
                send_reply(reply, self.change_policy(&change).await)
            }
            Command::Keep { reply } => send_reply(reply, self.keep()),
            Command::Connect { attachment, reply } => {
                send_reply(reply, self.connect(attachment).await)
            }
            Command::Disconnect { network, reply } => {
                send_reply(reply, self.disconnect(&network).await)
            }
            Command::RemoveLink { alias, reply } => send_reply(reply, self.remove_link(&alias)),
            Command::RefreshGateway => self.refresh_gateway().await,
            Command::LeaseSandbox { reply } => send_reply(reply, self.lease_sandbox().await),
            Command::EndSandbox { reply } => {
                self.end_idle_sandbox().await;
                send_reply(reply, Ok(()));
            }
            Command::Remove {
                force,
                volumes,
                reply,
            } => send_reply(reply, self.remove(force, volumes).await),
        }
    }

    /// Makes the record, as it is now, what everyone else sees.
    fn publish(&self) {
        let phase = self.record.status.phase;
        let task_runner = self
            .state
            .active_sandbox()
            .map(|sandbox| sandbox.runner.clone());
        let runner = task_runner
            .clone()
            .filter(|_| matches!(phase, Phase::Running | Phase::Paused));
        let before = self.views.send_replace(Arc::new(View {
            record: self.record.clone(),
            runner,
            task_runner,
            is_being_removed: self.state.is_removing(),
        }));
        // A restart that is called off has no exit of its own, and those who wait must still hear of it.
        if before.status.phase == Phase::Restarting && phase == Phase::Exited {
            self.notify_waiters();
        }
    }

    /// Tells the clients of `docker wait` that the run has ended, or that the container is gone.
    fn notify_waiters(&self) {
        // This fails only if nobody waits.
        let _ = self.container.exits.send(ExitNotice {
            exit_code: self.record.status.exit_code,
            is_removed: self.container.is_removed(),
        });
    }

    /// Writes `record` to the database as this container's.
    fn save(&self, record: &Record) -> Result<()> {
        let runner_pid = self.state.run().map(|run| run.sandbox.runner.pid());
        self.containers.records.save(record, runner_pid)
    }

    /// Saves and publishes a change that has happened, and so stands even if it cannot be saved.
    fn save_and_publish(&self) {
        if let Err(error) = self.save(&self.record) {
            tracing::warn!("save container {}: {error}", self.record.id);
        }
        self.publish();
    }
}
