//! The container that runs one command of a build. It is removed afterwards, and also if the build is cancelled.

use std::sync::Arc;

use super::report::Reporter;
use super::{Build, Cleanup, Report, RunOptions};
use crate::containers::{AnonymousVolumes, Container, CreateRequest, Force, Purpose};
use crate::error::Result;
use crate::images::RunConfig;

impl Build {
    /// Returns the request for a container with the build's options and this `config`.
    pub(super) fn create_request(&self, purpose: Purpose, config: RunConfig) -> CreateRequest {
        let RunOptions {
            caller,
            options,
            resources,
            attachments,
            ..
        } = self.request.run_options.clone();
        CreateRequest {
            caller,
            purpose,
            name: None,
            platform: None,
            config,
            options,
            resources,
            attachments,
        }
    }
}

/// Dropping this before [`finish`](Self::finish) removes the container in the background.
pub struct StepContainer<'a> {
    pub container: Arc<Container>,
    reporter: &'a Reporter,
    cleanup: Cleanup,
    is_finished: bool,
}

impl<'a> StepContainer<'a> {
    pub async fn create(
        build: &Build,
        reporter: &'a Reporter,
        request: CreateRequest,
    ) -> Result<Self> {
        let (container, warnings) = build.services.containers.create(request)?;
        let step = Self {
            container,
            reporter,
            cleanup: build.request.cleanup,
            is_finished: false,
        };
        for warning in warnings {
            reporter.send(Report::Warning(warning)).await;
        }
        let id = step.container.id.clone();
        reporter.send(Report::Running(id)).await;
        Ok(step)
    }

    /// Removes the container, or leaves it to the user if the request says to.
    pub async fn finish(mut self, has_succeeded: bool) {
        let container = &self.container;
        let should_remove = match self.cleanup {
            Cleanup::Always => true,
            Cleanup::OnSuccess => has_succeeded,
            Cleanup::Never => false,
        };
        if should_remove && remove(container).await {
            let removed = Report::Removed(container.id.clone());
            self.reporter.send(removed).await;
        } else if let Err(error) = container.keep().await {
            // The user may have removed it meanwhile.
            tracing::debug!("keep the build's container {}: {error}", container.id);
        }
        self.is_finished = true;
    }
}

impl Drop for StepContainer<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            let container = self.container.clone();
            tokio::spawn(async move { remove(&container).await });
        }
    }
}

/// Removes a container by force, with its anonymous volumes. Returns whether that worked.
async fn remove(container: &Container) -> bool {
    let Err(error) = container.remove(Force::Yes, AnonymousVolumes::Remove).await else {
        return true;
    };
    if !container.is_removed() {
        tracing::warn!("remove the build's container {}: {error}", container.id);
    }
    false
}
