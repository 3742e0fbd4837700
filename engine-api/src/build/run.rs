//! `RUN`: an ordinary container, whose changes become a layer.

use std::io::Cursor;
use std::sync::Arc;

use bulkhead_dockerfile::{Command, Run};
use bulkhead_protocol::BUILD_SCRIPT;
use bulkhead_tar::{Entry, EntryType};
use futures_util::StreamExt;

use super::configure::arguments;
use super::stage::{Action, Stage};
use super::{Build, Failure, Outcome, Report};
use crate::containers::{
    Caller, Container, Containers, CreateRequest, Options, Resources, WaitCondition,
};
use crate::error::{Context, Error, Result};
use crate::images::{Healthcheck, HeldLayer, RunConfig};
use crate::networks::{Attachment, NONE};

/// What the request says of the steps' containers.
#[derive(Clone)]
pub struct Sandbox {
    pub caller: Caller,
    pub options: Options,
    pub resources: Resources,
    pub attachments: Vec<Attachment>,
}

/// When a step's container is removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cleanup {
    Never,
    OnSuccess,
    Always,
}

/// Removes the container if the build is cancelled under it.
struct Guard(Option<(Arc<Containers>, Arc<Container>)>);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some((containers, container)) = self.0.take() {
            tokio::spawn(async move { containers.remove_with_volumes(&container, true).await });
        }
    }
}

/// The kernel reads a `#!` line only from a file.
async fn install_script(container: &Container, script: &str) -> Result<()> {
    let entry = Entry {
        size: script.len() as u64,
        ..Entry::new(EntryType::Regular, BUILD_SCRIPT, 0o755)
    };
    let tar = [
        &entry.header().context("pack the script")?,
        script.as_bytes(),
        bulkhead_tar::padding(entry.size),
    ]
    .concat();
    container
        .write_archive("/", true, false, Cursor::new(tar))
        .await
}

impl Stage<'_> {
    pub async fn run(&mut self, run: &Run) -> Outcome<()> {
        let (command, declared) = (
            arguments(&run.command, &self.config),
            self.variables.arguments(&self.config.env),
        );
        // The action goes into the image's history.
        let is_secret = |entry: &String| {
            self.build
                .policy
                .secret_env
                .contains(entry.split('=').next().unwrap_or_default())
        };
        let shown: Vec<_> = declared
            .iter()
            .filter(|entry| !is_secret(entry))
            .cloned()
            .collect();
        let count = (!shown.is_empty()).then(|| format!("|{}", shown.len()));
        let action = Action(
            count
                .into_iter()
                .chain(shown)
                .chain(command.clone())
                .collect(),
        );
        if self.reuse(&action).await? {
            return Ok(());
        }
        let image = self.current.image.as_ref();
        let image = image
            .ok_or_else(|| Error::invalid("RUN has nothing to run: the image is still empty"))?;
        let config = RunConfig {
            image: image.id.to_string(),
            env: [
                self.config.env.clone(),
                declared,
                self.variables.proxies(&self.config.env),
            ]
            .concat(),
            entrypoint: Some(vec![String::new()]),
            cmd: Some(if run.is_script {
                vec![format!("/{BUILD_SCRIPT}")]
            } else {
                command.clone()
            }),
            healthcheck: Some(Healthcheck {
                test: vec!["NONE".to_owned()],
                ..Healthcheck::default()
            }),
            ..RunConfig::default()
        };
        self.workbench.prepare_disk(&self.current.layers).await?;
        let layer = self.build.run_container(config, run, &command).await?;
        Ok(self.record(&action, layer)?)
    }
}

impl Build {
    async fn run_container(
        &self,
        config: RunConfig,
        run: &Run,
        command: &[String],
    ) -> Outcome<Option<HeldLayer>> {
        let Sandbox {
            caller,
            mut options,
            resources,
            mut attachments,
        } = self.request.sandbox.clone();
        if run.is_offline {
            options.network_mode = NONE.to_owned();
            attachments = vec![Attachment {
                network: NONE.to_owned(),
                ..Attachment::default()
            }];
        }
        let request = CreateRequest {
            caller,
            is_build_step: true,
            name: None,
            platform: None,
            config,
            options,
            resources,
            attachments,
        };
        let containers = &self.engine.containers;
        let (container, warnings) = containers.create(request)?;
        let mut guard = Guard(Some((containers.clone(), container.clone())));
        for warning in warnings {
            self.report(Report::Warning(warning)).await;
        }
        self.report(Report::Running(container.id.clone())).await;
        let outcome = self.run_to_end(&container, run, command).await;
        let cleanup = self.request.cleanup;
        if (cleanup == Cleanup::Always || cleanup == Cleanup::OnSuccess && outcome.is_ok())
            && containers
                .remove_with_volumes(&container, true)
                .await
                .is_ok()
        {
            self.report(Report::Removed(container.id.clone())).await;
        } else {
            // The user may have removed it.
            let _ = container.keep().await;
        }
        guard.0 = None;
        outcome
    }

    async fn run_to_end(
        &self,
        container: &Container,
        run: &Run,
        command: &[String],
    ) -> Outcome<Option<HeldLayer>> {
        if let (Command::Shell(script), true) = (&run.command, run.is_script) {
            install_script(container, script).await?;
        }
        // Asked for before the start, so that the VM which runs the step stays to send what it changed.
        let changes = container.reserve_changes().await?;
        let (mut output, exit) = (container.attach()?, container.wait(WaitCondition::NextExit));
        container.start().await?;
        while let Some((stream, bytes)) = output.next().await {
            self.report(Report::Output(stream, bytes)).await;
        }
        match exit.await {
            0 => Ok(container
                .store_changes(changes, &self.engine.images)
                .await?),
            code => {
                let mut message = format!(
                    "The command '{}' returned a non-zero code: {code}",
                    command.join(" ")
                );
                let cause = &container.view().status.error;
                message.extend((!cause.is_empty()).then(|| format!(": {cause}")));
                Err(Failure {
                    error: Error::Invalid(message),
                    exit_code: Some(code),
                })
            }
        }
    }
}
