//! The one owner of a container's state. It takes commands in turn, and between them follows the runner's journal.

mod checkpoints;
mod commands;
mod journal;
mod network;
mod volumes;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bulkhead_vmm::client::{Intent, Runner};
use bulkhead_vmm::records::JournalReader;
use bulkhead_vmm::task::Phase;
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::time::Instant;

use super::checkpoints::{Checkpoint, CheckpointName};
use super::container::Ending;
use super::files::Lease;
use super::vm::Vm;
use super::{Container, Containers, Name, Record, Resources, Restart, View};
use crate::error::Result;
use crate::images::Pin;
use crate::networks::Attachment;
use crate::store::{Table, Write};

/// How long a VM that was booted for a copy waits for the next one, or for the start that often follows.
const LINGER: Duration = Duration::from_secs(3);

pub type Answer<T> = oneshot::Sender<Result<T>>;

pub enum Command {
    Start(Answer<bool>),
    Restore(Checkpoint, Answer<bool>),
    /// With whether to stop it.
    Checkpoint(CheckpointName, bool, Answer<u32>),
    /// The signal itself is sent by the caller, so that a hung guest cannot hold up other commands.
    PrepareSignal(Intent, Answer<Target>),
    SetPaused(bool, Answer<()>),
    Rename(Name, Answer<()>),
    Update(Resources, Restart, Answer<()>),
    Remove {
        force: bool,
        answer: Answer<()>,
    },
    /// A build leaves it to the user.
    Keep(Answer<()>),
    /// A VM with the container's files, which is booted if there is none.
    Borrow(Answer<Lease>),
    GiveBack,
    Connect(Attachment, Answer<()>),
    Disconnect(String, Answer<()>),
    RefreshGateway,
    /// Waits until a container that is not running has no VM either.
    EndVm(Answer<()>),
    /// Only looks whether anything is due.
    Review,
}

/// What there is to signal.
pub enum Target {
    Nothing,
    PendingRestart,
    Runner(Arc<Runner>),
}

pub struct Lifecycle {
    containers: Arc<Containers>,
    container: Arc<Container>,
    record: Record,
    layers: Pin,
    views: watch::Sender<Arc<View>>,
    commands: mpsc::UnboundedReceiver<Command>,
    /// It has the task if the record names a runner. Otherwise it is there for copies.
    vm: Option<Vm>,
    journal: Option<JournalReader>,
    /// Whether the VM ended under the task, and not after it.
    vm_was_lost: bool,
    /// Why this run has been told to end. The runner may die before it has put that in its journal.
    told_to_end: Option<Intent>,
    leases: usize,
    /// When to restart a container that is restarting without a VM, or to end a VM that has no task.
    deadline: Option<Instant>,
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

impl Lifecycle {
    pub fn new(containers: Arc<Containers>, record: Record, layers: Pin) -> (Arc<Container>, Self) {
        let views = watch::Sender::new(Arc::new(View {
            record: record.clone(),
            runner: None,
        }));
        let (sender, commands) = mpsc::unbounded_channel();
        let container = Arc::new(Container {
            id: record.id.clone(),
            directory: containers.directory.join(record.id.as_str()),
            views: views.subscribe(),
            commands: sender,
            endings: broadcast::Sender::new(8),
            console: Arc::default(),
            activity: Default::default(),
            events: containers.events.clone(),
            restarts: 0.into(),
            removing: false.into(),
        });
        let (vm, journal, vm_was_lost, leases, deadline) = Default::default();
        (
            container.clone(),
            Self {
                containers,
                container,
                record,
                layers,
                views,
                commands,
                vm,
                journal,
                vm_was_lost,
                told_to_end: None,
                leases,
                deadline,
            },
        )
    }

    pub async fn run(mut self) {
        loop {
            let is_spent =
                self.record.options.auto_remove && self.record.status.phase == Phase::Exited;
            if is_spent && self.container.restarts.load(Ordering::SeqCst) == 0 {
                self.remove_automatically().await;
            }
            if self.container.is_removed() {
                break;
            }
            tokio::select! {
                biased;
                is_alive = or_never(self.vm.as_mut().map(|vm| vm.watch.changed())) => {
                    if is_alive { self.follow_journal().await } else { self.note_vm_gone().await }
                }
                Some(command) = self.commands.recv() => self.obey(command).await,
                () = or_never(self.deadline.map(tokio::time::sleep_until)) => self.meet_deadline().await,
            }
        }
        self.containers
            .images
            .release(&self.record.image, self.layers);
    }

    /// An answer is dropped if the client has gone, and the command stands.
    async fn obey(&mut self, command: Command) {
        match command {
            Command::Start(answer) => drop(answer.send(self.start().await)),
            Command::Restore(checkpoint, answer) => {
                drop(answer.send(self.restore(&checkpoint).await))
            }
            Command::Checkpoint(name, stop, answer) => {
                drop(answer.send(self.checkpoint(&name, stop).await))
            }
            Command::PrepareSignal(intent, answer) => {
                drop(answer.send(Ok(self.prepare_signal(intent))))
            }
            Command::SetPaused(paused, answer) => drop(answer.send(self.set_paused(paused).await)),
            Command::Rename(name, answer) => drop(answer.send(self.rename(name).await)),
            Command::Update(resources, restart, answer) => {
                drop(answer.send(self.update(resources, restart).await))
            }
            Command::Remove { force, answer } => drop(answer.send(self.remove(force).await)),
            Command::Keep(answer) => {
                self.record.is_temporary = false;
                self.publish();
                let _ = answer.send(self.store(&self.record));
            }
            Command::Borrow(answer) => drop(answer.send(self.lend().await)),
            Command::GiveBack => {
                self.leases -= 1;
                if self.record.runner.is_none() && !self.record.status.is_active() {
                    self.deadline = Some(Instant::now() + LINGER);
                }
            }
            Command::EndVm(answer) => {
                self.end_idle_vm().await;
                let _ = answer.send(Ok(()));
            }
            Command::Connect(attachment, answer) => {
                drop(answer.send(self.connect(attachment).await))
            }
            Command::Disconnect(network, answer) => {
                drop(answer.send(self.disconnect(&network).await))
            }
            Command::RefreshGateway => self.refresh_gateway().await,
            Command::Review => {}
        }
    }

    async fn meet_deadline(&mut self) {
        self.deadline = None;
        if self.record.status.phase == Phase::Restarting && self.record.runner.is_none() {
            if let Err(error) = self.launch().await {
                tracing::warn!("restart container {}: {error}", self.record.id);
            }
        } else if self.leases == 0 {
            self.end_idle_vm().await;
        }
    }

    fn publish(&self) {
        let has_process = matches!(self.record.status.phase, Phase::Running | Phase::Paused);
        let runner = self
            .vm
            .as_ref()
            .filter(|_| has_process)
            .map(|vm| vm.runner.clone());
        let before = self.views.send_replace(Arc::new(View {
            record: self.record.clone(),
            runner,
        }));
        // A restart that is called off has no exit to tell those who wait.
        if (before.status.phase, self.record.status.phase) == (Phase::Restarting, Phase::Exited) {
            self.tell_waiters(false);
        }
    }

    fn tell_waiters(&self, removed: bool) {
        let _ = self.container.endings.send(Ending {
            exit_code: self.record.status.exit_code,
            removed,
        });
    }

    fn store(&self, record: &Record) -> Result<()> {
        self.containers
            .store
            .commit([Write::put(Table::Containers, &record.id, record)?])
    }

    /// For a change that has happened whether or not it can be stored.
    fn store_and_publish(&self) {
        if let Err(error) = self.store(&self.record) {
            tracing::warn!("save container {}: {error}", self.record.id);
        }
        self.publish();
    }
}
