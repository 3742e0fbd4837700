//! Processes started beside a container's workload.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::{
    ExecRequest, Exit, Failure, FailureKind, Process, ProcessName, Request, TerminalSize,
};
use bulkhead_vmm::client::{Connection, FrameReader, FrameWriter};
use bulkhead_vmm::records::Stream;
use bulkhead_vmm::task::Phase;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{mpsc, watch};

use super::console::output_of;
use super::create::check_environment;
use super::record::overlay_environment;
use super::{Caller, Container, Containers, Output, linux};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::images::word_or_words;
use crate::lock;

/// How long an exec can be inspected after it has ended, as on Docker.
const KEPT: Duration = Duration::from_secs(300);
const START_PATIENCE: Duration = Duration::from_secs(30);
const KILLED: u8 = 137;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExecConfig {
    pub attach_stdin: bool,
    pub attach_stdout: bool,
    pub attach_stderr: bool,
    #[serde(deserialize_with = "word_or_words")]
    pub cmd: Option<Vec<String>>,
    pub console_size: Option<[u16; 2]>,
    pub detach_keys: String,
    env: Vec<String>,
    pub privileged: bool,
    pub tty: bool,
    pub user: String,
    working_dir: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExecState {
    Created,
    Starting,
    Running,
    Exited(u8),
}

pub struct Exec {
    pub id: Id,
    pub container: Arc<Container>,
    pub config: ExecConfig,
    process: Process,
    state: watch::Sender<ExecState>,
}

fn check_running(container: &Container) -> Result<()> {
    if container.view().status.phase == Phase::Paused {
        return Err(Error::Conflict(format!(
            "Container {} is paused, unpause the container before exec",
            container.id
        )));
    }
    container.runner().map(drop)
}

impl Containers {
    pub fn create_exec(
        &self,
        caller: &Caller,
        container: Arc<Container>,
        config: ExecConfig,
    ) -> Result<Arc<Exec>> {
        let arguments = config
            .cmd
            .clone()
            .filter(|command| !command.is_empty())
            .ok_or_else(|| Error::invalid("No exec command specified"))?;
        check_running(&container)?;
        check_environment(&config.env)?;
        let mut process = container
            .view()
            .process(arguments, config.tty.then(TerminalSize::default))?;
        overlay_environment(&mut process.environment, &config.env);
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
        lock(&self.execs).insert(exec.id.to_string(), exec.clone());
        exec.announce("exec_create");
        let details = json!({"container": exec.container.id, "user": exec.process.user, "command": exec.process.arguments});
        self.audit.note(&caller.who, "exec", details);
        Ok(exec)
    }

    pub fn find_exec(&self, id: &str) -> Result<Arc<Exec>> {
        lock(&self.execs)
            .get(id)
            .cloned()
            .ok_or_else(|| Error::NotFound(format!("No such exec instance: {id}")))
    }

    /// The ids of a container's execs that have not ended.
    pub fn execs_of(&self, container: &Id) -> Vec<Id> {
        let is_live = |exec: &&Arc<Exec>| {
            exec.container.id == *container && !matches!(exec.state(), ExecState::Exited(_))
        };
        lock(&self.execs)
            .values()
            .filter(is_live)
            .map(|exec| exec.id.clone())
            .collect()
    }

    /// Starts an exec that has been claimed. It runs on if the streams are dropped. A failure to start is also output.
    pub async fn start_exec(
        self: &Arc<Self>,
        exec: Arc<Exec>,
        size: Option<[u16; 2]>,
        has_client: bool,
    ) -> (Output, Result<FrameWriter>) {
        let busy = exec.container.activity.begin();
        let (sender, receiver) = mpsc::channel(4);
        let (input, frames) = match exec.launch(size, has_client).await {
            Ok(Connection { reader, writer }) => (Ok(writer), Ok(reader)),
            Err(failure) => (Err(failure.clone().into()), Err(failure)),
        };
        let containers = self.clone();
        tokio::spawn(async move {
            let code = match frames {
                Ok(frames) => relay(frames, &sender).await,
                Err(failure) => {
                    let _ = sender
                        .send((Stream::Stdout, format!("exec failed: {failure}\r\n").into()))
                        .await;
                    if failure.kind == FailureKind::CommandNotFound {
                        127
                    } else {
                        126
                    }
                }
            };
            // Clients inspect once, straight after the stream ends, and take a missing code for success.
            exec.state.send_replace(ExecState::Exited(code));
            drop((sender, busy));
            exec.container.announce(
                "exec_die",
                [
                    ("execID", exec.id.to_string()),
                    ("exitCode", code.to_string()),
                ],
            );
            let id = exec.id.to_string();
            drop(exec);
            tokio::time::sleep(KEPT).await;
            lock(&containers.execs).remove(&id);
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

/// Returns the exit code. An exec whose VM ends under it counts as killed.
async fn relay(mut frames: FrameReader, client: &mpsc::Sender<(Stream, Bytes)>) -> u8 {
    loop {
        match frames.frame().await.map(output_of) {
            Ok(Ok(output)) => drop(client.send(output).await),
            Ok(Err(last)) => return last.message::<Exit>().map_or(KILLED, |exit| exit.code),
            Err(_) => return KILLED,
        }
    }
}

impl Exec {
    pub fn state(&self) -> ExecState {
        *self.state.borrow()
    }

    fn announce(&self, action: &str) {
        let (program, arguments) = self.process.arguments.split_at(1);
        self.container.announce(
            &format!("{action}: {} {}", program[0], arguments.join(" ")),
            [("execID", self.id.to_string())],
        );
    }

    /// Each exec starts once.
    pub fn claim(&self) -> Result<()> {
        check_running(&self.container)?;
        let claim = |state: &mut ExecState| {
            *state == ExecState::Created
                && std::mem::replace(state, ExecState::Starting) == ExecState::Created
        };
        if !self.state.send_if_modified(claim) {
            return Err(Error::Conflict(format!(
                "exec command {} has already run",
                self.id
            )));
        }
        self.announce("exec_start");
        Ok(())
    }

    async fn launch(
        &self,
        size: Option<[u16; 2]>,
        has_client: bool,
    ) -> std::result::Result<Connection, Failure> {
        let [rows, columns] = size.or(self.config.console_size).unwrap_or_default();
        let terminal = self.config.tty.then_some(TerminalSize { rows, columns });
        let process = Process {
            terminal,
            stdin: has_client && self.config.attach_stdin,
            ..self.process.clone()
        };
        let request = Request::Exec(Box::new(ExecRequest {
            id: self.id.to_string(),
            process,
            timeout: None,
        }));
        let ((), connection) = self
            .container
            .runner()
            .map_err(Failure::other)?
            .ask(&request)
            .await?;
        self.state.send_replace(ExecState::Running);
        Ok(connection)
    }

    /// The CLI sends this as it starts the exec, so it may have to wait for the process.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        let mut states = self.state.subscribe();
        let has_started = async {
            drop(
                states
                    .wait_for(|state| matches!(state, ExecState::Running | ExecState::Exited(_)))
                    .await,
            )
        };
        tokio::time::timeout(START_PATIENCE, has_started)
            .await
            .map_err(|_| Error::Internal("timeout waiting for exec session ready".to_owned()))?;
        match self
            .container
            .runner()?
            .ask::<()>(&Request::Resize(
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
