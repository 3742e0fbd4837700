//! Layers, as they arrived or as they were pushed. They are the truth; the root disks are a cache built from them.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write as _};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bulkhead_vmm::disk;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::mpsc;

use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};
use crate::store::{Store, Table, Write};
use crate::{compression, lock};

/// No image's disk could hold a larger layer, so whoever sends one is only filling ours.
pub fn check_size(bytes: u64) -> Result<()> {
    if bytes > disk::SIZE {
        return Err(Error::Invalid(format!(
            "a layer is over the limit of {} bytes",
            disk::SIZE
        )));
    }
    Ok(())
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Layer {
    /// The digest of the file, which may be compressed.
    blob: Digest,
    /// The length of its tar.
    pub size: u64,
}

/// Layers by diff id: the digest of the plain tar, which we have computed ourselves.
pub struct Layers {
    store: Arc<Store>,
    directory: PathBuf,
    known: Mutex<HashMap<Digest, Layer>>,
}

/// A layer's tar, which gives an error in place of its end unless it has the right digest.
pub struct Tar {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    hasher: Hasher,
    diff_id: Digest,
}

/// A file on its way into the store, hashed as it is written. It is deleted if dropped.
pub struct LayerWriter {
    file: BufWriter<NamedTempFile>,
    hasher: Hasher,
}

impl LayerWriter {
    pub fn new(directory: &Path) -> Result<Self> {
        let file = NamedTempFile::new_in(directory).context("create a file for the layer")?;
        Ok(Self {
            file: BufWriter::with_capacity(64 << 10, file),
            hasher: Hasher::default(),
        })
    }

    pub fn append(&mut self, chunk: &[u8]) -> Result<()> {
        check_size(self.hasher.length + chunk.len() as u64)?;
        self.write_all(chunk).context("write the layer")
    }

    /// The file, its digest and its length.
    pub(super) fn finish(self) -> Result<(TempPath, Digest, u64)> {
        let file = self
            .file
            .into_inner()
            .map_err(io::IntoInnerError::into_error)
            .context("write the layer")?;
        let length = self.hasher.length;
        Ok((file.into_temp_path(), self.hasher.finish(), length))
    }
}

impl io::Write for LayerWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Tar {
    fn new(file: File, diff_id: &Digest) -> Self {
        Self {
            chunks: compression::chunks(file),
            hasher: Hasher::default(),
            diff_id: diff_id.clone(),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(chunk) = self.chunks.recv().await {
            let chunk = chunk.context(format_args!("decompress layer {}", self.diff_id))?;
            self.hasher.update(&chunk);
            return check_size(self.hasher.length).map(|()| Some(chunk));
        }
        let found = std::mem::take(&mut self.hasher).finish();
        if found == self.diff_id {
            return Ok(None);
        }
        Err(Error::Internal(format!(
            "layer verification failed: its diff id is {found}, not {}",
            self.diff_id
        )))
    }

    async fn verified_length(mut self) -> Result<u64> {
        let mut length = 0;
        while let Some(chunk) = self.next().await? {
            length += chunk.len() as u64;
        }
        Ok(length)
    }
}

impl Layers {
    pub fn load(store: Arc<Store>) -> Result<Self> {
        let known = store
            .load(Table::Layers)?
            .into_iter()
            .map(|(key, layer)| Ok((key.parse()?, layer)))
            .collect::<Result<_>>()?;
        Ok(Self {
            directory: store.directory("blobs")?,
            known: Mutex::new(known),
            store,
        })
    }

    fn path(&self, layer: &Layer) -> PathBuf {
        self.directory.join(layer.blob.id().as_str())
    }

    pub fn get(&self, diff_id: &Digest) -> Option<Layer> {
        lock(&self.known).get(diff_id).cloned()
    }

    pub fn has(&self, diff_id: &Digest) -> bool {
        self.get(diff_id)
            .is_some_and(|layer| self.path(&layer).exists())
    }

    pub fn writer(&self) -> Result<LayerWriter> {
        LayerWriter::new(&self.store.partial()?)
    }

    /// Keeps `file`, whose digest is `blob`, if it holds the layer `diff_id`.
    pub async fn add(&self, file: TempPath, blob: Digest, diff_id: &Digest) -> Result<()> {
        let tar = Tar::new(File::open(&file).context("open the layer")?, diff_id);
        let size = tar.verified_length().await?;
        self.keep(file, diff_id, Layer { blob, size })
    }

    /// Keeps a tar that we have hashed ourselves, unless we have that layer.
    pub fn add_plain(&self, file: TempPath, diff_id: &Digest, size: u64) -> Result<()> {
        if self.has(diff_id) {
            return Ok(());
        }
        self.keep(
            file,
            diff_id,
            Layer {
                blob: diff_id.clone(),
                size,
            },
        )
    }

    fn keep(&self, file: TempPath, diff_id: &Digest, layer: Layer) -> Result<()> {
        tokio::task::block_in_place(|| File::open(&file)?.sync_all())
            .context("write the layer to disk")?;
        let (mut known, path) = (lock(&self.known), self.path(&layer));
        file.persist(&path).context("store the layer")?;
        // The record must not outlast a loss of power that the file's name does not.
        tokio::task::block_in_place(|| File::open(&self.directory)?.sync_all())
            .context("store the layer")?;
        self.store
            .commit([Write::put(Table::Layers, diff_id, &layer)?])?;
        let replaced = known
            .insert(diff_id.clone(), layer)
            .map(|old| self.path(&old));
        let _ = replaced.filter(|old| *old != path).map(fs::remove_file);
        Ok(())
    }

    /// Under the lock, because the file may be replaced by another with the same tar in it.
    fn open_blob(&self, diff_id: &Digest) -> Result<(File, Layer)> {
        let missing =
            || Error::Internal(format!("layer {diff_id} is missing; pull the image again"));
        let known = lock(&self.known);
        let layer = known.get(diff_id).ok_or_else(missing)?;
        match File::open(self.path(layer)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing()),
            file => Ok((
                file.context(format_args!("open layer {diff_id}"))?,
                layer.clone(),
            )),
        }
    }

    pub fn open(&self, diff_id: &Digest) -> Result<Tar> {
        Ok(Tar::new(self.open_blob(diff_id)?.0, diff_id))
    }

    /// The layer in gzip, which every registry takes, and that file's digest. It replaces a file in any other form,
    /// so a layer is compressed once and has the same digest in every push.
    pub async fn gzipped(&self, diff_id: &Digest) -> Result<(File, Digest)> {
        let (file, Layer { blob, size }) = self.open_blob(diff_id)?;
        if compression::is_gzip(&file) {
            return Ok((file, blob));
        }
        let mut tar = Tar::new(file, diff_id);
        let mut encoder = GzEncoder::new(self.writer()?, Compression::default());
        while let Some(chunk) = tar.next().await? {
            let compress = move || encoder.write_all(&chunk).map(|()| encoder);
            encoder = tokio::task::spawn_blocking(compress)
                .await
                .context("compress the layer")?
                .context("write the layer")?;
        }
        let (path, blob, _) = encoder.finish().context("write the layer")?.finish()?;
        let file = File::open(&path).context("open the layer")?;
        self.keep(
            path,
            diff_id,
            Layer {
                blob: blob.clone(),
                size,
            },
        )?;
        Ok((file, blob))
    }

    /// Reads a layer through. One that has rotted on disk is dropped, so that the next pull fetches it.
    pub async fn check(&self, diff_id: &Digest) -> Result<()> {
        self.open(diff_id)?
            .verified_length()
            .await
            .map(drop)
            .map_err(|error| {
                let _ = self
                    .get(diff_id)
                    .map(|layer| fs::remove_file(self.path(&layer)));
                error.prefixed(
                    "a stored layer was corrupt, and has been dropped; pull the image again",
                )
            })
    }

    /// Deletes all other layers, and returns their diff ids and sizes.
    pub fn keep_only(&self, wanted: &HashSet<Digest>) -> Result<Vec<(Digest, u64)>> {
        let mut known = lock(&self.known);
        let unwanted: Vec<_> = known
            .iter()
            .filter(|(diff_id, _)| !wanted.contains(diff_id))
            .map(|(diff_id, layer)| (diff_id.clone(), layer.size))
            .collect();
        self.store.commit(
            unwanted
                .iter()
                .map(|(diff_id, _)| Write::delete(Table::Layers, diff_id)),
        )?;
        known.retain(|diff_id, _| wanted.contains(diff_id));
        sweep(
            &self.directory,
            &known.values().map(|layer| self.path(layer)).collect(),
        )?;
        Ok(unwanted)
    }
}

/// Deletes the files in `directory` that are not `wanted`.
pub fn sweep(directory: &Path, wanted: &HashSet<PathBuf>) -> Result<()> {
    let sweep = || -> io::Result<()> {
        for entry in fs::read_dir(directory)? {
            Some(entry?.path())
                .filter(|path| !wanted.contains(path))
                .map_or(Ok(()), fs::remove_file)?;
        }
        Ok(())
    };
    sweep().context(format_args!("clean {}", directory.display()))
}
