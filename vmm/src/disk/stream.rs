//! A disk whose contents arrive on a socket, which is how a builder's guest gets a layer. The guest reads the disk
//! straight into the buffer that it writes files from, whereas over vsock it would copy each byte several times.
//!
//! The format is that of [`bulkhead_protocol::layer`].

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use bulkhead_protocol::frame::DataReader;
use bulkhead_protocol::layer::{WINDOW_DATA, WINDOW_SIZE};

use super::{Buffers, Disk, Wait};
use crate::lock;

/// Only the current window and the next one can be read, and reading the next makes it current.
pub struct StreamDisk(Mutex<Window>);

struct Window {
    source: DataReader<UnixStream>,
    /// The offset on the disk at which the next window starts.
    end: u64,
    bytes: Vec<u8>,
}

impl StreamDisk {
    /// Serves the data frames of `source`.
    pub fn new(source: UnixStream) -> Self {
        Self(Mutex::new(Window {
            source: DataReader::new(source),
            end: 0,
            bytes: Vec::new(),
        }))
    }
}

impl Window {
    fn advance(&mut self) -> io::Result<()> {
        self.bytes.clear();
        self.bytes.reserve_exact(WINDOW_SIZE);
        let length = (&mut self.source)
            .take(WINDOW_DATA as u64)
            .read_to_end(&mut self.bytes)?;
        self.bytes.resize(WINDOW_DATA, 0);
        self.bytes.extend(length.to_le_bytes());
        self.bytes.resize(WINDOW_SIZE, 0);
        self.end += WINDOW_SIZE as u64;
        Ok(())
    }
}

impl Disk for StreamDisk {
    fn read(&self, offset: u64, buffers: &Buffers, wait: Wait) -> io::Result<()> {
        if wait == Wait::Forbidden {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let mut window = lock(&self.0);
        if (window.end..window.end + WINDOW_SIZE as u64).contains(&offset) {
            window.advance()?;
        }
        let start = (offset + WINDOW_SIZE as u64).checked_sub(window.end);
        let bytes = start
            .and_then(|start| window.bytes.get(usize::try_from(start).ok()?..))
            .and_then(|rest| rest.get(..buffers.len()))
            .ok_or_else(|| io::Error::other("the layer was read out of order"))?;
        buffers.copy_from(bytes);
        Ok(())
    }

    fn write(&self, _offset: u64, _buffers: &Buffers) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_protocol::frame::{self, Kind};

    use super::*;

    fn read(disk: &StreamDisk, offset: usize) -> io::Result<[u8; 4]> {
        let mut bytes = [9; 4];
        disk.read(offset as u64, &(&mut bytes[..]).into(), Wait::Allowed)?;
        Ok(bytes)
    }

    #[test]
    fn a_window_can_be_read_in_any_order_until_the_next_is() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        frame::write(&theirs, Kind::Data, b"tar").unwrap();
        frame::write(&theirs, Kind::End, &[]).unwrap();
        let disk = StreamDisk::new(ours);
        assert_eq!(read(&disk, WINDOW_DATA).unwrap(), [3, 0, 0, 0]);
        assert_eq!(&read(&disk, 0).unwrap(), b"tar\0");
        assert!(read(&disk, 2 * WINDOW_SIZE).is_err());
        assert_eq!(read(&disk, WINDOW_SIZE + WINDOW_DATA).unwrap(), [0; 4]);
        assert!(read(&disk, 0).is_err());
    }

    #[test]
    fn a_stream_that_is_cut_off_is_an_error() {
        let (ours, _) = UnixStream::pair().unwrap();
        assert!(read(&StreamDisk::new(ours), 0).is_err());
    }
}
