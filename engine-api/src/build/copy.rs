//! `COPY`, `ADD` and `WORKDIR`, the steps that write files without running a command. The host selects and hashes the
//! files, and a VM puts them in place (`file_ops.rs`).

use std::path::Path;
use std::sync::Arc;

use bulkhead_dockerfile::{Copy, Expander};
use bulkhead_protocol::Placement;
use bulkhead_tar::has_wildcard;
use serde_json::json;

use super::bases::{Origin, PinnedImage};
use super::configure::absolute_path;
use super::context::BuildContext;
use super::fetch::{fetch, is_git, is_url};
use super::file_ops::FileOps;
use super::git::GitSource;
use super::selection::{Selection, fixed_prefix, split_at_pivot};
use super::source::{CopyMode, Source, content_summary};
use super::stage::Stage;
use super::{ContextSource, on_blocking_thread};
use crate::digest::Digest;
use crate::error::{Error, Result};

/// The largest mode that `--chmod` takes: every permission, with the set-user-ID, set-group-ID and sticky bits.
const S_IALLUGO: u32 = 0o7777;

/// A `COPY` or `ADD` whose variables have been expanded. A flag that expands to nothing counts as not given.
#[derive(Default)]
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
    excludes: Vec<String>,
    keeps_parents: bool,
    keeps_git_directory: bool,
    unpacks: Option<bool>,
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
        let mut excludes = Vec::new();
        for word in &copy.excludes {
            excludes.push(expander.word(word)?);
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
            excludes,
            keeps_parents: copy.keeps_parents,
            keeps_git_directory: copy.keeps_git_directory,
            unpacks: copy.unpacks,
        })
    }

    /// Returns what one source of a `COPY --parents` matches in `files`.
    fn select_with_parents(
        &self,
        files: &Arc<BuildContext>,
        pattern: &str,
        mode: CopyMode,
    ) -> Result<Vec<Source>> {
        let (directory, within) = split_at_pivot(pattern);
        if !has_wildcard(pattern) {
            Source::at(files, &directory.join(&within), mode)?;
        }
        let selection = Selection {
            includes: vec![within],
            excludes: self.excludes.clone(),
        };
        let directories = Source::select(files, &directory.to_string_lossy(), mode)?;
        let narrow = |source: Source| source.narrowed(selection.clone());
        Ok(directories.into_iter().filter_map(narrow).collect())
    }

    fn without_excluded(&self, sources: Vec<Source>) -> Vec<Source> {
        let selection = Selection {
            includes: Vec::new(),
            excludes: self.excludes.clone(),
        };
        let narrow = |source: Source| source.narrowed(selection.clone());
        sources.into_iter().filter_map(narrow).collect()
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
        let mut text = json!([layers, self.patterns, heredocs]).to_string();
        if self.keeps_parents || !self.excludes.is_empty() {
            text += &json!([self.keeps_parents, self.excludes]).to_string();
        }
        text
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
        match self.resolve_from(copy.from.as_deref()).await? {
            Origin::Image(image) => self.copy_from_image(&copy, &image).await,
            Origin::Context(context) => self.copy_from_context(&copy, context).await,
        }
    }

    /// Fills a stage whose `FROM` names a context.
    pub async fn copy_whole_context(&mut self, context: &ContextSource) -> Result<()> {
        let copy = ExpandedCopy {
            patterns: vec![".".to_owned()],
            destination: "/".to_owned(),
            ..ExpandedCopy::default()
        };
        self.copy_from_context(&copy, context).await
    }

    async fn copy_from_context(
        &mut self,
        copy: &ExpandedCopy,
        context: &ContextSource,
    ) -> Result<()> {
        let mut local = copy.patterns.clone();
        local.retain(|pattern| !is_remote(pattern));
        let files = match local[..] {
            [] => None,
            _ => Some(self.build.files(context, &local).await?),
        };
        let mut sources = Vec::new();
        for pattern in &copy.patterns {
            match &files {
                Some(files) if !is_remote(pattern) => {
                    sources.extend(self.select_in_context(copy, files, pattern)?);
                }
                _ => {
                    sources.extend(copy.without_excluded(vec![self.download(copy, pattern).await?]))
                }
            }
        }
        self.copy_sources(copy, sources).await
    }

    /// Does a `COPY --from` of a stage or an image. Reading its files takes a VM, so the step is cached under further
    /// keys too, which go by that image's layers and are tried first.
    async fn copy_from_image(&mut self, copy: &ExpandedCopy, image: &PinnedImage) -> Result<()> {
        let by_layers = self.nop(&copy.history_text(&copy.sources_by_layers(&image.layers)));
        if self.try_cache(&by_layers).await? {
            return Ok(());
        }
        let keys = self.cache_keys(&by_layers);
        let before = self.current_id().cloned();
        let sources = self.read_from_image(copy, image).await?;
        self.copy_sources(copy, sources).await?;
        // A step whose wildcards match nothing makes no image.
        if let Some(id) = self.current_id().filter(|id| Some(*id) != before.as_ref()) {
            self.build.cache.insert(&keys, id)?;
        }
        Ok(())
    }

    async fn read_from_image(
        &self,
        copy: &ExpandedCopy,
        image: &PinnedImage,
    ) -> Result<Vec<Source>> {
        let mode = CopyMode::KeepOwners;
        if !copy.keeps_parents {
            let matches = FileOps::new(&self.build.services)
                .read_sources(&image.layers, copy.patterns.clone())
                .await?;
            // Each match is in a numbered directory of its own.
            let sources = Source::select(&Arc::new(matches), "*/*", mode)?;
            return Ok(copy.without_excluded(sources));
        }
        let paths = copy.patterns.iter().map(|pattern| fixed_prefix(pattern));
        let files = self.build.read_trees(image, paths.collect()).await?;
        let mut sources = Vec::new();
        for pattern in &copy.patterns {
            sources.extend(copy.select_with_parents(&files, pattern, mode)?);
        }
        Ok(sources)
    }

    async fn download(&self, copy: &ExpandedCopy, url: &str) -> Result<Source> {
        if !copy.is_add {
            return Err(Error::invalid("source can't be a URL for COPY"));
        }
        if self.build.is_buildkit()
            && let Some(mut repository) = GitSource::parse(url)?
        {
            repository.keeps_git_directory = copy.keeps_git_directory;
            repository.checksum = copy.checksum.clone().unwrap_or_default();
            let files = self.build.clone_repository(&repository).await?;
            return Source::at(&files, "".as_ref(), CopyMode::Plain);
        }
        let checksum: Option<Digest> = copy.checksum.as_deref().map(str::parse).transpose()?;
        let fetched = fetch(&self.build.services.store, &self.build.policy(), url).await?;
        if let Some(wanted) = checksum
            && wanted != fetched.digest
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
        let mode = match copy.unpacks {
            Some(true) => CopyMode::UnpackArchives,
            _ => CopyMode::Plain,
        };
        Source::single_file(BuildContext::from_download(fetched), mode)
    }

    fn select_in_context(
        &self,
        copy: &ExpandedCopy,
        files: &Arc<BuildContext>,
        pattern: &str,
    ) -> Result<Vec<Source>> {
        let is_classic = !self.build.is_buildkit();
        if copy.checksum.is_some() {
            return Err(Error::invalid("--checksum is for URLs only"));
        }
        // For BuildKit, `..` at the context's root stays there.
        if is_classic && bulkhead_tar::clean(Path::new(pattern)).is_err() {
            return Err(Error::Invalid(format!(
                "forbidden path outside the build context: {pattern}"
            )));
        }
        let mode = if copy.unpacks.unwrap_or(copy.is_add) {
            CopyMode::UnpackArchives
        } else {
            CopyMode::Plain
        };
        if copy.keeps_parents {
            return copy.select_with_parents(files, pattern, mode);
        }
        match Source::select(files, pattern, mode) {
            Err(Error::NotFound(_)) if is_classic => Err(Error::Invalid(format!(
                "file not found in build context or excluded by .dockerignore: stat {}: file does not exist",
                bulkhead_tar::rooted(pattern.as_ref()).display()
            ))),
            selected => Ok(copy.without_excluded(selected?)),
        }
    }

    /// Puts `sources` and the step's heredocs into the image, unless the cache has the step with the same contents.
    async fn copy_sources(&mut self, copy: &ExpandedCopy, mut sources: Vec<Source>) -> Result<()> {
        for HeredocFile { name, text } in &copy.heredocs {
            let context = BuildContext::from_heredoc(&self.build.services.store, name, text)?;
            sources.push(Source::single_file(context, CopyMode::Plain)?);
        }
        if self.build.is_buildkit() {
            // A wildcard may match nothing, and several sources make the destination a directory.
            if sources.is_empty() {
                return Ok(());
            }
        } else if sources.is_empty() {
            return Err(Error::invalid("no source files were specified"));
        } else if sources.len() > 1 && !copy.is_into_directory() {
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
        let mut created_by = self.nop(text);
        // BuildKit gives the directory to the stage's user, and the classic builder to root.
        let owner = Some(self.config.user.clone());
        let owner = owner.filter(|user| self.build.is_buildkit() && !user.is_empty());
        if owner.is_some() {
            created_by = created_by.for_buildkit_only();
        }
        if self.try_cache(&created_by).await? {
            return Ok(());
        }
        let placement = Placement {
            destination: self.config.working_dir.clone(),
            owner,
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
