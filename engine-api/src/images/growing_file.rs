//! Reads a file while it is still being written, so that a layer is unpacked as it is downloaded.

use std::fs::File;
use std::io::{self, Read};

use tokio::runtime::Handle;
use tokio::sync::watch;

/// Its end comes when the writer has gone, whether or not that had finished. It may be read only on one of the
/// runtime's blocking threads.
pub struct GrowingFile {
    file: File,
    position: u64,
    length: watch::Receiver<u64>,
}

impl GrowingFile {
    /// `file` must be at its start, and `length` say how much of it has been written.
    pub fn new(file: File, length: watch::Receiver<u64>) -> Self {
        Self {
            file,
            position: 0,
            length,
        }
    }
}

impl Read for GrowingFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let grown = self.length.wait_for(|length| *length > self.position);
        if Handle::current().block_on(grown).is_err() {
            return Ok(0);
        }
        let count = self.file.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}
