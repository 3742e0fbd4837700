//! What can be asked of one container.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use bulkhead_protocol::{FailureKind, ProcessInfo, ProcessName, Request, TerminalSize, Usage};
use bulkhead_vmm::client::{Intent, Kill, Runner};
use bulkhead_vmm::task::Phase;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::console::Console;
use super::lifecycle::{Answer, Command, Target};
use super::lifetime::Activity;
use super::record::DEFAULT_STOP_TIMEOUT;
use super::{Name, Record, Resources, Restart, linux, no_such_container};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::events::{Event, Events, Subject};
use crate::networks::Attachment;

/// How long after a deadline, or a forced removal, the VM is ended from outside. A runner acts sooner, unless it hangs
/// too or the request is queued behind one that waits for a hung guest.
const LAST_RESORT: Duration = Duration::from_secs(20);

/// A container at one moment.
pub struct View {
    pub(super) record: Record,
    /// While it runs or is paused.
    pub runner: Option<Arc<Runner>>,
}

impl Deref for View {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitCondition {
    NotRunning,
    NextExit,
    Removed,
}

/// The end of a run, or of the container.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    pub exit_code: u8,
    pub removed: bool,
}

/// How to stop, where the container's own settings are not to be used.
#[derive(Clone, Default)]
pub struct Stop {
    pub signal: Option<String>,
    /// Negative is for ever.
    pub seconds: Option<i64>,
}

pub struct Container {
    pub id: Id,
    pub(super) directory: PathBuf,
    pub(super) views: watch::Receiver<Arc<View>>,
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) endings: broadcast::Sender<Ending>,
    pub(super) console: Arc<Console>,
    pub(super) events: Arc<Events>,
    pub(super) activity: Activity,
    /// Restarts under way, during which an exit does not lead to automatic removal.
    pub(super) restarts: AtomicUsize,
    pub(super) removing: AtomicBool,
}

impl Container {
    pub fn view(&self) -> Arc<View> {
        self.views.borrow().clone()
    }

    pub fn is_removed(&self) -> bool {
        self.commands.is_closed()
    }

    pub fn announce<const N: usize>(&self, action: &str, details: [(&str, String); N]) {
        self.announce_at(SystemTime::now(), action, details);
    }

    pub(super) fn announce_at<const N: usize>(
        &self,
        time: SystemTime,
        action: &str,
        details: [(&str, String); N],
    ) {
        let view = self.view();
        let identity = [
            ("image", view.config.image.clone()),
            ("name", view.name.as_str().to_owned()),
        ];
        let mut attributes = view.config.labels.clone();
        attributes.extend(
            identity
                .into_iter()
                .chain(details)
                .map(|(key, value)| (key.to_owned(), value)),
        );
        self.events.publish(Event {
            subject: Subject::Container,
            action: action.to_owned(),
            id: self.id.to_string(),
            attributes,
            time,
        });
    }

    pub(super) async fn command<T>(&self, command: impl FnOnce(Answer<T>) -> Command) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        let _ = self.commands.send(command(answer));
        answered.await.map_err(|_| no_such_container(&self.id))?
    }

    pub(super) fn not_running(&self) -> Error {
        Error::Conflict(format!("container {} is not running", self.id))
    }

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

    /// Says whether it had to be started.
    pub async fn start(&self) -> Result<bool> {
        self.command(Command::Start).await
    }

    /// Says whether it had to be stopped.
    pub async fn stop(&self, stop: &Stop) -> Result<bool> {
        let stopped = self.stop_with(stop, Intent::Stop).await?;
        if stopped {
            self.announce("stop", []);
        }
        Ok(stopped)
    }

    /// Returns when its VM has gone too.
    pub(super) async fn suspend(&self) {
        let _ = self.stop_with(&Stop::default(), Intent::Suspend).await;
        let _ = self.command(Command::EndVm).await;
    }

    async fn stop_with(&self, stop: &Stop, intent: Intent) -> Result<bool> {
        let view = self.view();
        let signal = stop
            .signal
            .as_deref()
            .map_or_else(|| view.stop_signal(), linux::signal)?;
        let seconds = stop
            .seconds
            .or(view.config.stop_timeout)
            .unwrap_or(DEFAULT_STOP_TIMEOUT);
        self.signal(
            Kill {
                signal,
                intent,
                deadline: seconds.try_into().ok().map(Duration::from_secs),
            },
            true,
        )
        .await
    }

    pub async fn kill(&self, signal: Option<&str>) -> Result<()> {
        let (view, signal) = (
            self.view(),
            signal.map_or(Ok(linux::SIGKILL), linux::signal)?,
        );
        let is_fatal = signal == linux::SIGKILL;
        // Docker takes any signal as the wish to stop, unless the container names its stop signal.
        let is_stop =
            is_fatal || view.config.stop_signal.is_empty() || view.stop_signal() == Ok(signal);
        let intent = if is_stop {
            Intent::Stop
        } else {
            Intent::Notify
        };
        let was_running = self
            .signal(
                Kill {
                    signal,
                    intent,
                    deadline: is_fatal.then_some(Duration::ZERO),
                },
                is_fatal,
            )
            .await?;
        was_running.then_some(()).ok_or_else(|| self.not_running())
    }

    async fn by_force_after<T>(
        &self,
        deadline: Option<Duration>,
        ending: impl Future<Output = T>,
    ) -> T {
        let mut ending = std::pin::pin!(ending);
        if let Some((runner, deadline)) = self.view().runner.clone().zip(deadline) {
            match tokio::time::timeout(deadline.saturating_add(LAST_RESORT), &mut ending).await {
                Ok(outcome) => return outcome,
                Err(_) => runner.discard().await,
            }
        }
        ending.await
    }

    /// Says whether it was running.
    async fn signal(&self, kill: Kill, await_exit: bool) -> Result<bool> {
        let was_running = self.view().runner.is_some();
        let signalled = self
            .by_force_after(kill.deadline, self.deliver(kill, await_exit))
            .await?;
        Ok(signalled || was_running && await_exit)
    }

    async fn deliver(&self, kill: Kill, await_exit: bool) -> Result<bool> {
        let runner = match self
            .command(|answer| Command::PrepareSignal(kill.intent, answer))
            .await?
        {
            Target::Nothing => return Ok(false),
            Target::PendingRestart => return Ok(true),
            Target::Runner(runner) => runner,
        };
        self.announce("kill", [("signal", kill.signal.to_string())]);
        let mut views = self.views.clone();
        let has_ended = |now: &Arc<View>| {
            !now.status.is_active()
                || now
                    .runner
                    .as_ref()
                    .is_some_and(|other| !Arc::ptr_eq(other, &runner))
        };
        if await_exit {
            self.console.hurry();
            // If the signal cannot be delivered, the workload has ended or the runner's deadline will end it.
            let _ = runner.kill(kill).await;
            let _ = views.wait_for(has_ended).await;
            return Ok(true);
        }
        match runner.kill(kill).await {
            Err(failure) if failure.kind != FailureKind::NotRunning && !has_ended(&self.view()) => {
                Err(failure.into())
            }
            _ => Ok(true),
        }
    }

    pub async fn restart(&self, stop: &Stop) -> Result<()> {
        self.restarts.fetch_add(1, Ordering::SeqCst);
        let restarted = match self.stop(stop).await {
            Ok(_) => self.start().await,
            failed => failed,
        };
        self.restarts.fetch_sub(1, Ordering::SeqCst);
        // It may have exited again already.
        let _ = self.commands.send(Command::Review);
        restarted.map(|_| self.announce("restart", []))
    }

    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        self.command(|answer| Command::SetPaused(paused, answer))
            .await
    }

    /// For a build's container, which would otherwise go with the daemon.
    pub async fn keep(&self) -> Result<()> {
        self.command(Command::Keep).await
    }

    pub async fn rename(&self, name: Name) -> Result<()> {
        self.command(|answer| Command::Rename(name, answer)).await
    }

    pub async fn update(&self, resources: Resources, restart: Restart) -> Result<()> {
        self.command(|answer| Command::Update(resources, restart, answer))
            .await
    }

    pub async fn connect(&self, attachment: Attachment) -> Result<()> {
        self.command(|answer| Command::Connect(attachment, answer))
            .await
    }

    pub async fn disconnect(&self, network: String) -> Result<()> {
        self.command(|answer| Command::Disconnect(network, answer))
            .await
    }

    pub async fn remove(&self, force: bool) -> Result<()> {
        let in_progress = || {
            Error::Conflict(format!(
                "removal of container {} is already in progress",
                self.id
            ))
        };
        if self.removing.swap(true, Ordering::SeqCst) {
            return Err(in_progress());
        }
        let removal = self.command(|answer| Command::Remove { force, answer });
        let removed = self
            .by_force_after(force.then_some(Duration::ZERO), removal)
            .await;
        removed.inspect_err(|_| self.removing.store(false, Ordering::SeqCst))
    }

    /// The waiter is registered when this returns, before the future is polled.
    pub fn wait(&self, condition: WaitCondition) -> impl Future<Output = u8> + use<> {
        let (mut endings, view) = (self.endings.subscribe(), self.view());
        let is_met = self.is_removed()
            || (condition == WaitCondition::NotRunning && !view.status.is_active());
        async move {
            if is_met {
                return view.status.exit_code;
            }
            loop {
                match endings.recv().await {
                    Ok(Ending { exit_code, removed })
                        if removed || condition != WaitCondition::Removed =>
                    {
                        return exit_code;
                    }
                    Err(RecvError::Closed) => return view.status.exit_code,
                    _ => {}
                }
            }
        }
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.runner()?
            .ask::<()>(&Request::Resize(ProcessName::Workload, size))
            .await?;
        self.announce(
            "resize",
            [
                ("height", size.rows.to_string()),
                ("width", size.columns.to_string()),
            ],
        );
        Ok(())
    }

    /// `None` unless it is running.
    pub async fn usage(&self) -> Option<Usage> {
        Some(self.runner().ok()?.ask(&Request::Usage).await.ok()?.0)
    }

    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        let ((), connection) = self.runner()?.ask(&Request::Processes).await?;
        self.announce("top", []);
        super::files::collect(connection.reader).await
    }
}
