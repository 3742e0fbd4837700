//! Git repositories, as a build's context or as the source of an `ADD`.
//!
//! As with Docker, the host has to have `git`. That program runs in a VM, under the egress rules of the build's steps,
//! and sends the host a tar. The script is `git.sh`.

use std::io::{Seek, Write};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bulkhead_dockerfile::Mount;
use bulkhead_vmm::records::Stream;
use futures_util::StreamExt;
use reqwest::Url;
use tokio::task::block_in_place;

use super::context::MAX_BYTES;
use super::fetch::is_git;
use super::report::Reporter;
use super::run_mounts::RunMounts;
use super::step_container::StepContainer;
use super::{Build, BuildContext, Report};
use crate::containers::{Container, Purpose, WaitCondition};
use crate::error::{Context, Error, Result};
use crate::images::RunConfig;

const SCRIPT: &str = include_str!("git.sh");

/// What to check out.
#[derive(Debug, Default, PartialEq)]
pub struct GitSource {
    /// The repository's address, which may have a password.
    url: String,
    /// A branch, a tag, a commit or a full ref.
    reference: String,
    /// The directory to take, or empty for the whole tree.
    directory: String,
    pub keeps_git_directory: bool,
    /// What the commit's hash has to start with.
    pub checksum: String,
}

impl GitSource {
    /// Parses `URL[#REF[:DIRECTORY]]`. Returns `None` if Docker would not take `text` for a repository.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        if !is_git(text) {
            return Ok(None);
        }
        let (url, fragment) = text.split_once('#').unwrap_or((text, ""));
        let (reference, directory) = fragment.split_once(':').unwrap_or((fragment, ""));
        if reference.starts_with('-') {
            return Err(Error::Invalid(format!("invalid Git ref {reference:?}")));
        }
        let scheme = if url.starts_with("github.com/") {
            "https://"
        } else {
            ""
        };
        Ok(Some(Self {
            url: format!("{scheme}{url}"),
            reference: if reference.is_empty() {
                "HEAD"
            } else {
                reference
            }
            .to_owned(),
            directory: directory.to_owned(),
            ..Self::default()
        }))
    }

    /// Returns the address if it is an HTTP one, without its user and password.
    fn http_url(&self) -> Option<Url> {
        let mut url = Url::parse(&self.url).ok()?;
        url.set_username("").and(url.set_password(None)).ok()?;
        url.scheme().starts_with("http").then_some(url)
    }

    fn shown_url(&self) -> String {
        self.http_url()
            .map_or_else(|| self.url.clone(), String::from)
    }

    fn command(&self) -> Vec<String> {
        let keep = if self.keeps_git_directory { "yes" } else { "" };
        let shell = ["/bin/sh", "-c", SCRIPT, "git.sh"];
        let url = self.shown_url();
        let arguments = [&self.reference, &self.directory, &url, keep, &self.checksum];
        let words = shell.into_iter().chain(arguments);
        words.map(str::to_owned).collect()
    }
}

impl Build {
    /// Clones a repository, as a task of its own in the progress.
    pub(super) async fn clone_repository(&self, source: &GitSource) -> Result<Arc<BuildContext>> {
        let shown = format!("{}#{}", source.shown_url(), source.reference);
        let task = format!("[internal] load git source {shown}");
        let reporter = self.reporter.begin_task(task).await;
        let mut mounts = RunMounts::default();
        mounts.add_variable("REPOSITORY", source.url.clone());
        match source.http_url() {
            Some(url) => self.add_authorization(&mut mounts, &url).await?,
            None => {
                let agent = Mount::parse("type=ssh")?;
                mounts.add(self, &agent, None, None).await?;
            }
        }
        let config = RunConfig {
            image: self.cache.empty_image()?.to_string(),
            cmd: Some(source.command()),
            env: self.proxy_variables(),
            ..RunConfig::default()
        };
        let request = self.create_request(Purpose::HostTool, config);
        let step = StepContainer::create(self, &reporter, request).await?;
        let tar = self.receive_tar(&step.container, mounts, &reporter).await;
        step.finish(tar.is_ok()).await;
        let tar = tar.map_err(|error| error.prefixed(format_args!("failed to fetch {shown}")));
        if let Err(error) = &tar {
            // This makes a client show what Git has printed.
            reporter.send(Report::Failed(error.to_string())).await;
        }
        let files = BuildContext::from_tar(&self.services.store, tar?).await?;
        reporter.send(Report::Reached(None)).await;
        Ok(Arc::new(files))
    }

    /// Has Git send the secret `GIT_AUTH_HEADER` or `GIT_AUTH_TOKEN` to the server, if the client has one. Either may be
    /// given for one host, as in `GIT_AUTH_TOKEN.example.com`.
    async fn add_authorization(&self, mounts: &mut RunMounts, url: &Url) -> Result<()> {
        let for_host = format!(".{}", url.authority());
        for suffix in [&for_host, ""] {
            for name in ["GIT_AUTH_HEADER", "GIT_AUTH_TOKEN"] {
                let Some(secret) = self.client()?.secret(&format!("{name}{suffix}")).await? else {
                    continue;
                };
                let mut value = String::from_utf8_lossy(&secret).trim().to_owned();
                if name == "GIT_AUTH_TOKEN" {
                    let pair = BASE64_STANDARD.encode(format!("x-access-token:{value}"));
                    value = format!("Basic {pair}");
                }
                if value.contains(char::is_control) {
                    return Err(Error::Invalid(format!("{name} must be one line of text")));
                }
                let origin = url.origin().ascii_serialization();
                mounts.add_variable("GIT_CONFIG_COUNT", "1".to_owned());
                mounts.add_variable("GIT_CONFIG_KEY_0", format!("http.{origin}/.extraHeader"));
                mounts.add_variable("GIT_CONFIG_VALUE_0", format!("Authorization: {value}"));
                return Ok(());
            }
        }
        Ok(())
    }

    /// Runs the script, and returns a temporary file with what it wrote to standard output.
    async fn receive_tar(
        &self,
        container: &Container,
        mounts: RunMounts,
        reporter: &Reporter,
    ) -> Result<std::fs::File> {
        let mut tar = self.services.store.temporary_file("the repository")?;
        let _attached = mounts.attach(self, container).await?;
        let mut output = container.attach(container.id.as_str())?;
        let exit = container.wait(WaitCondition::NextExit);
        container.start().await?;
        let mut size = 0;
        while let Some((stream, bytes)) = output.next().await {
            if stream == Stream::Stderr {
                reporter.send(Report::Output(stream, bytes)).await;
                continue;
            }
            size += bytes.len() as u64;
            if size > MAX_BYTES {
                return Err(Error::Invalid(format!(
                    "its files are over the limit of {MAX_BYTES} bytes"
                )));
            }
            block_in_place(|| tar.write_all(&bytes)).context("store the repository's files")?;
        }
        match exit.await {
            0 => tar.rewind().context("store the repository's files")?,
            code => return Err(Error::Invalid(format!("git exited with code {code}"))),
        }
        Ok(tar)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> GitSource {
        GitSource::parse(text).unwrap().unwrap()
    }

    #[test]
    fn a_fragment_has_the_ref_and_the_directory() {
        let source = parse("git@example.test:a/b.git#v1:c/d");
        let parts = [&source.url, &source.reference, &source.directory];
        assert_eq!(parts, ["git@example.test:a/b.git", "v1", "c/d"]);
        assert_eq!(parse("http://example.test/a.git#:c").reference, "HEAD");
        assert_eq!(GitSource::parse("http://example.test/a.tar"), Ok(None));
        assert!(GitSource::parse("git://example.test/a#--upload-pack=x").is_err());
    }

    #[test]
    fn a_password_is_in_no_argument() {
        let command = parse("https://me:hidden@example.test/a.git").command();
        assert!(command.contains(&"https://example.test/a.git".to_owned()));
        assert!(!command.concat().contains("hidden"));
    }
}
