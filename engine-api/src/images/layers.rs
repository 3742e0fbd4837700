//! Layers as registries served them. They are the truth; the root disks are a cache built from them.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::sync::mpsc;

use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};
use crate::store::{Store, Table, Write};
use crate::{compression, lock};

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

impl Tar {
    fn open(path: &Path, diff_id: &Digest) -> Result<Self> {
        let file = File::open(path).context(format_args!("open layer {diff_id}"))?;
        Ok(Self {
            chunks: compression::chunks(file),
            hasher: Hasher::default(),
            diff_id: diff_id.clone(),
        })
    }

    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(chunk) = self.chunks.recv().await {
            let chunk = chunk.context(format_args!("decompress layer {}", self.diff_id))?;
            self.hasher.update(&chunk);
            return Ok(Some(chunk));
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

    /// Keeps `file`, whose digest is `blob`, if it holds the layer `diff_id`.
    pub async fn add(&self, file: NamedTempFile, blob: Digest, diff_id: &Digest) -> Result<()> {
        let layer = Layer {
            blob,
            size: Tar::open(file.path(), diff_id)?.verified_length().await?,
        };
        tokio::task::block_in_place(|| file.as_file().sync_all())
            .context("write the layer to disk")?;
        let mut known = lock(&self.known);
        file.persist(self.path(&layer)).context("store the layer")?;
        self.store
            .commit([Write::put(Table::Layers, diff_id, &layer)?])?;
        known.insert(diff_id.clone(), layer);
        Ok(())
    }

    pub fn open(&self, diff_id: &Digest) -> Result<Tar> {
        let layer = self.get(diff_id).filter(|layer| self.path(layer).exists());
        let layer = layer.ok_or_else(|| {
            Error::Internal(format!("layer {diff_id} is missing; pull the image again"))
        })?;
        Tar::open(&self.path(&layer), diff_id)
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

    /// Deletes all other layers, and returns their diff ids.
    pub fn keep_only(&self, wanted: &HashSet<Digest>) -> Result<Vec<Digest>> {
        let mut known = lock(&self.known);
        let unwanted: Vec<_> = known
            .keys()
            .filter(|diff_id| !wanted.contains(diff_id))
            .cloned()
            .collect();
        self.store.commit(
            unwanted
                .iter()
                .map(|diff_id| Write::delete(Table::Layers, diff_id)),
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
