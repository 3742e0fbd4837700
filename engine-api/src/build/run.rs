//! `RUN`: runs a command in an ordinary container, and makes a layer of what it changed.

use std::io::Cursor;
use std::sync::Arc;

use bulkhead_dockerfile::{Command, Run};
use bulkhead_protocol::BUILD_SCRIPT;
use bulkhead_tar::{Entry, EntryType};
use futures_util::StreamExt;

use super::configure::command_line;
use super::stage::{CreatedBy, Stage};
use super::{Build, BuildError, BuildResult, Cleanup, Report, RunOptions};
use crate::containers::{
    AnonymousVolumes, Container, CreateRequest, Force, WaitCondition, WriteOptions, variable_name,
};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::{Healthcheck, LeasedLayer, RunConfig};
use crate::networks::{Attachment, NONE};

impl Stage<'_> {
    /// Does a `RUN` step, unless the cache has it.
    pub async fn run(&mut self, run: &Run) -> BuildResult<()> {
        let command = command_line(&run.command, &self.config);
        let created_by = self.describe_run(&command);
        if self.try_cache(&created_by).await? {
            return Ok(());
        }
        let image = self
            .current_id()
            .ok_or_else(|| Error::invalid("RUN has nothing to run: the image is still empty"))?;
        let config = self.container_config(image, run, &command);
        // The stage's VM applies the image's new layers. The container's start would otherwise boot another for that.
        self.disk.update(&self.current.layers).await?;
        let layer = self.build.run_container(config, run, &command).await?;
        Ok(self.commit(&created_by, layer)?)
    }

    /// Words the step as Docker does: the command, after the number and the values of its build arguments, as in
    /// `|1 A=b /bin/sh -c make`. Arguments that policy marks as secret are left out, since the image keeps this text.
    fn describe_run(&self, command: &[String]) -> CreatedBy {
        let secret_names = &self.build.policy.secret_env;
        let mut words = self.args.stage_entries(&self.config.env);
        words.retain(|entry| !secret_names.contains(variable_name(entry)));
        if !words.is_empty() {
            words.insert(0, format!("|{}", words.len()));
        }
        words.extend_from_slice(command);
        CreatedBy(words)
    }

    /// Returns the configuration of the step's container. What it leaves unset comes from `image`.
    fn container_config(&self, image: &Digest, run: &Run, command: &[String]) -> RunConfig {
        let mut env = self.config.env.clone();
        env.extend(self.args.stage_entries(&self.config.env));
        env.extend(self.args.proxy_entries(&self.config.env));
        let cmd = if run.is_script {
            vec![format!("/{BUILD_SCRIPT}")]
        } else {
            command.to_vec()
        };
        RunConfig {
            image: image.to_string(),
            env,
            cmd: Some(cmd),
            // These values turn the image's entrypoint and health check off.
            entrypoint: Some(vec![String::new()]),
            healthcheck: Some(Healthcheck {
                test: vec!["NONE".to_owned()],
                ..Healthcheck::default()
            }),
            ..RunConfig::default()
        }
    }
}

impl Build {
    /// Creates a step's container, runs it, and removes it if the request says to. Returns the layer of its changes,
    /// or `None` if it made none.
    async fn run_container(
        &self,
        config: RunConfig,
        run: &Run,
        command: &[String],
    ) -> BuildResult<Option<LeasedLayer>> {
        let containers = &self.services.containers;
        let (container, warnings) = containers.create(self.create_request(config, run))?;
        let guard = RemoveOnCancel {
            container: Some(container.clone()),
        };
        for warning in warnings {
            self.report(Report::Warning(warning)).await;
        }
        self.report(Report::Running(container.id.clone())).await;
        let outcome = self.run_to_exit(&container, run, command).await;
        let should_remove = match self.request.cleanup {
            Cleanup::Always => true,
            Cleanup::OnSuccess => outcome.is_ok(),
            Cleanup::Never => false,
        };
        if should_remove && remove(&container).await {
            self.report(Report::Removed(container.id.clone())).await;
        } else if let Err(error) = container.keep().await {
            // The user may have removed it meanwhile.
            tracing::debug!("keep the build's container {}: {error}", container.id);
        }
        guard.disarm();
        outcome
    }

    fn create_request(&self, config: RunConfig, run: &Run) -> CreateRequest {
        let RunOptions {
            caller,
            mut options,
            resources,
            mut attachments,
        } = self.request.run_options.clone();
        if run.is_offline {
            options.network_mode = NONE.to_owned();
            attachments = vec![Attachment {
                network: NONE.to_owned(),
                ..Attachment::default()
            }];
        }
        CreateRequest {
            caller,
            is_build_step: true,
            name: None,
            platform: None,
            config,
            options,
            resources,
            attachments,
        }
    }

    /// Starts the container and reports its output. If its command succeeds, this stores the layer of its changes.
    async fn run_to_exit(
        &self,
        container: &Container,
        run: &Run,
        command: &[String],
    ) -> BuildResult<Option<LeasedLayer>> {
        if run.is_script
            && let Command::Shell(script) = &run.command
        {
            install_script(container, script).await?;
        }
        // The changes are asked for before the start, so that the VM which runs the step stays to send them.
        let changes = container.reserve_changes().await?;
        let mut output = container.attach(container.id.as_str())?;
        let exit = container.wait(WaitCondition::NextExit);
        container.start().await?;
        while let Some((stream, bytes)) = output.next().await {
            self.report(Report::Output(stream, bytes)).await;
        }
        let exit_code = exit.await;
        if exit_code != 0 {
            return Err(command_failed(container, command, exit_code));
        }
        let images = &self.services.images;
        Ok(container.store_changes(changes, images).await?)
    }
}

/// Writes a heredoc that starts with `#!` into the container, because the kernel reads such a line only from a file.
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
        .write_archive(
            "/",
            WriteOptions {
                allow_type_change: true,
                owned_by_user: false,
            },
            Cursor::new(tar),
        )
        .await
}

/// Words a non-zero exit as Docker does, and adds the cause if the container's status has one.
fn command_failed(container: &Container, command: &[String], exit_code: u8) -> BuildError {
    let command = command.join(" ");
    let mut message = format!("The command '{command}' returned a non-zero code: {exit_code}");
    let cause = &container.view().status.error;
    if !cause.is_empty() {
        message = format!("{message}: {cause}");
    }
    BuildError {
        error: Error::Invalid(message),
        exit_code: Some(exit_code),
    }
}

/// Removes a step's container by force, with its anonymous volumes. Returns whether that worked.
async fn remove(container: &Container) -> bool {
    let Err(error) = container.remove(Force::Yes, AnonymousVolumes::Remove).await else {
        return true;
    };
    if !container.is_removed() {
        tracing::warn!("remove the build's container {}: {error}", container.id);
    }
    false
}

/// Removes a step's container if the build is cancelled, which drops this, before the step has ended.
struct RemoveOnCancel {
    /// `None` once the step has ended.
    container: Option<Arc<Container>>,
}

impl RemoveOnCancel {
    fn disarm(mut self) {
        self.container = None;
    }
}

impl Drop for RemoveOnCancel {
    fn drop(&mut self) {
        if let Some(container) = self.container.take() {
            tokio::spawn(async move { remove(&container).await });
        }
    }
}
