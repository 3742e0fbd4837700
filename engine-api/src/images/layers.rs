//! The layers' files in `blobs/`, as they arrived or as they were pushed. The disks in `roots.rs` are only a cache
//! built from these.
//!
//! Whoever adds or reads a layer must hold a lease on it, or the garbage collector (`gc.rs`) may delete it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write as _};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use flate2::Compression;
use flate2::write::GzEncoder;
use tokio::task::{block_in_place, spawn_blocking};

use super::layer_reader::LayerReader;
use super::layer_writer::{HashedFile, LayerWriter, PartialFile};
use super::records::LayerRecord;
use super::reservations::{Reservation, Reservations};
use super::swept_directory::{self, MarkedFiles, SweptDirectory};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::store::{Store, Table, Write};
use crate::{compression, lock};

/// The stored layers, by diff id: the digest of the uncompressed tar, which the daemon has computed itself.
pub struct Layers {
    store: Arc<Store>,
    blobs: SweptDirectory,
    /// A copy of the database's table. It is never locked during I/O.
    records: Mutex<HashMap<Digest, LayerRecord>>,
    /// The diff ids of the layers whose files or records are being opened, replaced or deleted.
    in_progress: Reservations<Digest>,
}

/// A layer's file in gzip, open for reading, with the digest and length of that file.
pub struct GzipBlob {
    pub file: File,
    pub digest: Digest,
    pub size: u64,
}

/// A layer that the garbage collector has deleted.
pub struct DeletedLayer {
    pub diff_id: Digest,
    /// The length of its uncompressed tar.
    pub size: u64,
}

/// Layers and files that are about to be deleted. Dropping this without a call to `sweep` spares them.
pub struct MarkedLayers<'a> {
    layers: &'a Layers,
    diff_ids: Reservation<'a, Digest>,
    files: MarkedFiles<'a>,
}

impl Layers {
    /// Reads the layers' records from the database.
    pub fn load(store: Arc<Store>) -> Result<Self> {
        let records = store.load_with(Table::Layers, |diff_id, record| {
            Ok((diff_id.parse()?, record))
        })?;
        let records = HashMap::from_iter(records);
        Ok(Self {
            blobs: SweptDirectory::new(block_in_place(|| store.directory("blobs"))?),
            records: Mutex::new(records),
            in_progress: Reservations::default(),
            store,
        })
    }

    fn record(&self, diff_id: &Digest) -> Option<LayerRecord> {
        lock(&self.records).get(diff_id).cloned()
    }

    /// Returns the length of a layer's uncompressed tar. It never waits.
    pub fn size(&self, diff_id: &Digest) -> Option<u64> {
        Some(lock(&self.records).get(diff_id)?.size)
    }

    /// Returns whether the layer has a record, after waiting for any sweep that has marked it.
    pub fn is_recorded(&self, diff_id: &Digest) -> bool {
        let _reservation = self.in_progress.reserve(diff_id.clone());
        self.record(diff_id).is_some()
    }

    /// Returns whether the layer has both a record and a file, after waiting for any sweep that has marked it.
    pub fn has(&self, diff_id: &Digest) -> bool {
        let _reservation = self.in_progress.reserve(diff_id.clone());
        self.record(diff_id)
            .is_some_and(|record| block_in_place(|| self.blobs.file(&record.blob).exists()))
    }

    /// Starts a file that can be added once it is whole.
    pub fn writer(&self) -> Result<LayerWriter> {
        block_in_place(|| LayerWriter::new(&self.store.partial()?))
    }

    /// Stores a file that may be compressed, once it is verified to hold the layer `diff_id`.
    pub async fn add(&self, blob: HashedFile, diff_id: &Digest) -> Result<()> {
        let file = blob.file.open().context("open the layer")?;
        let size = LayerReader::new(file, diff_id).verify().await?;
        self.add_verified(blob, diff_id, size).await
    }

    /// Stores a file that the caller has found to hold the layer `diff_id`, as a tar of `size` bytes.
    pub async fn add_verified(&self, blob: HashedFile, diff_id: &Digest, size: u64) -> Result<()> {
        // The sync in `put` would hold up whatever else the caller's task does meanwhile.
        let file = blob.file.open().context("open the layer")?;
        let synced = spawn_blocking(move || file.sync_all()).await;
        synced
            .unwrap_or_else(|error| Err(error.into()))
            .context("write the layer to disk")?;
        let record = LayerRecord {
            blob: blob.digest,
            size,
        };
        self.put(diff_id, blob.file, record)
    }

    /// Stores an uncompressed tar, whose digest is therefore its diff id, unless that layer is already here.
    pub fn add_uncompressed(&self, tar: HashedFile) -> Result<()> {
        if self.has(&tar.digest) {
            return Ok(());
        }
        let record = LayerRecord {
            blob: tar.digest.clone(),
            size: tar.size,
        };
        self.put(&tar.digest, tar.file, record)
    }

    /// Makes `file` the layer's file, durably, and deletes any other that the layer had.
    fn put(&self, diff_id: &Digest, file: PartialFile, record: LayerRecord) -> Result<()> {
        block_in_place(|| {
            file.open()
                .and_then(|file| file.sync_all())
                .context("write the layer to disk")?;
            let _layer = self.in_progress.reserve(diff_id.clone());
            // Until the record is there, a sweep would take the file for one that a crash left behind.
            let _file = self.blobs.reserve(&record.blob);
            file.persist(&self.blobs.file(&record.blob))
                .context("store the layer")?;
            // The record must not survive a loss of power that the file's name does not.
            File::open(self.blobs.path())
                .and_then(|directory| directory.sync_all())
                .context("store the layer")?;
            self.store
                .commit([Write::put(Table::Layers, diff_id, &record)?])?;
            let replaced = lock(&self.records).insert(diff_id.clone(), record.clone());
            if let Some(replaced) = replaced
                && replaced.blob != record.blob
            {
                self.delete_file(&replaced);
            }
            Ok(())
        })
    }

    fn delete_file(&self, record: &LayerRecord) {
        let path = self.blobs.file(&record.blob);
        if let Err(error) = block_in_place(|| swept_directory::delete(&path)) {
            tracing::warn!("delete {}: {error}", path.display());
        }
    }

    fn open_file(&self, diff_id: &Digest) -> Result<(File, LayerRecord)> {
        let missing =
            || Error::Internal(format!("layer {diff_id} is missing; pull the image again"));
        // Otherwise a push could replace the file with its gzip between the lookup and the open.
        let _reservation = self.in_progress.reserve(diff_id.clone());
        let record = self.record(diff_id).ok_or_else(missing)?;
        match block_in_place(|| File::open(self.blobs.file(&record.blob))) {
            Ok(file) => Ok((file, record)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing()),
            Err(error) => Err(error).context(format_args!("open layer {diff_id}")),
        }
    }

    /// Opens a layer as an uncompressed tar.
    pub fn open(&self, diff_id: &Digest) -> Result<LayerReader> {
        let (file, _) = self.open_file(diff_id)?;
        Ok(LayerReader::new(file, diff_id))
    }

    /// Opens a layer in gzip, which every registry takes.
    ///
    /// A file in any other form is replaced by its gzip, so a layer is compressed once and has the same digest in
    /// every push.
    pub async fn open_gzip(&self, diff_id: &Digest) -> Result<GzipBlob> {
        let (file, record) = self.open_file(diff_id)?;
        if compression::is_gzip(&file) {
            let metadata = block_in_place(|| file.metadata()).context("measure the layer")?;
            return Ok(GzipBlob {
                file,
                digest: record.blob,
                size: metadata.len(),
            });
        }
        let gzip = self.compress(LayerReader::new(file, diff_id)).await?;
        let file = gzip.file.open().context("open the layer")?;
        let record = LayerRecord {
            blob: gzip.digest.clone(),
            size: record.size,
        };
        self.put(diff_id, gzip.file, record)?;
        Ok(GzipBlob {
            file,
            digest: gzip.digest,
            size: gzip.size,
        })
    }

    async fn compress(&self, mut tar: LayerReader) -> Result<HashedFile> {
        let mut encoder = GzEncoder::new(self.writer()?, Compression::default());
        while let Some(chunk) = tar.next().await? {
            encoder = spawn_blocking(move || encoder.write_all(&chunk).map(|()| encoder))
                .await
                .context("compress the layer")?
                .context("write the layer")?;
        }
        encoder.finish().context("write the layer")?.finish()
    }

    /// Reads a layer to its end. If it is corrupt, its file is deleted so that the next pull fetches it.
    pub async fn verify(&self, diff_id: &Digest) -> Result<()> {
        let Err(error) = self.open(diff_id)?.verify().await else {
            return Ok(());
        };
        if let Some(record) = self.record(diff_id) {
            self.delete_file(&record);
        }
        Err(error
            .prefixed("a stored layer was corrupt, and has been dropped; pull the image again"))
    }

    /// Lists the files for `mark`, including those that no record mentions.
    pub fn list_files(&self) -> Result<Vec<PathBuf>> {
        self.blobs.list()
    }

    /// Marks the layers that are not `in_use`, and those of `files` that no other layer has. It does no I/O.
    pub fn mark(&self, mut files: Vec<PathBuf>, in_use: &HashSet<&Digest>) -> MarkedLayers<'_> {
        let records = lock(&self.records);
        let unused = records.keys().filter(|diff_id| !in_use.contains(diff_id));
        let diff_ids = self.in_progress.reserve_available(unused.cloned());
        let mut files_in_use = HashSet::new();
        for (diff_id, record) in records.iter() {
            let file = self.blobs.file(&record.blob);
            if diff_ids.keys().contains(diff_id) {
                // It may have been stored since the files were listed.
                files.push(file);
            } else {
                files_in_use.insert(file);
            }
        }
        MarkedLayers {
            layers: self,
            diff_ids,
            files: self.blobs.mark(files, &files_in_use),
        }
    }
}

impl MarkedLayers<'_> {
    /// Deletes the records and then the files, so that a crash in between leaves only files for the next sweep.
    pub fn sweep(self) -> Result<Vec<DeletedLayer>> {
        let diff_ids = self.diff_ids.keys();
        if !diff_ids.is_empty() {
            let delete = |diff_id| Write::delete(Table::Layers, diff_id);
            self.layers.store.commit(diff_ids.iter().map(delete))?;
        }
        let deleted = lock(&self.layers.records)
            .extract_if(|diff_id, _| diff_ids.contains(diff_id))
            .map(|(diff_id, record)| DeletedLayer {
                diff_id,
                size: record.size,
            })
            .collect();
        self.files.sweep()?;
        Ok(deleted)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use tempfile::TempDir;

    use super::*;

    fn layers() -> (Layers, TempDir) {
        let root = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::open(root.path()).unwrap());
        (Layers::load(store).unwrap(), root)
    }

    fn add(layers: &Layers, tar: &str) -> Digest {
        let mut writer = layers.writer().unwrap();
        writer.append(tar.as_bytes()).unwrap();
        layers.add_uncompressed(writer.finish().unwrap()).unwrap();
        Digest::of(tar.as_bytes())
    }

    fn mark_all(layers: &Layers) -> MarkedLayers<'_> {
        layers.mark(layers.list_files().unwrap(), &HashSet::new())
    }

    #[test]
    fn a_layer_that_arrives_again_during_its_sweep_is_there_afterwards() {
        let (layers, _root) = layers();
        let diff_id = add(&layers, "layer");
        let marked = mark_all(&layers);
        thread::scope(|scope| {
            scope.spawn(|| add(&layers, "layer"));
            assert_eq!(marked.sweep().unwrap().len(), 1);
        });
        assert!(layers.has(&diff_id));
        assert!(Layers::load(layers.store.clone()).unwrap().has(&diff_id));
    }

    #[test]
    fn a_sweep_in_progress_holds_up_neither_sizes_nor_other_layers() {
        let (layers, _root) = layers();
        let old = add(&layers, "old");
        let marked = mark_all(&layers);
        assert_eq!(layers.size(&old), Some(3));
        let new = add(&layers, "new");
        marked.sweep().unwrap();
        assert!(layers.has(&new) && !layers.has(&old));
    }

    #[test]
    fn of_two_sweeps_only_one_deletes_a_layer() {
        let (layers, _root) = layers();
        add(&layers, "layer");
        let first = mark_all(&layers);
        assert!(mark_all(&layers).sweep().unwrap().is_empty());
        assert_eq!(layers.list_files().unwrap().len(), 1);
        assert_eq!(first.sweep().unwrap().len(), 1);
        assert!(layers.list_files().unwrap().is_empty());
    }
}
