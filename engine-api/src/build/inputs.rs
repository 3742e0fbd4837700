//! Where a build's files come from: its context, its named contexts and its Dockerfile.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::bases::PinnedImage;
use super::client::{Client, FolderRequest, Transferred};
use super::context::{self, BuildContext, IGNORE_FILE};
use super::git::GitSource;
use super::{Build, BuildResult, Report};
use crate::error::{Error, Result};
use crate::reference::Reference;

/// The files of a build, and how it behaves where Docker's two builders differ.
pub struct Inputs {
    pub context: ContextSource,
    /// `None` for the classic builder.
    pub buildkit: Option<BuildKitInputs>,
}

/// What only a BuildKit build has.
pub struct BuildKitInputs {
    pub client: Arc<dyn Client>,
    /// What stands in for a stage or an image, by its name in short form and without `:latest`.
    pub named: BTreeMap<String, NamedContext>,
}

/// The value of a `--build-context`.
pub enum NamedContext {
    Files(ContextSource),
    /// The name of an image.
    Image(String),
    /// The result of another build.
    Built(PinnedImage),
}

/// A context, which is fetched only as far as steps need it.
pub enum ContextSource {
    /// It came whole with the request.
    Received(Arc<BuildContext>),
    /// A folder of the client's.
    Folder {
        name: String,
        /// The rules of its `.dockerignore`, once they have been read.
        excludes: OnceCell<Vec<String>>,
    },
    /// A Git repository, a tar on a server, or a tar on the client's standard input.
    Remote {
        url: String,
        files: OnceCell<Arc<BuildContext>>,
    },
}

impl ContextSource {
    pub fn folder(name: &str) -> Self {
        Self::Folder {
            name: name.to_owned(),
            excludes: OnceCell::new(),
        }
    }

    pub fn remote(url: &str) -> Self {
        Self::Remote {
            url: url.to_owned(),
            files: OnceCell::new(),
        }
    }
}

/// Returns the paths to ask a client for, so that all which `patterns` match are sent. None means the whole folder.
fn paths_to_follow(patterns: &[String]) -> Vec<String> {
    let mut paths = Vec::new();
    for pattern in patterns {
        let path = bulkhead_tar::rooted(pattern.as_ref());
        // A client's wildcards match within one name only.
        let names = path.iter().filter_map(|name| name.to_str());
        let names: Vec<_> = names.take_while(|name| !name.contains("**")).collect();
        if names.is_empty() {
            return Vec::new();
        }
        paths.push(names.join("/"));
    }
    paths
}

/// Parses the `.dockerignore` called `name`. One that was saved in another form would exclude nothing, so it is refused.
fn parse_rules(name: &str, text: &str) -> Result<Vec<String>> {
    if text.contains('\0') || text.lines().any(|line| line.trim().contains('\r')) {
        return Err(Error::Invalid(format!(
            "{name} holds a NUL or a lone CR: save it as UTF-8, with LF or CRLF"
        )));
    }
    Ok(context::ignore_rules(text))
}

impl Build {
    pub(super) fn client(&self) -> Result<&Arc<dyn Client>> {
        let buildkit = self.inputs.buildkit.as_ref();
        let client = buildkit.map(|buildkit| &buildkit.client);
        client.ok_or_else(|| Error::invalid("this requires BuildKit: use docker buildx build"))
    }

    /// Returns what the request has put in place of the stage or image called `name`.
    pub(super) fn named_context(&self, name: &str) -> Option<&NamedContext> {
        let named = &self.inputs.buildkit.as_ref()?.named;
        let short = match name.parse::<Reference>() {
            Ok(reference) => reference.familiar(),
            Err(_) => name.to_lowercase(),
        };
        named.get(short.strip_suffix(":latest").unwrap_or(&short))
    }

    /// Reads the Dockerfile called `name`, which is in the client's `folder` or else in the context.
    pub async fn read_dockerfile(&self, folder: Option<&str>, name: &str) -> BuildResult<String> {
        let own_ignore_file = format!("{name}{IGNORE_FILE}");
        let files = match folder {
            Some(folder) => {
                let request = FolderRequest {
                    name: folder,
                    paths: &[
                        name.to_owned(),
                        name.to_lowercase(),
                        own_ignore_file.clone(),
                    ],
                    excludes: &[],
                };
                let task = format!("load build definition from {name}");
                self.transfer(&task, "dockerfile", request).await?
            }
            None => self.files(&self.inputs.context, &[]).await?,
        };
        if let ContextSource::Folder { excludes, .. } = &self.inputs.context
            && let Some(text) = files.read_text(&own_ignore_file)?
        {
            // Nothing has read the context yet, so these rules take the place of its own.
            let _ = excludes.set(parse_rules(&own_ignore_file, &text)?);
        }
        let missing = format!("failed to read dockerfile: open {name}: no such file or directory");
        Ok(files
            .read_dockerfile(name)?
            .ok_or(Error::Invalid(missing))?)
    }

    /// Returns a context that has at least those files of `source` which `patterns` match.
    pub(super) async fn files(
        &self,
        source: &ContextSource,
        patterns: &[String],
    ) -> Result<Arc<BuildContext>> {
        match source {
            ContextSource::Received(files) => Ok(files.clone()),
            ContextSource::Remote { url, files } => {
                Ok(files.get_or_try_init(|| self.download(url)).await?.clone())
            }
            ContextSource::Folder { name, excludes } => {
                let request = FolderRequest {
                    name,
                    paths: &paths_to_follow(patterns),
                    excludes: excludes
                        .get_or_try_init(|| self.read_excludes(name))
                        .await?,
                };
                self.transfer("load build context", name, request).await
            }
        }
    }

    async fn read_excludes(&self, name: &str) -> Result<Vec<String>> {
        let request = FolderRequest {
            name,
            paths: &[IGNORE_FILE.to_owned()],
            excludes: &[],
        };
        let files = self.transfer("load .dockerignore", name, request).await?;
        let text = files.read_text(IGNORE_FILE)?.unwrap_or_default();
        parse_rules(IGNORE_FILE, &text)
    }

    /// Fetches files from the client, as a `task` of its own in the progress.
    async fn transfer(
        &self,
        task: &str,
        subject: &str,
        request: FolderRequest<'_>,
    ) -> Result<Arc<BuildContext>> {
        let reporter = self.reporter.begin_task(format!("[internal] {task}")).await;
        let Transferred { files, bytes } = self.client()?.folder(request).await?;
        let subject = subject.to_owned();
        reporter.send(Report::Transferred { subject, bytes }).await;
        reporter.send(Report::Reached(None)).await;
        Ok(Arc::new(files))
    }

    async fn download(&self, url: &str) -> Result<Arc<BuildContext>> {
        if let Some(repository) = GitSource::parse(url)? {
            return self.clone_repository(&repository).await;
        }
        let task = "[internal] load remote build context".to_owned();
        let reporter = self.reporter.begin_task(task).await;
        let files = match self.client()?.upload(url).await? {
            Some(files) => files,
            None => {
                let caller = &self.request.run_options.caller;
                BuildContext::from_url(&self.services, caller, url).await?
            }
        };
        reporter.send(Report::Reached(None)).await;
        Ok(Arc::new(files))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_asked_for_no_less_than_the_patterns_match() {
        let paths = |patterns: &str| {
            let patterns: Vec<_> = patterns.split(' ').map(str::to_owned).collect();
            paths_to_follow(&patterns).join(" ")
        };
        assert_eq!(paths("./a/ /b/*.c ../d e/**/f"), "a b/*.c d e");
        assert_eq!(paths("a ."), "");
        assert_eq!(paths("a **/b"), "");
    }
}
