//! The disks that hold images' files, cached in `roots/`.
//!
//! A disk is a stack of deltas: an empty ext4 at the bottom, and then the blocks that each layer wrote. A builder VM
//! makes each delta, so the host never unpacks a layer. Whoever builds or opens a stack must hold a lease on its
//! layers, or the garbage collector (`gc.rs`) may delete its deltas.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_protocol::Request;
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::disk::{BlankDisk, BuildId, Purpose, is_intact, lineage};
use tokio::task::block_in_place;

use super::growing_file::GrowingFile;
use super::layer_reader::LayerReader;
use super::layer_writer::PartialFile;
use super::layers::Layers;
use super::swept_directory::{MarkedFiles, SweptDirectory};
use super::{BuilderVm, BuilderVms};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::keyed_mutex::KeyedMutex;
use crate::store::{self, Store, create_private_directory};

/// Stands for a tar with no entries. Applying it makes the root directory, which even an image with no layers needs.
const NO_LAYER: Option<&Digest> = None;
/// The modification time of a delta that is known to be intact. Any write changes it, so a start need not read an
/// untouched image to its end.
const VERIFIED_MTIME: SystemTime = UNIX_EPOCH;

/// The cache of deltas. Each file is named by its chain id.
pub struct Roots {
    host: Arc<Host>,
    deltas: SweptDirectory,
    /// Where a delta is written until it is whole.
    partial: PathBuf,
    /// Locked by chain id, so that requests for the same delta wait for one build.
    building: KeyedMutex<Digest>,
    builders: Arc<dyn BuilderVms>,
}

/// Returns the chain id of the empty file system at the bottom of every stack.
fn base_chain_id() -> Digest {
    Digest::of(b"empty ext4")
}

/// Names a delta by all the layers up to it, so that a hostile layer taints only its descendants.
fn chain_id(below: &Digest, diff_id: Option<&Digest>) -> Digest {
    let diff_id = diff_id.map(Digest::to_string).unwrap_or_default();
    Digest::of(format!("{below} {diff_id}").as_bytes())
}

/// Returns the chain ids of the deltas that hold these layers, bottom first.
fn chain_ids(diff_ids: &[Digest]) -> Vec<Digest> {
    let mut top = base_chain_id();
    let mut chain = vec![top.clone()];
    if diff_ids.is_empty() {
        chain.push(chain_id(&top, NO_LAYER));
    }
    for diff_id in diff_ids {
        top = chain_id(&top, Some(diff_id));
        chain.push(top.clone());
    }
    chain
}

/// Returns whether a delta is intact, reading it only if it was modified since it was last verified. It blocks.
fn verify(delta: &File) -> bool {
    let mtime = delta.metadata().and_then(|metadata| metadata.modified());
    if mtime.is_ok_and(|mtime| mtime == VERIFIED_MTIME) {
        return true;
    }
    if !is_intact(delta) {
        tracing::warn!("an image's disk is damaged, and will be rebuilt");
        return false;
    }
    mark_verified(delta);
    true
}

/// Sets [`VERIFIED_MTIME`]. If that fails, the delta is merely verified again at its next use.
fn mark_verified(delta: &File) {
    if let Err(error) = delta.set_modified(VERIFIED_MTIME) {
        tracing::debug!("mark an image's disk as verified: {error}");
    }
}

impl Roots {
    pub fn new(store: &Store, host: Arc<Host>, builders: Arc<dyn BuilderVms>) -> Result<Self> {
        Ok(Self {
            host,
            deltas: SweptDirectory::new(block_in_place(|| store.directory("roots"))?),
            partial: block_in_place(|| store.partial())?,
            building: KeyedMutex::default(),
            builders,
        })
    }

    /// Starts a stack that has only the empty file system.
    pub async fn empty_stack<'a>(&'a self, layers: &'a Layers) -> Result<DeltaStack<'a>> {
        let mut stack = DeltaStack {
            roots: self,
            layers,
            chain_id: base_chain_id(),
            top_build: BuildId::default(),
            deltas: Vec::new(),
            builder: None,
        };
        let _building = self.building.lock(&stack.chain_id).await;
        if !stack.push_cached() {
            let (delta, output) = self.create_delta()?;
            let format =
                || BlankDisk::format(&self.host.mke2fs, Purpose::Image)?.write_delta(output);
            block_in_place(format).context("make an empty file system")?;
            stack.push_built(delta)?;
        }
        Ok(stack)
    }

    /// Creates the file for a new delta, and also returns it open for writing.
    fn create_delta(&self) -> Result<(PartialFile, File)> {
        PartialFile::create(&self.partial).context("create a file for the image's disk")
    }

    /// Reads the deltas of these layers to their ends, deletes the damaged ones, and returns whether it deleted any.
    pub fn delete_damaged(&self, diff_ids: &[Digest]) -> bool {
        block_in_place(|| {
            let mut has_deleted = false;
            for chain_id in chain_ids(diff_ids) {
                let path = self.deltas.file(&chain_id);
                if File::open(&path).is_ok_and(|delta| !is_intact(&delta)) {
                    match fs::remove_file(&path) {
                        Ok(()) => has_deleted = true,
                        Err(error) => tracing::warn!("delete {}: {error}", path.display()),
                    }
                }
            }
            has_deleted
        })
    }

    /// Lists the files for `mark`.
    pub fn list_files(&self) -> Result<Vec<PathBuf>> {
        self.deltas.list()
    }

    /// Marks those of `files` that none of the lists of layers `in_use` needs. It does no I/O.
    pub fn mark<'a>(
        &self,
        files: Vec<PathBuf>,
        in_use: impl Iterator<Item = &'a [Digest]>,
    ) -> MarkedFiles<'_> {
        let files_in_use = in_use
            .flat_map(chain_ids)
            .chain([base_chain_id()])
            .map(|chain_id| self.deltas.file(&chain_id))
            .collect();
        self.deltas.mark(files, &files_in_use)
    }
}

/// An image's disk while it is being assembled, layer by layer from the bottom.
pub struct DeltaStack<'a> {
    roots: &'a Roots,
    layers: &'a Layers,
    /// The chain id of the top delta, or of the one that is being added.
    chain_id: Digest,
    /// Which build of the top delta this is. Two builds of one layer differ, and a delta fits only on its own.
    top_build: BuildId,
    deltas: Vec<File>,
    /// Started when a delta is first missing. It serves no other stack, and ends when this is dropped.
    builder: Option<Box<dyn BuilderVm>>,
}

impl DeltaStack<'_> {
    /// Adds the next layer, building its delta unless the cache has it. `progress` gets the bytes unpacked so far.
    pub async fn push(&mut self, diff_id: &Digest, progress: impl FnMut(u64)) -> Result<()> {
        let layers = self.layers;
        let open = || layers.open(diff_id).map(Some);
        let pushed = self.push_delta(Some(diff_id), open, progress).await;
        self.explain(diff_id, pushed).await
    }

    /// Does as [`push`](Self::push), for a layer that is still being downloaded to `blob`. It does not return before
    /// `stored` has, so that a bad download is never mistaken for a bad layer.
    pub async fn push_arriving(
        &mut self,
        diff_id: &Digest,
        blob: GrowingFile,
        stored: impl Future<Output = ()>,
        progress: impl FnMut(u64),
    ) -> Result<()> {
        let open = || Ok(Some(LayerReader::new(blob, diff_id)));
        let pushed = self.push_delta(Some(diff_id), open, progress).await;
        stored.await;
        self.explain(diff_id, pushed).await
    }

    async fn explain(&self, diff_id: &Digest, pushed: Result<()>) -> Result<()> {
        let Err(error) = pushed else {
            return Ok(());
        };
        // What looked like a bad tar may be a file that the host's disk has corrupted.
        self.layers.verify(diff_id).await?;
        Err(Error::Internal(format!(
            "failed to register layer {diff_id} in the builder VM: {error}"
        )))
    }

    /// Ends the builder VM, and returns the deltas, bottom first and open read-only.
    pub async fn finish(mut self) -> Result<Vec<File>> {
        if self.chain_id == base_chain_id() {
            self.push_delta(NO_LAYER, || Ok(None), |_| ()).await?;
        }
        // Dropping the builder ends it, and nothing needs to wait for that.
        Ok(self.deltas)
    }

    /// Returns new descriptors for the deltas so far, bottom first.
    pub fn deltas(&self) -> Result<Vec<File>> {
        self.deltas
            .iter()
            .map(File::try_clone)
            .collect::<io::Result<_>>()
            .context("open the image's disk")
    }

    /// Returns whether a builder VM is running for this stack.
    pub fn has_builder(&self) -> bool {
        self.builder.is_some()
    }

    /// `open` gives the layer's tar, and is called only if the delta has to be built.
    async fn push_delta(
        &mut self,
        diff_id: Option<&Digest>,
        open: impl FnOnce() -> Result<Option<LayerReader>>,
        progress: impl FnMut(u64),
    ) -> Result<()> {
        self.chain_id = chain_id(&self.chain_id, diff_id);
        let _building = self.roots.building.lock(&self.chain_id).await;
        if self.push_cached() {
            return Ok(());
        }
        let built = self.build(open()?, progress).await;
        if built.is_err() {
            self.stop_builder().await;
        }
        built
    }

    async fn stop_builder(&mut self) {
        if let Some(builder) = self.builder.take() {
            builder.runner().discard().await;
        }
    }

    /// Adds the delta for `chain_id` from the cache, and returns whether it was there.
    ///
    /// A delta that is damaged, or that was made on another build of its parent, counts as absent.
    fn push_cached(&mut self) -> bool {
        block_in_place(|| {
            let _reservation = self.roots.deltas.reserve(&self.chain_id);
            if let Ok(delta) = File::open(self.roots.deltas.file(&self.chain_id))
                && let Ok(build) = lineage(&delta)
                && build.parent == self.top_build
                && verify(&delta)
            {
                self.top_build = build.id;
                self.deltas.push(delta);
                return true;
            }
            false
        })
    }

    /// Moves a new delta into the cache under `chain_id`, and adds it.
    fn push_built(&mut self, delta: PartialFile) -> Result<()> {
        let cache = &self.roots.deltas;
        block_in_place(|| {
            // It is a cache, so the user may have deleted it.
            create_private_directory(cache.path())?;
            mark_verified(&delta.open().context("open the image's disk")?);
            delta
                .persist(&cache.file(&self.chain_id))
                .context("store the image's disk")
        })?;
        if !self.push_cached() {
            return Err(Error::Internal(
                "the builder left a damaged disk".to_owned(),
            ));
        }
        Ok(())
    }

    async fn build(&mut self, tar: Option<LayerReader>, progress: impl FnMut(u64)) -> Result<()> {
        let (delta, output) = self.roots.create_delta()?;
        let below = self.deltas()?;
        let builder = match self.builder.take() {
            Some(builder) => builder,
            None => self.roots.builders.start().await?,
        };
        let runner = self.builder.insert(builder).runner();
        runner.open_layer(output, below).await?;
        if let Err(error) = apply_layer(runner, tar, progress).await {
            // The guest knows only that a write failed. The free space is checked now, while the delta takes its room.
            return Err(block_in_place(|| {
                store::blame_full_disk(&self.roots.partial, error)
            }));
        }
        runner.seal_layer().await?;
        self.push_built(delta)
    }
}

/// Sends a layer's tar to the builder's guest, and waits for the guest to have unpacked it.
///
/// The guest's report of success counts only once the whole tar has been read and found to have its digest.
async fn apply_layer(
    runner: &Runner,
    mut tar: Option<LayerReader>,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    let mut input = runner.layer_input().await?;
    let ((), mut connection) = runner.call_init(&Request::ApplyLayer).await?;
    // Failed writes are ignored: they mean that the guest has stopped reading, and its reply says why.
    let send = async {
        let mut sent = 0;
        while let Some(tar) = &mut tar
            && let Some(chunk) = tar.next().await?
        {
            let _ = input.data(&chunk).await;
            sent += chunk.len() as u64;
            progress(sent);
        }
        let _ = input.end().await;
        Ok(())
    };
    let reply = async { connection.reader.reply::<()>().await.map_err(Error::from) };
    tokio::try_join!(send, reply)?;
    Ok(())
}
