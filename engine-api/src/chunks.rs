//! Lets code on a blocking thread read and write bytes that an async task receives or sends as messages.

use std::io::{self, Cursor, Read, Write};

use tokio::sync::mpsc;

/// Sends what is written to it as messages, and waits while their channel is full.
pub struct ChunkWriter<'a, M, F> {
    pub sender: &'a mpsc::Sender<M>,
    /// The most bytes in one message.
    pub max_bytes: usize,
    /// Makes the message for some bytes.
    pub message: F,
}

impl<M, F: Fn(Vec<u8>) -> M> Write for ChunkWriter<'_, M, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(self.max_bytes)];
        blocking_send(self.sender, (self.message)(chunk.to_vec()))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends a message, or fails as a write to a closed pipe does.
pub fn blocking_send<M>(sender: &mpsc::Sender<M>, message: M) -> io::Result<()> {
    let sent = sender.blocking_send(message);
    sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
}

/// Reads a series of chunks as one stream of bytes.
pub struct ChunkReader<F> {
    next: F,
    /// The chunk that is being read, or `None` after the last one.
    current: Option<Cursor<Vec<u8>>>,
}

impl<F: FnMut() -> io::Result<Option<Vec<u8>>>> ChunkReader<F> {
    /// `next` waits for the next chunk. Once it has returned `None`, it is not called again.
    pub fn new(next: F) -> Self {
        Self {
            next,
            current: Some(Cursor::default()),
        }
    }
}

impl<F: FnMut() -> io::Result<Option<Vec<u8>>>> Read for ChunkReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(current) = &mut self.current {
            let count = current.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            self.current = (self.next)()?.map(Cursor::new);
        }
        Ok(0)
    }
}
