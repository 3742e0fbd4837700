//! The owner of a workload's state. A guest can lie or hang, so the counts, the back-off and the deadlines are here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_protocol::warm::Warming;
use bulkhead_protocol::{Exit, Failure, Limits, Reply, Request};

use super::guest::Guest;
use super::health;
use super::protocol::{Intent, Kill};
use super::streams::Streams;
use crate::records::{JournalWriter, LogWriter};
use crate::task::{
    Cause, Change, EXPIRY_GRACE, Health, Phase, Probe, RestartPolicy, Status, Task, Verdict,
};

/// How long after SIGKILL a guest has to report the exit, before its VM is ended.
const KILL_GRACE: Duration = Duration::from_secs(10);
/// The guest's clock stands still while the host sleeps, and knows nothing of its corrections.
const CLOCK_INTERVAL: Duration = Duration::from_secs(15);
const KILLED: u8 = 137;
const LOST: u8 = 255;

pub enum Order {
    Kill(Kill),
    NotePaused(bool),
    Update {
        limits: Limits,
        restart: RestartPolicy,
    },
}

enum Message {
    Order(Order, Sender<Phase>),
    Ended(io::Result<Exit>, u64),
    /// With the restart count of the run that it probed.
    Probed(Probe, u32),
    Refused(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Restart,
    Kill,
    Abandon,
    Probe,
    Clock,
    Expire,
}

pub struct Handle(Sender<Message>);

impl Handle {
    /// Returns once the order is in the journal, with the phase that it found.
    pub fn order(&self, order: Order) -> Reply<Phase> {
        let (answer, answered) = mpsc::channel();
        let _ = self.0.send(Message::Order(order, answer));
        answered.recv().map_err(|_| Failure::not_running())
    }
}

pub struct Supervisor {
    guest: Arc<Guest>,
    streams: Arc<Streams>,
    task: Task,
    status: Status,
    journal: JournalWriter,
    timers: BTreeMap<Timer, Instant>,
    /// Whether the next exit is the last, whatever the policy says.
    ending: bool,
    /// Whether SIGKILL is on its way.
    killed: bool,
    /// Whether this run is being stopped for its health.
    failed: bool,
    probing: bool,
    sender: Sender<Message>,
    messages: Receiver<Message>,
}

impl Supervisor {
    pub fn new(
        guest: &Arc<Guest>,
        streams: &Arc<Streams>,
        task: Task,
        journal: File,
        log: File,
    ) -> Reply<(Self, Handle)> {
        streams.set_log(
            task.log_limit
                .map(|limit| LogWriter::new(log, limit))
                .transpose()?,
        );
        let (sender, messages) = mpsc::channel();
        if let Some(gateway) = &guest.gateway {
            let sender = sender.clone();
            gateway
                .monitor
                .report_to(move |destination| drop(sender.send(Message::Refused(destination))));
        }
        let supervisor = Self {
            guest: guest.clone(),
            streams: streams.clone(),
            status: task.status.clone(),
            task,
            journal: JournalWriter::new(journal)?,
            timers: BTreeMap::new(),
            ending: false,
            killed: false,
            failed: false,
            probing: false,
            sender: sender.clone(),
            messages,
        };
        Ok((supervisor, Handle(sender)))
    }

    /// Starts the first run, and then supervises on a thread. The runner ends with the last run.
    pub fn start(mut self) -> Reply<()> {
        self.launch()?;
        crate::spawn("supervisor", move || {
            while self.status.is_active() {
                self.step();
            }
            let guest = self.guest.clone();
            drop(self);
            guest.shut_down(true)
        })?;
        Ok(())
    }

    fn step(&mut self) {
        let next = self.timers.iter().map(|(timer, due)| (*due, *timer)).min();
        let wait = next.map_or(Duration::MAX, |(due, _)| {
            due.saturating_duration_since(Instant::now())
        });
        match (self.messages.recv_timeout(wait), next) {
            (Ok(Message::Order(order, answer)), _) => {
                let found = self.status.phase;
                self.obey(order);
                let _ = answer.send(found);
            }
            (Ok(Message::Ended(exit, output)), _) => self.note_end(exit, output),
            (Ok(Message::Probed(probe, run)), _) => self.note_probe(probe, run),
            (Ok(Message::Refused(destination)), _) => {
                self.record_about(Cause::Refused, destination)
            }
            (Err(_), Some((_, timer))) => {
                self.timers.remove(&timer);
                self.fire(timer);
            }
            (Err(_), None) => {}
        }
    }

    /// Keeps the earlier time, if the timer is already set.
    fn set_timer(&mut self, timer: Timer, wait: Duration) {
        if let Some(due) = Instant::now().checked_add(wait) {
            self.timers
                .entry(timer)
                .and_modify(|set| *set = due.min(*set))
                .or_insert(due);
        }
    }

    fn record(&mut self, cause: Cause) {
        self.record_about(cause, String::new());
    }

    fn record_about(&mut self, cause: Cause, subject: String) {
        // Whoever hears of the last exit may at once take its ports, or end this runner.
        if let (Some(gateway), Phase::Exited) = (&self.guest.gateway, self.status.phase) {
            gateway.finish();
        }
        let change = Change {
            time: SystemTime::now(),
            cause,
            subject,
            status: self.status.clone(),
        };
        // A full disk must not cost the workload its life, and has no room for a complaint either.
        let _ = self.journal.append(&change);
        self.streams.tell_watcher();
    }

    /// Talks to the guest without waiting for it.
    fn in_background(&self, work: impl FnOnce(&Arc<Guest>) + Send + 'static) {
        let guest = self.guest.clone();
        if crate::spawn("call", move || work(&guest)).is_err() {
            self.guest.end("the runner could not start a thread");
        }
    }

    fn launch(&mut self) -> Reply<()> {
        let request = if self.guest.is_suspended.swap(false, Ordering::SeqCst) {
            Request::Warm(Warming::Resume(self.task.workload.limits.clone()))
        } else {
            Request::Run(Box::new(self.task.workload.clone()))
        };
        let run = self.guest.call(&request)?;
        run.set_read_timeout(None)?;
        self.streams.set_input(run.try_clone()?);
        let (streams, sender) = (self.streams.clone(), self.sender.clone());
        crate::spawn("output", move || {
            let (exit, output) = streams.relay_output(&run);
            let _ = sender.send(Message::Ended(exit, output));
        })?;

        let probes = self.status.health.take().unwrap_or_default().probes;
        self.status = Status {
            phase: Phase::Running,
            started_at: Some(SystemTime::now()),
            finished_at: self.status.finished_at,
            restart_count: self.status.restart_count,
            back_off: self.status.back_off,
            health: self.task.health_check.as_ref().map(|_| Health {
                probes,
                ..Health::default()
            }),
            ..Status::default()
        };
        (self.probing, self.killed, self.failed) = (false, false, false);
        self.record(Cause::Started);
        self.schedule_expiry();
        self.schedule_probe();
        self.set_timer(Timer::Clock, CLOCK_INTERVAL);
        Ok(())
    }

    fn obey(&mut self, order: Order) {
        match (order, self.status.phase) {
            (
                Order::Kill(Kill {
                    intent: Intent::Notify,
                    ..
                }),
                _,
            ) => {}
            (Order::Kill(kill), phase) => {
                self.ending = true;
                self.status.stopped_by_user |= kill.intent == Intent::Stop;
                if phase == Phase::Restarting {
                    self.status.phase = Phase::Exited;
                } else if let Some(deadline) = kill.deadline {
                    self.set_timer(Timer::Kill, deadline);
                }
                self.record(Cause::Other);
            }
            (Order::NotePaused(true), Phase::Running) => {
                self.status.phase = Phase::Paused;
                self.status
                    .health
                    .iter_mut()
                    .for_each(|health| health.verdict = Verdict::Unhealthy);
                self.timers.remove(&Timer::Probe);
                self.record(Cause::Paused);
            }
            (Order::NotePaused(false), Phase::Paused) => {
                self.status.phase = Phase::Running;
                self.record(Cause::Resumed);
                self.schedule_probe();
                self.set_timer(Timer::Clock, Duration::ZERO);
            }
            (Order::NotePaused(_), _) => {}
            (Order::Update { limits, restart }, _) => {
                (self.task.workload.limits, self.task.restart) = (limits, restart)
            }
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Restart => {
                if let Err(failure) = self.launch() {
                    self.status.note_exit(failure.exit_code(), failure.message);
                    self.record(Cause::Other);
                }
            }
            Timer::Kill => {
                self.killed = true;
                self.in_background(|guest| drop(guest.call(&Request::Signal(libc::SIGKILL))));
                self.set_timer(Timer::Abandon, KILL_GRACE);
            }
            Timer::Abandon => self
                .guest
                .end("the guest did not act on SIGKILL, so its VM was ended"),
            Timer::Probe => {
                let Some(check) = self.task.health_check.clone() else {
                    return;
                };
                let (sender, run) = (self.sender.clone(), self.status.restart_count);
                self.probing = true;
                self.in_background(move |guest| {
                    drop(sender.send(Message::Probed(health::probe(guest, &check), run)))
                });
            }
            Timer::Expire => {
                self.obey(Order::Kill(Kill {
                    signal: self.task.oversight.stop_signal,
                    intent: Intent::Stop,
                    deadline: Some(EXPIRY_GRACE),
                }));
                self.task.oversight.expires = None;
                self.send_stop_signal();
            }
            Timer::Clock if self.status.phase == Phase::Paused => {}
            Timer::Clock => {
                // The host may have slept, which the timers do not count.
                self.schedule_expiry();
                self.in_background(|guest| drop(guest.call(&Request::SetClock(SystemTime::now()))));
                self.set_timer(Timer::Clock, CLOCK_INTERVAL);
            }
        }
    }

    fn note_end(&mut self, exit: io::Result<Exit>, output: u64) {
        if self.status.phase == Phase::Paused && exit.is_ok() {
            // SIGKILL reaches a frozen process, and what follows needs a guest that runs.
            let _ = self.guest.set_paused(false);
        }
        self.timers
            .retain(|timer, _| matches!(timer, Timer::Clock | Timer::Expire));
        match exit {
            Ok(exit) => {
                self.status.note_exit(exit.code, String::new());
                self.status.out_of_memory = exit.out_of_memory;
                let judged = Status {
                    exit_code: exit.code.max(self.failed.into()),
                    ..self.status.clone()
                };
                if !self.ending && self.task.restart.restarts(&judged) {
                    self.status.note_restart();
                    self.set_timer(Timer::Restart, self.status.back_off);
                }
                self.record(Cause::Exited(output));
            }
            Err(error) => {
                let failure = self.guest.explain(&error);
                self.guest.end(&failure.message);
                let killed = self.killed || self.guest.is_shutting_down.load(Ordering::SeqCst);
                self.status
                    .note_exit(if killed { KILLED } else { LOST }, failure.message);
                self.record(if self.ending {
                    Cause::Exited(output)
                } else {
                    Cause::MachineLost
                });
            }
        }
    }

    fn schedule_expiry(&mut self) {
        if let Some(expires) = self.task.oversight.expires {
            self.set_timer(
                Timer::Expire,
                expires
                    .duration_since(SystemTime::now())
                    .unwrap_or_default(),
            );
        }
    }

    fn send_stop_signal(&self) {
        let signal = Request::Signal(self.task.oversight.stop_signal);
        self.in_background(move |guest| drop(guest.call(&signal)));
    }

    fn since_start(&self, time: SystemTime) -> Duration {
        self.status
            .started_at
            .and_then(|start| time.duration_since(start).ok())
            .unwrap_or_default()
    }

    fn schedule_probe(&mut self) {
        if let (Some(check), Some(health), false) =
            (&self.task.health_check, &self.status.health, self.probing)
        {
            self.set_timer(
                Timer::Probe,
                health::interval(check, health, self.since_start(SystemTime::now())),
            );
        }
    }

    fn note_probe(&mut self, probe: Probe, run: u32) {
        if run != self.status.restart_count {
            return;
        }
        self.probing = false;
        let since_start = self.since_start(probe.start);
        if let (Some(check), Some(health), Phase::Running) = (
            &self.task.health_check,
            &mut self.status.health,
            self.status.phase,
        ) {
            health::conclude(check, health, probe, since_start);
            if health.verdict == Verdict::Unhealthy
                && self.task.oversight.stop_unhealthy
                && !self.failed
            {
                self.failed = true;
                self.send_stop_signal();
                self.set_timer(Timer::Kill, self.task.oversight.stop_timeout);
            }
            self.record(Cause::Probed);
            self.schedule_probe();
        }
    }
}
