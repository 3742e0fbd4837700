//! `docker exec`: processes that are started beside a container's workload. They are known to this daemon only, and
//! are not stored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_protocol::{
    ExecRequest, Exit, Failure, FailureKind, Process, ProcessName, Request, TerminalSize,
};
use bulkhead_vmm::client::{Connection, FrameReader, FrameWriter};
use bulkhead_vmm::records::Stream;
use bulkhead_vmm::task::Phase;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use serde::Deserialize;
use tokio::sync::{mpsc, watch};

use super::console::output_of;
use super::environment::check_environment;
use super::linux::{self, EXIT_KILLED};
use super::{Caller, Container, Output, overlay_environment};
use crate::audit::{Action, Audit};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::images::string_or_list;
use crate::lock;

/// How long an exec can be inspected after it has ended, as on Docker.
const RETENTION: Duration = Duration::from_secs(300);
/// How long after an exec's `Timeout` its guest has to report the exit. The exec then counts as killed all the same.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a resize or a signal waits for the exec's process to start.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How many frames of output are queued for a client before the process is slowed down.
const OUTPUT_BACKLOG: usize = 4;
// A shell's exit codes for a program that it cannot run.
const EXIT_NOT_EXECUTABLE: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;

/// The body of `POST /containers/{id}/exec`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExecConfig {
    pub attach_stdin: bool,
    pub attach_stdout: bool,
    pub attach_stderr: bool,
    #[serde(deserialize_with = "string_or_list")]
    pub cmd: Option<Vec<String>>,
    /// The terminal's rows and columns.
    pub console_size: Option<[u16; 2]>,
    pub detach_keys: String,
    env: Vec<String>,
    pub privileged: bool,
    /// The seconds after which the process is killed, or zero for never. Docker lacks this.
    timeout: u32,
    pub tty: bool,
    pub user: String,
    working_dir: String,
}

impl ExecConfig {
    fn timeout(&self) -> Option<Duration> {
        (self.timeout > 0).then(|| Duration::from_secs(self.timeout.into()))
    }
}

/// What the request that starts an exec adds to its [`ExecConfig`].
#[derive(Clone, Copy)]
pub struct StartOptions {
    /// Whether no client is attached, so that the process gets no input.
    pub detach: bool,
    /// The terminal's rows and columns, in place of those that the exec was created with.
    pub console_size: Option<[u16; 2]>,
}

/// Where an exec is in its life. It passes through these in order, once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExecState {
    Created,
    Starting,
    Running,
    Exited(Exit),
}

/// One process that has been asked for.
pub struct Exec {
    pub id: Id,
    pub container: Arc<Container>,
    pub config: ExecConfig,
    process: Process,
    state: watch::Sender<ExecState>,
}

/// `name` is what the client calls the container.
fn check_running(container: &Container, name: &str) -> Result<()> {
    if container.view().status.phase == Phase::Paused {
        return Err(Error::Conflict(format!(
            "Container {name} is paused, unpause the container before exec"
        )));
    }
    container.runner().map(drop)
}

/// The execs of all containers, by id.
pub struct Execs {
    by_id: Mutex<HashMap<String, Arc<Exec>>>,
    audit: Arc<Audit>,
}

impl Execs {
    pub(super) fn new(audit: Arc<Audit>) -> Self {
        Self {
            by_id: Mutex::default(),
            audit,
        }
    }

    /// Checks a request against the container and its policy, and keeps the exec for its start. `name` is what the
    /// client calls the container.
    pub fn create(
        &self,
        caller: &Caller,
        container: Arc<Container>,
        name: &str,
        config: ExecConfig,
    ) -> Result<Arc<Exec>> {
        let arguments = config
            .cmd
            .clone()
            .filter(|command| !command.is_empty())
            .ok_or_else(|| Error::invalid("No exec command specified"))?;
        check_running(&container, name)?;
        check_environment(&config.env)?;
        let mut process = container
            .view()
            .process(arguments, config.tty.then(TerminalSize::default))?;
        let given = container.view().hide_proxied_secrets(&config.env)?;
        overlay_environment(&mut process.environment, &given);
        if !config.user.is_empty() {
            process.user.clone_from(&config.user);
        }
        if config.working_dir.starts_with('/') {
            process.working_directory.clone_from(&config.working_dir);
        } else if !config.working_dir.is_empty() {
            return Err(Error::invalid("Cwd must be an absolute path"));
        }
        if config.privileged {
            container.view().policy.check_privileged()?;
            process.capabilities = linux::ALL_CAPABILITIES;
        }
        let exec = Arc::new(Exec {
            id: Id::random(),
            container,
            config,
            process,
            state: watch::Sender::new(ExecState::Created),
        });
        lock(&self.by_id).insert(exec.id.to_string(), exec.clone());
        exec.emit_event("exec_create");
        self.audit.record(
            &caller.who,
            Action::Exec {
                container: &exec.container.id,
                user: &exec.process.user,
                command: &exec.process.arguments,
            },
        );
        Ok(exec)
    }

    /// Forgets the execs of a container that has been removed.
    pub(super) fn remove_all_of(&self, container: &Id) {
        lock(&self.by_id).retain(|_, exec| exec.container.id != *container);
    }

    pub fn find(&self, id: &str) -> Result<Arc<Exec>> {
        lock(&self.by_id)
            .get(id)
            .cloned()
            .ok_or_else(|| Error::NotFound(format!("No such exec instance: {id}")))
    }

    /// The ids of a container's execs that have not ended.
    pub fn unfinished_in(&self, container: &Id) -> Vec<Id> {
        let is_live = |exec: &&Arc<Exec>| {
            exec.container.id == *container && !matches!(exec.state(), ExecState::Exited(_))
        };
        lock(&self.by_id)
            .values()
            .filter(is_live)
            .map(|exec| exec.id.clone())
            .collect()
    }

    /// Starts an exec that has been [claimed](Exec::claim), and returns its output and its input. The process runs on
    /// if they are dropped. A failure to start is also written to the output, as on Docker.
    pub async fn start(
        self: &Arc<Self>,
        exec: Arc<Exec>,
        options: StartOptions,
    ) -> (Output, Result<FrameWriter>) {
        let busy = exec.container.activity.begin();
        let (sender, receiver) = mpsc::channel(OUTPUT_BACKLOG);
        let (input, frames) = match exec.launch(options).await {
            Ok(Connection { reader, writer }) => (Ok(writer), Ok(reader)),
            Err(failure) => (Err(failure.clone().into()), Err(failure)),
        };
        let execs = self.clone();
        tokio::spawn(async move {
            let exit = match frames {
                Ok(frames) => relay(frames, &sender, exec.config.timeout()).await,
                Err(failure) => exit_with(report_failure(&failure, &sender).await),
            };
            // The code is set before the stream ends. Clients inspect once, straight after that, and would take a
            // missing code for success.
            exec.state.send_replace(ExecState::Exited(exit));
            drop((sender, busy));
            exec.container.emit_event(
                "exec_die",
                [
                    ("execID", exec.id.to_string()),
                    ("exitCode", exit.code.to_string()),
                ],
            );
            let id = exec.id.to_string();
            drop(exec);
            tokio::time::sleep(RETENTION).await;
            lock(&execs.by_id).remove(&id);
        });
        (
            stream::unfold(receiver, async |mut receiver| {
                Some((receiver.recv().await?, receiver))
            })
            .boxed(),
            input,
        )
    }
}

fn exit_with(code: u8) -> Exit {
    Exit {
        code,
        ..Exit::default()
    }
}

/// Passes a process's output to its client, and returns its exit. One whose VM ends under it counts as killed.
async fn relay(
    mut frames: FrameReader,
    client: &mpsc::Sender<(Stream, Bytes)>,
    timeout: Option<Duration>,
) -> Exit {
    let killed = exit_with(EXIT_KILLED);
    let mut patience = timeout.map_or(Duration::MAX, |timeout| timeout + KILL_TIMEOUT);
    loop {
        // Only the waits for the guest count, and not those for a slow client.
        let asked = Instant::now();
        let Ok(frame) = tokio::time::timeout(patience, frames.frame()).await else {
            return Exit {
                timed_out: true,
                ..killed
            };
        };
        patience = patience.saturating_sub(asked.elapsed());
        match frame.map(output_of) {
            Ok(Ok(output)) => {
                // If the client has left, the output is read all the same, so that the process can go on.
                let _ = client.send(output).await;
            }
            Ok(Err(last)) => return last.message().unwrap_or(killed),
            Err(_) => return killed,
        }
    }
}

/// Tells the client, if it is still there, why the process did not start. Returns the exit code for that.
async fn report_failure(failure: &Failure, client: &mpsc::Sender<(Stream, Bytes)>) -> u8 {
    let _ = client
        .send((Stream::Stdout, format!("exec failed: {failure}\r\n").into()))
        .await;
    if failure.kind == FailureKind::CommandNotFound {
        EXIT_NOT_FOUND
    } else {
        EXIT_NOT_EXECUTABLE
    }
}

impl Exec {
    pub fn state(&self) -> ExecState {
        *self.state.borrow()
    }

    fn emit_event(&self, action: &str) {
        let (program, arguments) = self.process.arguments.split_at(1);
        self.container.emit_event(
            &format!("{action}: {} {}", program[0], arguments.join(" ")),
            [("execID", self.id.to_string())],
        );
    }

    /// Fails unless the exec's container is running, and not paused.
    pub fn check_container(&self) -> Result<()> {
        check_running(&self.container, self.container.id.as_str())
    }

    /// Marks the exec as starting. This fails the second time, since an exec runs only once.
    pub fn claim(&self) -> Result<()> {
        let claim = |state: &mut ExecState| {
            let is_new = *state == ExecState::Created;
            if is_new {
                *state = ExecState::Starting;
            }
            is_new
        };
        if !self.state.send_if_modified(claim) {
            let state = match self.state() {
                ExecState::Exited(_) => "has already run",
                _ => "is already running",
            };
            return Err(Error::Conflict(format!("exec command {} {state}", self.id)));
        }
        self.emit_event("exec_start");
        Ok(())
    }

    async fn launch(&self, options: StartOptions) -> std::result::Result<Connection, Failure> {
        let [rows, columns] = options
            .console_size
            .or(self.config.console_size)
            .unwrap_or_default();
        let terminal = self.config.tty.then_some(TerminalSize { rows, columns });
        let process = Process {
            terminal,
            stdin: !options.detach && self.config.attach_stdin,
            ..self.process.clone()
        };
        let request = Request::Exec(Box::new(ExecRequest {
            id: self.id.to_string(),
            process,
            timeout: self.config.timeout(),
        }));
        let ((), connection) = self
            .container
            .runner()
            .map_err(Failure::other)?
            .call_init(&request)
            .await?;
        self.state.send_replace(ExecState::Running);
        Ok(connection)
    }

    async fn wait_until_started(&self) -> Result<()> {
        let mut states = self.state.subscribe();
        let has_started = states
            .wait_for(|state| matches!(state, ExecState::Running | ExecState::Exited(_)))
            .map(drop);
        tokio::time::timeout(START_TIMEOUT, has_started)
            .await
            .map_err(|_| Error::Internal("timeout waiting for exec session ready".to_owned()))
    }

    /// Sends a signal to the exec's process and its process group.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        let not_running = || Error::Conflict(format!("exec {} is not running", self.id));
        if self.state() == ExecState::Created {
            return Err(not_running());
        }
        self.wait_until_started().await?;
        let request = Request::SignalExec(self.id.to_string(), signal);
        match self.container.runner()?.call_init::<()>(&request).await {
            Ok(_) => Ok(()),
            Err(failure) if failure.kind == FailureKind::NotRunning => Err(not_running()),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Resizes the exec's terminal. The CLI sends this as it starts the exec, so it may have to wait for the process.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.wait_until_started().await?;
        match self
            .container
            .runner()?
            .call_init::<()>(&Request::Resize(
                ProcessName::Exec(self.id.to_string()),
                size,
            ))
            .await
        {
            Err(failure) if failure.kind != FailureKind::NotRunning => Err(failure.into()),
            _ => Ok(()),
        }
    }
}
