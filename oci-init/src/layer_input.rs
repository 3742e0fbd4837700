//! Reads a layer's tar from the second drive, in the format of [`bulkhead_protocol::layer`]. The host writes it
//! straight into our buffer, so the guest's CPU copies none of it.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;

use bulkhead_protocol::layer::{WINDOW_DATA, WINDOW_SIZE};
use rustix::mm::{Advice, madvise};

/// The tar on a drive.
pub struct LayerInput {
    drive: File,
    /// Has the window somewhere in it, at a multiple of the window's size.
    memory: Vec<u8>,
    window_start: usize,
    /// The part of `memory` that has the tar's next bytes.
    unread: Range<usize>,
    is_last_window: bool,
}

impl LayerInput {
    /// Starts at the beginning of the block device at `path`.
    pub fn open(path: &str) -> io::Result<Self> {
        let drive = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECT)
            .open(path)?;
        let mut memory = vec![0; 2 * WINDOW_SIZE];
        let window_start = memory.as_ptr().align_offset(WINDOW_SIZE);
        let window = memory[window_start..].as_mut_ptr();
        // SAFETY: this advice changes no content. Without a huge page, each read only has more buffers.
        let _ = unsafe { madvise(window.cast(), WINDOW_SIZE, Advice::LinuxHugepage) };
        Ok(Self {
            drive,
            memory,
            window_start,
            unread: 0..0,
            is_last_window: false,
        })
    }
}

impl BufRead for LayerInput {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() && !self.is_last_window {
            let window = &mut self.memory[self.window_start..][..WINDOW_SIZE];
            self.drive.read_exact(window)?;
            let count = window[WINDOW_DATA..].first_chunk().copied();
            let count = count.map_or(0, usize::from_le_bytes).min(WINDOW_DATA);
            self.unread = self.window_start..self.window_start + count;
            self.is_last_window = count < WINDOW_DATA;
        }
        Ok(&self.memory[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl Read for LayerInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
