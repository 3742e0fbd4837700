//! `COPY`, `ADD` and `WORKDIR`. The host picks and hashes the files; a VM puts them in place.

use std::path::Path;
use std::sync::Arc;

use bulkhead_dockerfile::{Copy, Expander, Heredoc};
use bulkhead_protocol::Placement;
use serde_json::json;

use super::bases::Origin;
use super::configure::absolute;
use super::context::BuildContext;
use super::fetch::{fetch, is_git, is_url};
use super::in_background;
use super::source::{Source, Treatment, describe};
use super::stage::Stage;
use super::workbench::Workbench;
use crate::digest::Digest;
use crate::error::{Error, Result};

fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8)
        .ok()
        .filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| {
        Error::Invalid(format!(
            "--chmod takes an octal mode from 0 to 7777, not {text:?}"
        ))
    })
}

fn expand_flag(flag: &Option<String>, expander: &Expander) -> Result<Option<String>> {
    Ok(flag
        .as_ref()
        .map(|word| expander.word(word))
        .transpose()?
        .filter(|value| !value.is_empty()))
}

impl Stage<'_> {
    pub async fn copy(&mut self, copy: &Copy) -> Result<()> {
        let keyword = if copy.is_add { "ADD" } else { "COPY" };
        self.copy_as(keyword, copy)
            .await
            .map_err(|error| error.prefixed(format_args!("{keyword} failed")))
    }

    async fn copy_as(&mut self, keyword: &str, copy: &Copy) -> Result<()> {
        let expander = self.variables.for_step(&self.config.env);
        let patterns = copy
            .sources
            .iter()
            .map(|word| Ok(expander.word(word)?))
            .collect::<Result<Vec<_>>>()?;
        let written = expander.word(&copy.destination)?;
        let is_directory = written.ends_with('/') || written.rsplit('/').next() == Some(".");
        let (owner, mode) = (
            expand_flag(&copy.owner, &expander)?,
            expand_flag(&copy.mode, &expander)?,
        );
        let flags = [("chown", &owner), ("chmod", &mode)]
            .map(|(name, value)| Some(format!("--{name}={} ", value.as_ref()?)));
        let flags: String = flags.into_iter().flatten().collect();
        let shown = |files: &str| format!("{keyword} {flags}{files} in {written} ");

        let text = |heredoc: &Heredoc| {
            let content = if heredoc.expands {
                expander.heredoc(&heredoc.content)?
            } else {
                heredoc.content.clone()
            };
            Ok((heredoc.name.clone(), content))
        };
        let texts = copy.heredocs.iter().map(text).collect::<Result<Vec<_>>>()?;

        let mut sources = Vec::new();
        // Reading another image takes a VM, so the step is first looked up by that image's layers.
        let mut shortcut = None;
        if let Some(name) = expand_flag(&copy.from, &expander)? {
            let origin = self.copy_origin(&name).await?;
            let by_layers =
                self.without_command(shown(&json!([origin.layers, patterns, texts]).to_string()));
            if self.reuse(&by_layers).await? {
                return Ok(());
            }
            shortcut = Some(self.key(&by_layers));
            let files = Workbench::new(&self.build.engine)
                .read_sources(&origin.layers, patterns)
                .await?;
            sources = Source::select(&Arc::new(files), "*/*", Treatment::KeepOwners)?;
        } else {
            let checksum = expand_flag(&copy.checksum, &expander)?
                .map(|text| text.parse())
                .transpose()?;
            for pattern in &patterns {
                sources.extend(
                    self.sources_of(pattern, copy.is_add, is_directory, checksum.as_ref())
                        .await?,
                );
            }
        }
        for (name, text) in &texts {
            sources.push(Source::only(BuildContext::of_text(
                &self.build.engine.store.partial()?,
                name,
                text,
            )?)?);
        }
        match sources.len() {
            0 => return Err(Error::invalid("no source files were specified")),
            2.. if !is_directory => {
                return Err(Error::Invalid(format!(
                    "When using {keyword} with more than one source file, \
                     the destination must be a directory and end with a /"
                )));
            }
            _ => {}
        }
        let (files, sources) = in_background(move || Ok((describe(&sources)?, sources))).await?;
        let action = self.without_command(shown(&files));
        if !self.reuse(&action).await? {
            let placement = Placement {
                destination: absolute(&self.config, &written) + if is_directory { "/" } else { "" },
                owner,
                mode: mode.as_deref().map(parse_mode).transpose()?,
                sources: sources.iter().map(Source::kind).collect(),
            };
            let layer = self
                .workbench
                .make_layer(&self.current.layers, placement, sources)
                .await?;
            self.record(&action, layer)?;
        }
        shortcut
            .zip(self.current.image.as_ref())
            .map_or(Ok(()), |(key, image)| {
                self.build.cache.keep(&key, &image.id)
            })
    }

    async fn copy_origin(&self, name: &str) -> Result<Origin> {
        let origin = match name.parse::<usize>() {
            Ok(index) => self
                .earlier
                .get(index)
                .map(|stage| stage.origin.clone())
                .ok_or_else(|| Error::invalid("no earlier stage has that number")),
            Err(_) if self.name == Some(name.to_lowercase()) => {
                Err(Error::invalid("refers to current build stage"))
            }
            Err(_) => self.build.origin(name, None, self.earlier).await,
        };
        origin.map_err(|error| error.prefixed(format_args!("invalid from flag value {name}")))
    }

    async fn sources_of(
        &self,
        pattern: &str,
        is_add: bool,
        needs_name: bool,
        checksum: Option<&Digest>,
    ) -> Result<Vec<Source>> {
        if is_url(pattern) || is_git(pattern) && pattern.contains(':') {
            if !is_add {
                return Err(Error::invalid("source can't be a URL for COPY"));
            }
            let fetched = fetch(&self.build.engine, &self.build.policy, pattern).await?;
            if let Some(wanted) = checksum.filter(|wanted| **wanted != fetched.digest) {
                return Err(Error::Invalid(format!(
                    "digest mismatch: the download has {}, not {wanted}",
                    fetched.digest
                )));
            }
            if needs_name && fetched.name.is_none() {
                return Err(Error::Invalid(format!(
                    "cannot determine filename for source {pattern}"
                )));
            }
            return Ok(vec![Source::only(BuildContext::of_download(fetched))?]);
        }
        if checksum.is_some() {
            return Err(Error::invalid("--checksum is for URLs only"));
        }
        if bulkhead_tar::clean(Path::new(pattern)).is_err() {
            return Err(Error::Invalid(format!(
                "forbidden path outside the build context: {pattern}"
            )));
        }
        let treatment = if is_add {
            Treatment::UnpackArchives
        } else {
            Treatment::Plain
        };
        tokio::task::block_in_place(|| Source::select(&self.build.context, pattern, treatment))
    }

    pub async fn make_working_directory(&mut self, shown: String) -> Result<()> {
        let action = self.without_command(shown);
        if self.reuse(&action).await? {
            return Ok(());
        }
        let placement = Placement {
            destination: self.config.working_dir.clone(),
            owner: None,
            mode: None,
            sources: Vec::new(),
        };
        let layer = self
            .workbench
            .make_layer(&self.current.layers, placement, Vec::new())
            .await?;
        self.record(&action, layer)
    }
}
