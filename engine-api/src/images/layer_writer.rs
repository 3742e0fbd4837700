//! Files on their way into the image store. They are written in `partial/`, and renamed into place once whole.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use bulkhead_vmm::disk;
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::growing_file::GrowingFile;
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};

/// The buffer is large because each write to the file moves the runtime's other tasks to another thread.
const BUFFER_SIZE: usize = 512 << 10;

/// Refuses a layer that no image's disk could hold: whoever sends one is only filling the host's.
pub fn check_layer_size(bytes: u64) -> Result<()> {
    if bytes > disk::SIZE {
        return Err(Error::Invalid(format!(
            "a layer is over the limit of {} bytes",
            disk::SIZE
        )));
    }
    Ok(())
}

/// A temporary file that is deleted when dropped. None of its operations holds up the async runtime.
pub struct PartialFile {
    /// This is `None` only once the file has been renamed.
    path: Option<TempPath>,
}

impl PartialFile {
    /// Creates an empty file in `directory`, and also returns it open for reading and writing.
    pub fn create(directory: &Path) -> io::Result<(Self, File)> {
        let (file, path) = block_in_place(|| NamedTempFile::new_in(directory))?.into_parts();
        Ok((Self { path: Some(path) }, file))
    }

    /// Opens the file for reading.
    pub fn open(&self) -> io::Result<File> {
        let path = self.path.as_ref().ok_or(io::ErrorKind::NotFound)?;
        block_in_place(|| File::open(path))
    }

    /// Renames the file to `destination`, where it stays.
    pub fn persist(mut self, destination: &Path) -> io::Result<()> {
        let path = self.path.take().ok_or(io::ErrorKind::NotFound)?;
        block_in_place(|| path.persist(destination).map_err(io::Error::from))
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if let Some(path) = self.path.take()
            && let Err(error) = block_in_place(|| path.close())
        {
            tracing::debug!("delete a partial file: {error}");
        }
    }
}

/// A file that has been written to its end, with the digest and length of its bytes.
pub struct HashedFile {
    pub file: PartialFile,
    pub digest: Digest,
    pub size: u64,
}

/// Writes a [`PartialFile`], and hashes the bytes as they pass.
pub struct LayerWriter {
    output: BufWriter<BlockingFile>,
    file: PartialFile,
    hasher: Hasher,
}

/// A file that tells the runtime before each write that its thread will block.
struct BlockingFile {
    file: File,
    length: watch::Sender<u64>,
}

impl Write for BlockingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        block_in_place(|| {
            let count = self.file.write(bytes)?;
            let before = *self.length.borrow();
            self.length.send_replace(before + count as u64);
            if before % disk::WRITEBACK_STEP + count as u64 >= disk::WRITEBACK_STEP {
                disk::start_writeback(&self.file);
            }
            Ok(count)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LayerWriter {
    /// Starts a new file in `directory`.
    pub fn new(directory: &Path) -> Result<Self> {
        let (file, output) =
            PartialFile::create(directory).context("create a file for the layer")?;
        let output = BlockingFile {
            file: output,
            length: watch::Sender::new(0),
        };
        Ok(Self {
            output: BufWriter::with_capacity(BUFFER_SIZE, output),
            file,
            hasher: Hasher::default(),
        })
    }

    /// Returns a reader of the file from its start, which keeps up with this writer.
    pub fn follow(&self) -> Result<GrowingFile> {
        let file = self.file.open().context("open the layer")?;
        Ok(GrowingFile::new(
            file,
            self.output.get_ref().length.subscribe(),
        ))
    }

    /// Returns how many bytes have been written.
    pub fn length(&self) -> u64 {
        self.hasher.length
    }

    /// Writes `chunk`, unless that would take the file over the limit on a layer's size.
    pub fn append(&mut self, chunk: &[u8]) -> Result<()> {
        check_layer_size(self.length() + chunk.len() as u64)?;
        self.write_all(chunk).context("write the layer")
    }

    /// Writes out what is buffered. The file is not synced.
    pub fn finish(mut self) -> Result<HashedFile> {
        self.flush().context("write the layer")?;
        Ok(HashedFile {
            file: self.file,
            size: self.hasher.length,
            digest: self.hasher.finish(),
        })
    }
}

impl Write for LayerWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.output.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
