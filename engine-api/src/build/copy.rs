//! `COPY`, `ADD` and `WORKDIR`, the steps that write files without running a command. The host selects and hashes the
//! files, and a VM puts them in place (`file_ops.rs`).

use std::path::Path;
use std::sync::Arc;

use bulkhead_dockerfile::{Copy, Expander};
use bulkhead_protocol::Placement;
use serde_json::json;

use super::bases::PinnedImage;
use super::configure::absolute_path;
use super::context::BuildContext;
use super::fetch::{fetch, is_git, is_url};
use super::file_ops::FileOps;
use super::on_blocking_thread;
use super::source::{CopyMode, Source, content_summary};
use super::stage::Stage;
use crate::digest::Digest;
use crate::error::{Error, Result};

/// The largest mode that `--chmod` takes: every permission, with the set-user-ID, set-group-ID and sticky bits.
const S_IALLUGO: u32 = 0o7777;

/// A `COPY` or `ADD` whose variables have been expanded. A flag that expands to nothing counts as not given.
struct ExpandedCopy {
    is_add: bool,
    /// The sources that are not heredocs: paths, which may have wildcards, or URLs.
    patterns: Vec<String>,
    heredocs: Vec<HeredocFile>,
    /// The destination as it was written, so it may be relative to the working directory.
    destination: String,
    owner: Option<String>,
    mode: Option<String>,
    from: Option<String>,
    checksum: Option<String>,
}

/// A source whose text is in the Dockerfile.
struct HeredocFile {
    name: String,
    text: String,
}

fn keyword(is_add: bool) -> &'static str {
    if is_add { "ADD" } else { "COPY" }
}

impl ExpandedCopy {
    fn new(copy: &Copy, expander: &Expander) -> Result<Self> {
        let mut patterns = Vec::new();
        for word in &copy.sources {
            patterns.push(expander.word(word)?);
        }
        let expand_flag = |flag: &Option<String>| -> Result<Option<String>> {
            let value = expander.word(flag.as_deref().unwrap_or_default())?;
            Ok(Some(value).filter(|value| !value.is_empty()))
        };
        let destination = expander.word(&copy.destination)?;
        let owner = expand_flag(&copy.owner)?;
        let mode = expand_flag(&copy.mode)?;
        let mut heredocs = Vec::new();
        for heredoc in &copy.heredocs {
            let text = if heredoc.expands {
                expander.heredoc(&heredoc.content)?
            } else {
                heredoc.content.clone()
            };
            let name = heredoc.name.clone();
            heredocs.push(HeredocFile { name, text });
        }
        Ok(Self {
            is_add: copy.is_add,
            patterns,
            heredocs,
            destination,
            owner,
            mode,
            from: expand_flag(&copy.from)?,
            checksum: expand_flag(&copy.checksum)?,
        })
    }

    /// Whether the destination's spelling shows that it is a directory.
    fn is_into_directory(&self) -> bool {
        matches!(self.destination.rsplit_once('/'), Some((_, "" | "."))) || self.destination == "."
    }

    /// Words the step as Docker's histories do, with `files` standing for the sources.
    fn history_text(&self, files: &str) -> String {
        let mut text = format!("{} ", keyword(self.is_add));
        if let Some(owner) = &self.owner {
            text += &format!("--chown={owner} ");
        }
        if let Some(mode) = &self.mode {
            text += &format!("--chmod={mode} ");
        }
        format!("{text}{files} in {} ", self.destination)
    }

    /// Identifies the sources of a `COPY --from` without reading them, by the layers of the image that holds them. The
    /// text is part of a stored cache key, so its form must not change.
    fn sources_by_layers(&self, layers: &[Digest]) -> String {
        let heredocs: Vec<_> = self
            .heredocs
            .iter()
            .map(|heredoc| [&heredoc.name, &heredoc.text])
            .collect();
        json!([layers, self.patterns, heredocs]).to_string()
    }
}

impl Stage<'_> {
    /// Does a `COPY` or `ADD` step, unless the cache has it.
    pub async fn copy(&mut self, copy: &Copy) -> Result<()> {
        let outcome = self.expand_and_copy(copy).await;
        outcome.map_err(|error| error.prefixed(format_args!("{} failed", keyword(copy.is_add))))
    }

    async fn expand_and_copy(&mut self, copy: &Copy) -> Result<()> {
        let copy = ExpandedCopy::new(copy, &self.args.expander_for_step(&self.config.env))?;
        match &copy.from {
            Some(name) => self.copy_from_image(&copy, name).await,
            None => self.copy_from_context(&copy).await,
        }
    }

    async fn copy_from_context(&mut self, copy: &ExpandedCopy) -> Result<()> {
        let checksum = copy.checksum.as_deref().map(str::parse).transpose()?;
        let mut sources = Vec::new();
        for pattern in &copy.patterns {
            if is_remote(pattern) {
                sources.push(self.download(copy, pattern, checksum.as_ref()).await?);
            } else {
                sources.extend(self.select_in_context(copy, pattern)?);
            }
        }
        self.copy_sources(copy, sources).await
    }

    /// Does a `COPY --from=name`. Reading the files of another image takes a VM, so the step is cached under a second
    /// key too, which goes by that image's layers and is tried first.
    async fn copy_from_image(&mut self, copy: &ExpandedCopy, name: &str) -> Result<()> {
        let image = self
            .resolve_from_flag(name)
            .await
            .map_err(|error| error.prefixed(format_args!("invalid from flag value {name}")))?;
        let by_layers = self.nop(&copy.history_text(&copy.sources_by_layers(&image.layers)));
        if self.try_cache(&by_layers).await? {
            return Ok(());
        }
        let key_by_layers = self.cache_key(&by_layers);
        let matches = FileOps::new(&self.build.services)
            .read_sources(&image.layers, copy.patterns.clone())
            .await?;
        // Each match is in a numbered directory of its own.
        let sources = Source::select(&Arc::new(matches), "*/*", CopyMode::KeepOwners)?;
        self.copy_sources(copy, sources).await?;
        if let Some(id) = self.current_id() {
            self.build.cache.insert(&key_by_layers, id)?;
        }
        Ok(())
    }

    /// Finds what the value of `--from` means: an earlier stage by its number or its name, or else an image.
    async fn resolve_from_flag(&self, name: &str) -> Result<PinnedImage> {
        if let Ok(number) = name.parse::<usize>() {
            return match self.earlier.get(number) {
                Some(stage) => Ok(stage.result.clone()),
                None => Err(Error::invalid("no earlier stage has that number")),
            };
        }
        if self.name == Some(name.to_lowercase()) {
            return Err(Error::invalid("refers to current build stage"));
        }
        self.build.resolve_base(name, None, self.earlier).await
    }

    async fn download(
        &self,
        copy: &ExpandedCopy,
        url: &str,
        checksum: Option<&Digest>,
    ) -> Result<Source> {
        if !copy.is_add {
            return Err(Error::invalid("source can't be a URL for COPY"));
        }
        let fetched = fetch(&self.build.services.store, &self.build.policy, url).await?;
        if let Some(wanted) = checksum
            && *wanted != fetched.digest
        {
            return Err(Error::Invalid(format!(
                "digest mismatch: the download has {}, not {wanted}",
                fetched.digest
            )));
        }
        if copy.is_into_directory() && fetched.name.is_none() {
            return Err(Error::Invalid(format!(
                "cannot determine filename for source {url}"
            )));
        }
        Source::single_file(BuildContext::from_download(fetched))
    }

    fn select_in_context(&self, copy: &ExpandedCopy, pattern: &str) -> Result<Vec<Source>> {
        if copy.checksum.is_some() {
            return Err(Error::invalid("--checksum is for URLs only"));
        }
        if bulkhead_tar::clean(Path::new(pattern)).is_err() {
            return Err(Error::Invalid(format!(
                "forbidden path outside the build context: {pattern}"
            )));
        }
        let mode = if copy.is_add {
            CopyMode::UnpackArchives
        } else {
            CopyMode::Plain
        };
        Source::select(&self.build.context, pattern, mode)
    }

    /// Puts `sources` and the step's heredocs into the image, unless the cache has the step with the same contents.
    async fn copy_sources(&mut self, copy: &ExpandedCopy, mut sources: Vec<Source>) -> Result<()> {
        for HeredocFile { name, text } in &copy.heredocs {
            let context = BuildContext::from_heredoc(&self.build.services.store, name, text)?;
            sources.push(Source::single_file(context)?);
        }
        if sources.is_empty() {
            return Err(Error::invalid("no source files were specified"));
        }
        if sources.len() > 1 && !copy.is_into_directory() {
            return Err(Error::Invalid(format!(
                "When using {} with more than one source file, \
                 the destination must be a directory and end with a /",
                keyword(copy.is_add)
            )));
        }
        // The sources move to the thread that hashes them, and come back from it.
        let (summary, sources) =
            on_blocking_thread(move || Ok((content_summary(&sources)?, sources))).await?;
        let created_by = self.nop(&copy.history_text(&summary));
        if self.try_cache(&created_by).await? {
            return Ok(());
        }
        let mut destination = absolute_path(&self.config, &copy.destination);
        if copy.is_into_directory() {
            destination.push('/');
        }
        let placement = Placement {
            destination,
            owner: copy.owner.clone(),
            mode: copy.mode.as_deref().map(parse_mode).transpose()?,
            sources: sources.iter().map(Source::kind).collect(),
        };
        let layer = self
            .file_ops
            .make_layer(&mut self.disk, &self.current.layers, placement, sources)
            .await?;
        self.commit(&created_by, layer)
    }

    /// Ends a `WORKDIR` step, which creates the directory if the image lacks it. `text` is the instruction as the
    /// history shows it.
    pub async fn create_working_directory(&mut self, text: &str) -> Result<()> {
        let created_by = self.nop(text);
        if self.try_cache(&created_by).await? {
            return Ok(());
        }
        let placement = Placement {
            destination: self.config.working_dir.clone(),
            owner: None,
            mode: None,
            sources: Vec::new(),
        };
        let layer = self
            .file_ops
            .make_layer(&mut self.disk, &self.current.layers, placement, Vec::new())
            .await?;
        self.commit(&created_by, layer)
    }
}

/// Whether a source is a URL or a Git repository. Without a colon, `github.com/…` is a path in the context.
fn is_remote(pattern: &str) -> bool {
    is_url(pattern) || (is_git(pattern) && pattern.contains(':'))
}

fn parse_mode(text: &str) -> Result<u32> {
    match u32::from_str_radix(text, 8) {
        Ok(mode) if mode <= S_IALLUGO => Ok(mode),
        _ => Err(Error::Invalid(format!(
            "--chmod takes an octal mode from 0 to 7777, not {text:?}"
        ))),
    }
}
