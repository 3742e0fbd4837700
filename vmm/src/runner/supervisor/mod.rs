//! The thread of a runner that owns the workload's state, and writes each change of it to the journal.
//!
//! A guest can lie or hang, so restart counts, back-off, health and deadlines are kept here and not in init.

mod health;
mod probes;
mod runs;
mod timers;

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, SystemTime};

use bulkhead_protocol::{Failure, Limits, Reply, Request};

use self::runs::RunState;
use self::timers::{Timer, Timers};
use super::container::{Container, Shutdown};
use super::protocol::{Intent, Kill};
use super::streams::RunEnd;
use super::suspension::Reserve;
use crate::gateway::Report;
use crate::records::{JournalWriter, LogWriter};
use crate::task::{
    Cause, EXPIRY_GRACE, HealthStatus, JournalEntry, Phase, ProbeResult, RestartPolicy, Status,
    StopReason, Task,
};
use crate::virtio::block::HostDisk;

/// How long after SIGKILL a guest has to report the exit, before its VM is ended.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the guest's clock is corrected. It drifts, stands still while the host sleeps, and misses the host's corrections.
const SYNC_CLOCK_INTERVAL: Duration = Duration::from_secs(15);

/// What a request from the daemon means for the workload's state. The caller has the guest do its part.
pub enum Command {
    /// The workload is about to get this signal.
    Kill(Kill),
    /// The workload has been paused.
    RecordPause,
    /// The workload has been resumed.
    RecordResume,
    /// Changes nothing. Its reply says that all earlier changes are in the journal.
    Flush,
    /// The workload is stopped for good at this time, and no longer at an earlier one.
    SetExpiry(SystemTime),
    /// Later runs have these limits, and later exits this policy.
    Update {
        limits: Limits,
        restart: RestartPolicy,
    },
}

/// What other threads tell the supervisor.
enum Message {
    /// The reply is the workload's phase before the command.
    Command {
        command: Command,
        reply: Sender<Phase>,
    },
    RunEnded(RunEnd),
    /// The restart count identifies the run that was probed.
    Probed {
        result: ProbeResult,
        restart_count: u32,
    },
    Gateway(Report),
    HostDisk(HostDisk),
    /// Whether the VM is suspended now.
    Suspended(bool),
}

/// The way to a supervisor from other threads.
#[derive(Clone)]
pub struct SupervisorHandle(Sender<Message>);

impl SupervisorHandle {
    /// Returns once the command's effect is in the journal, with the phase that the workload had before it.
    pub fn send(&self, command: Command) -> Reply<Phase> {
        let (reply, phase) = mpsc::channel();
        self.post(Message::Command { command, reply });
        phase.recv().map_err(|_| Failure::not_running())
    }

    fn post(&self, message: Message) {
        // The supervisor is gone only after the last exit, when no message matters any more.
        let _ = self.0.send(message);
    }
}

/// Runs one task until its last exit.
pub struct Supervisor {
    container: Arc<Container>,
    task: Task,
    status: Status,
    run: RunState,
    /// Whether the next exit is the last, whatever the restart policy says.
    is_stopping: bool,
    journal: JournalWriter,
    timers: Timers,
    handle: SupervisorHandle,
    messages: Receiver<Message>,
}

impl Supervisor {
    /// Makes a supervisor that does nothing until [`start`](Self::start). Commands sent before that wait.
    pub fn new(
        container: &Arc<Container>,
        task: Task,
        journal: File,
        log: File,
    ) -> Reply<(Self, SupervisorHandle)> {
        if let Some(limit) = task.log_limit {
            container.streams.set_log(LogWriter::new(log, limit)?);
        }
        let (sender, messages) = mpsc::channel();
        let handle = SupervisorHandle(sender);
        if let Some(gateway) = &container.gateway {
            let handle = handle.clone();
            gateway
                .monitor
                .report_to(move |report| handle.post(Message::Gateway(report)));
            gateway
                .monitor
                .wake_through(container.guest.suspension.signal.clone());
        }
        let listener = handle.clone();
        let on_change = move |state| listener.post(Message::HostDisk(state));
        (container.guest.container_drive).hold_writes_when_full(container.slot, on_change);
        let listener = handle.clone();
        let on_change =
            Box::new(move |is_suspended| listener.post(Message::Suspended(is_suspended)));
        container
            .guest
            .suspension
            .set_listener(container.slot, Some(on_change));
        container.set_memory_limit(task.workload.limits.memory);
        let supervisor = Self {
            container: container.clone(),
            status: task.status.clone(),
            task,
            run: RunState::default(),
            is_stopping: false,
            journal: JournalWriter::new(journal)?,
            timers: Timers::default(),
            handle: handle.clone(),
            messages,
        };
        Ok((supervisor, handle))
    }

    /// Starts the first run, and then supervises on a thread. The container leaves its VM after the last run.
    pub fn start(mut self) -> Reply<()> {
        self.start_run()?;
        crate::spawn("supervisor", move || {
            self.container.guest.container_drive.refill_reserve();
            while self.status.is_active() {
                self.handle_next_event();
            }
            self.finish()
        })?;
        Ok(())
    }

    /// Has the guest write its cache to the disk, records any failure of that, and leaves the VM.
    fn finish(mut self) {
        // From here on, commands fail at once and do not wait for the shutdown.
        self.messages = mpsc::channel().1;
        if let Err(failure) = self.container.sync_disk() {
            let earlier = std::mem::take(&mut self.status.error);
            let separator = if earlier.is_empty() { "" } else { "; " };
            self.status.error = format!(
                "the container's last writes could not be saved: {failure}{separator}{earlier}"
            );
            tracing::warn!("{}", self.status.error);
            self.record(Cause::WritesLost);
        }
        self.container.shut_down(Shutdown::Immediate);
    }

    /// Waits for a message or a timer, and handles it.
    fn handle_next_event(&mut self) {
        let (timer, delay) = self.timers.next().unzip();
        if let Ok(message) = self.messages.recv_timeout(delay.unwrap_or(Duration::MAX)) {
            self.handle_message(message);
        } else if let Some(timer) = timer {
            self.timers.cancel(timer);
            self.handle_timer(timer);
        }
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Command { command, reply } => {
                let phase_before = self.status.phase;
                self.handle_command(command);
                // This cannot fail, since the sender of a command waits for its reply.
                let _ = reply.send(phase_before);
            }
            Message::RunEnded(end) => self.handle_run_end(end),
            Message::Probed {
                result,
                restart_count,
            } if restart_count == self.status.restart_count => self.handle_probe_result(result),
            // The run that was probed has ended since.
            Message::Probed { .. } => {}
            Message::Gateway(Report::Refusal(subject)) => self.append(JournalEntry {
                subject,
                ..self.entry(Cause::Refused)
            }),
            Message::Gateway(Report::SecretUse(used)) => self.append(JournalEntry {
                secret_use: Some(used),
                ..self.entry(Cause::SecretUsed)
            }),
            Message::HostDisk(HostDisk::Full) => self.record(Cause::DiskFull),
            Message::HostDisk(HostDisk::HasRoom) => self.record(Cause::DiskHasRoom),
            Message::Suspended(true) => {
                self.status.is_suspended = true;
                self.timers.cancel(Timer::Probe);
                self.timers.cancel(Timer::SyncClock);
                self.record(Cause::Suspended);
            }
            Message::Suspended(false) => {
                self.status.is_suspended = false;
                self.record(Cause::Woken);
                self.timers.set(Timer::SyncClock, SYNC_CLOCK_INTERVAL);
                self.schedule_probe();
            }
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Kill(kill) if kill.intent != Intent::Notify => {
                self.begin_stop(kill.intent, kill.deadline, kill.reason);
            }
            Command::SetExpiry(time) => {
                self.task.oversight.expires = Some(time);
                self.timers.cancel(Timer::Expire);
                self.schedule_expiry();
            }
            Command::RecordPause if self.status.phase == Phase::Running => {
                self.status.phase = Phase::Paused;
                if let Some(health) = &mut self.status.health {
                    health.verdict = HealthStatus::Unhealthy;
                }
                self.timers.cancel(Timer::Probe);
                self.record(Cause::Paused);
            }
            Command::RecordResume if self.status.phase == Phase::Paused => {
                self.status.phase = Phase::Running;
                self.record(Cause::Resumed);
                self.schedule_probe();
                self.timers.set(Timer::SyncClock, Duration::ZERO);
            }
            Command::Update { limits, restart } => {
                self.task.workload.limits = limits;
                self.task.restart = restart;
            }
            Command::Kill(_) | Command::RecordPause | Command::RecordResume | Command::Flush => {}
        }
    }

    fn handle_timer(&mut self, timer: Timer) {
        match timer {
            Timer::Restart => self.restart(),
            Timer::Kill => {
                self.run.is_killed = true;
                self.send_signal(libc::SIGKILL);
                self.timers.set(Timer::EndVm, KILL_TIMEOUT);
            }
            Timer::EndVm => self
                .container
                .guest
                .end("the guest did not act on SIGKILL, so its VM was ended"),
            Timer::Probe => self.start_probe(),
            Timer::Expire => {
                self.begin_stop(Intent::Stop, Some(EXPIRY_GRACE), Some(StopReason::Expired));
                self.task.oversight.expires = None;
                self.send_signal(self.task.oversight.stop_signal);
            }
            // Resuming sets this timer again.
            Timer::SyncClock if self.status.phase == Phase::Paused => {}
            Timer::SyncClock => {
                // The host may have slept, which the timers do not count.
                self.schedule_expiry();
                self.container.guest.container_drive.refill_reserve();
                self.in_background(|Container { guest, .. }| {
                    if let Some(_awake) = guest.keep_awake() {
                        guest.clock.synchronize_or_log(guest);
                    }
                });
                self.timers.set(Timer::SyncClock, SYNC_CLOCK_INTERVAL);
            }
        }
    }

    /// Appends the current status to the journal, and tells the daemon.
    fn record(&mut self, cause: Cause) {
        // Whoever hears of the last exit may at once take the container's ports, or end this runner.
        if self.status.phase == Phase::Exited
            && let Some(gateway) = &self.container.gateway
        {
            gateway.finish();
        }
        self.append(self.entry(cause));
    }

    fn entry(&self, cause: Cause) -> JournalEntry {
        JournalEntry {
            time: SystemTime::now(),
            cause,
            subject: String::new(),
            secret_use: None,
            status: self.status.clone(),
        }
    }

    fn append(&mut self, entry: JournalEntry) {
        // A full disk must not cost the workload its life.
        if let Err(error) = self.journal.append(&entry) {
            tracing::warn!("record {:?} in the journal: {error}", entry.cause);
        }
        self.container.streams.notify_watcher();
    }

    /// Runs `work` on a thread of its own, so that a guest that hangs cannot hold up the supervisor. Returns false if
    /// there is no thread to be had. Whatever `work` was for is then left to a later timer.
    fn in_background(&self, work: impl FnOnce(&Container) + Send + 'static) -> bool {
        let container = self.container.clone();
        crate::spawn("call", move || work(&container))
            .inspect_err(|error| tracing::warn!("start a thread: {error}"))
            .is_ok()
    }

    fn send_signal(&self, signal: i32) {
        self.in_background(move |container| {
            let woken = container.guest.wake(Reserve::Ignore);
            // This fails whenever the workload has exited first.
            if let Err(failure) = woken.and_then(|()| container.call(&Request::Signal(signal))) {
                tracing::debug!("send the workload signal {signal}: {failure}");
            }
        });
    }

    fn schedule_expiry(&mut self) {
        if let Some(expires) = self.task.oversight.expires {
            let remaining = expires.duration_since(SystemTime::now());
            self.timers
                .set(Timer::Expire, remaining.unwrap_or_default());
        }
    }
}
