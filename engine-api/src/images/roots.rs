//! The disks that hold images' files. A builder VM makes one delta for each layer; the host never unpacks one.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_protocol::Request;
use bulkhead_vmm::client::Connection;
use bulkhead_vmm::disk::{BlankDisk, BuildId, Purpose, is_intact, lineage};
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::layers::{Layers, Tar, sweep};
use super::{BuilderVm, BuilderVms};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::keyed_mutex::KeyedMutex;
use crate::store::{self, Store, create_private_directory};

/// A tar with no entries. Applying it makes the root directory, which even an image with no layers needs.
const NO_LAYER: Option<&Digest> = None;
/// The time of modification of a delta that is known to be whole. Any write changes it, so no start has to read an
/// untouched image through.
const UNTOUCHED: SystemTime = UNIX_EPOCH;

pub struct Roots {
    host: Arc<Host>,
    directory: PathBuf,
    partial: PathBuf,
    building: KeyedMutex<Digest>,
    builders: Arc<dyn BuilderVms>,
}

/// The name of the empty file system at the bottom of every stack.
fn bottom() -> Digest {
    Digest::of(b"empty ext4")
}

/// Names a delta by all the layers up to it, so that a hostile layer taints only its descendants.
fn chain(below: &Digest, diff_id: Option<&Digest>) -> Digest {
    Digest::of(
        format!(
            "{below} {}",
            diff_id.map(Digest::to_string).unwrap_or_default()
        )
        .as_bytes(),
    )
}

/// The names of the deltas that hold these layers, bottom first.
fn names(diff_ids: &[Digest]) -> impl Iterator<Item = Digest> {
    let mut layers = diff_ids
        .iter()
        .map(Some)
        .chain(diff_ids.is_empty().then_some(NO_LAYER));
    std::iter::successors(Some(bottom()), move |below| {
        Some(chain(below, layers.next()?))
    })
}

fn is_whole(delta: &File) -> bool {
    if delta
        .metadata()
        .and_then(|found| found.modified())
        .is_ok_and(|time| time == UNTOUCHED)
    {
        return true;
    }
    let is_whole = block_in_place(|| is_intact(delta));
    if is_whole {
        let _ = delta.set_modified(UNTOUCHED);
    } else {
        tracing::warn!("an image's disk is damaged, and will be rebuilt");
    }
    is_whole
}

impl Roots {
    pub fn new(store: &Store, host: Arc<Host>, builders: Arc<dyn BuilderVms>) -> Result<Self> {
        Ok(Self {
            host,
            directory: store.directory("roots")?,
            partial: store.partial()?,
            building: KeyedMutex::default(),
            builders,
        })
    }

    fn path(&self, name: &Digest) -> PathBuf {
        self.directory.join(name.id().as_str())
    }

    /// A stack with only the empty file system.
    pub async fn stack<'a>(&'a self, layers: &'a Layers) -> Result<Stack<'a>> {
        let mut stack = Stack {
            roots: self,
            layers,
            name: bottom(),
            top: BuildId::default(),
            deltas: Vec::new(),
            builder: None,
        };
        let _turn = self.building.lock(&stack.name).await;
        if !stack.take_cached() {
            let delta = stack.new_delta()?;
            let format = || {
                BlankDisk::format(&self.host.mke2fs, Purpose::Image)?.write_delta(delta.reopen()?)
            };
            block_in_place(format).context("make an empty file system")?;
            stack.keep(delta)?;
        }
        Ok(stack)
    }

    /// Reads the deltas of these layers through, deletes those that have rotted, and says whether there were any.
    pub fn drop_damaged(&self, diff_ids: &[Digest]) -> bool {
        let is_damaged = |path: &PathBuf| File::open(path).is_ok_and(|delta| !is_intact(&delta));
        let damaged = names(diff_ids)
            .map(|name| self.path(&name))
            .filter(is_damaged);
        block_in_place(|| damaged.filter(|path| fs::remove_file(path).is_ok()).count()) > 0
    }

    /// Deletes every delta that none of these layer lists needs.
    pub fn keep_only<'a>(&self, wanted: impl Iterator<Item = &'a [Digest]>) -> Result<()> {
        let paths: HashSet<_> = wanted
            .flat_map(names)
            .chain([bottom()])
            .map(|name| self.path(&name))
            .collect();
        create_private_directory(&self.directory).and_then(|()| sweep(&self.directory, &paths))
    }
}

/// An image's disk, on its way up from the bottom. Its builder serves no other chain, and ends when this is dropped.
pub struct Stack<'a> {
    roots: &'a Roots,
    layers: &'a Layers,
    name: Digest,
    top: BuildId,
    deltas: Vec<File>,
    builder: Option<Box<dyn BuilderVm>>,
}

impl Stack<'_> {
    /// Adds the next layer, building its delta unless the cache has it. `progress` hears the bytes unpacked so far.
    pub async fn push(&mut self, diff_id: &Digest, progress: impl FnMut(u64)) -> Result<()> {
        self.extend(Some(diff_id), progress).await
    }

    /// The deltas, bottom first and open read-only.
    pub async fn finish(mut self) -> Result<Vec<File>> {
        if self.name == bottom() {
            self.extend(NO_LAYER, |_| ()).await?;
        }
        self.dismiss_builder().await;
        Ok(self.deltas)
    }

    /// The deltas so far.
    pub fn deltas(&self) -> Result<Vec<File>> {
        self.deltas
            .iter()
            .map(File::try_clone)
            .collect::<std::io::Result<_>>()
            .context("open the image's disk")
    }

    pub fn has_builder(&self) -> bool {
        self.builder.is_some()
    }

    async fn extend(&mut self, diff_id: Option<&Digest>, progress: impl FnMut(u64)) -> Result<()> {
        self.name = chain(&self.name, diff_id);
        let _turn = self.roots.building.lock(&self.name).await;
        if self.take_cached() {
            return Ok(());
        }
        let Err(error) = self.build(diff_id, progress).await else {
            return Ok(());
        };
        self.dismiss_builder().await;
        let Some(diff_id) = diff_id else {
            return Err(error);
        };
        // What looked like a bad tar may be a bad disk.
        self.layers.check(diff_id).await?;
        Err(Error::Internal(format!(
            "failed to register layer {diff_id} in the builder VM: {error}"
        )))
    }

    async fn dismiss_builder(&mut self) {
        if let Some(builder) = self.builder.take() {
            builder.runner().discard().await;
        }
    }

    /// A delta that is damaged, or that was made on another build of its parent, counts as absent.
    fn take_cached(&mut self) -> bool {
        let Ok(delta) = File::open(self.roots.path(&self.name)) else {
            return false;
        };
        let Some(found) = lineage(&delta)
            .ok()
            .filter(|found| found.parent == self.top && is_whole(&delta))
        else {
            return false;
        };
        self.top = found.id;
        self.deltas.push(delta);
        true
    }

    fn new_delta(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(&self.roots.partial).context("create a file for the image's disk")
    }

    fn keep(&mut self, delta: NamedTempFile) -> Result<()> {
        // It is a cache, so the user may have deleted it.
        create_private_directory(&self.roots.directory)?;
        let _ = delta.as_file().set_modified(UNTOUCHED);
        delta
            .persist(self.roots.path(&self.name))
            .context("store the image's disk")?;
        self.take_cached()
            .then_some(())
            .ok_or_else(|| Error::Internal("the builder left a damaged disk".to_owned()))
    }

    async fn build(&mut self, diff_id: Option<&Digest>, progress: impl FnMut(u64)) -> Result<()> {
        let tar = diff_id
            .map(|diff_id| self.layers.open(diff_id))
            .transpose()?;
        let delta = self.new_delta()?;
        let below = self.deltas()?;
        let builder = match self.builder.take() {
            Some(builder) => builder,
            None => self.roots.builders.start().await?,
        };
        let runner = self.builder.insert(builder).runner();
        runner
            .open_layer(delta.reopen().context("open the image's disk")?, below)
            .await?;
        let ((), connection) = runner.ask(&Request::ApplyLayer).await?;
        // The guest knows only that a write failed. Asked now, while the delta still takes its room.
        apply(connection, tar, progress)
            .await
            .map_err(|error| store::blame_full_disk(&self.roots.partial, error))?;
        runner.seal_layer().await?;
        self.keep(delta)
    }
}

/// The guest may give up early, and then its reply says why. Its word that all went well counts only once the whole
/// tar has been read and found to have its digest.
async fn apply(
    mut connection: Connection,
    mut tar: Option<Tar>,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    let send = async {
        let mut sent = 0;
        while let Some(tar) = &mut tar
            && let Some(chunk) = tar.next().await?
        {
            let _ = connection.writer.data(&chunk).await;
            sent += chunk.len() as u64;
            progress(sent);
        }
        let _ = connection.writer.end().await;
        Ok(())
    };
    let reply = async { connection.reader.reply::<()>().await.map_err(Error::from) };
    tokio::try_join!(send, reply).map(drop)
}
