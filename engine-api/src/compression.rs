//! Decompresses layers, archives and build contexts, with a limit on how far they may expand.
//!
//! The format is detected from a stream's first bytes, because media types and headers are not reliable.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};

const CHUNK_SIZE: usize = 64 << 10;
/// How many chunks a background thread may decompress before they are read. A builder takes 2 MiB at a time, and the
/// next should be ready by then.
const CHUNKS_AHEAD: usize = 48;
const XZ_MEMORY_LIMIT: u64 = 256 << 20;
/// How many bytes of output each byte of input allows. It is twice what gzip can reach, on a file of zeros.
const MAX_RATIO: u64 = 2000;
/// How many bytes of output are allowed besides. The other formats go far beyond `MAX_RATIO` on zeros, and real
/// images do hold such files.
const BASE_ALLOWANCE: u64 = 4 << 30;

/// Enough bytes to detect any of the formats.
const MAGIC_LENGTH: u64 = 10;
/// gzip's two identification bytes, and the number of its one method, deflate.
const GZIP_MAGIC: [u8; 3] = [0x1f, 0x8b, 0x08];

/// Reads the compressed input, and adds `MAX_RATIO` to the allowance for each byte.
struct CountingReader<R> {
    source: R,
    allowance: Rc<Cell<u64>>,
}

/// Reads the decompressed output, and fails once that has used up the allowance.
struct LimitedReader<'a> {
    decoder: Box<dyn Read + 'a>,
    allowance: Rc<Cell<u64>>,
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.allowance
            .update(|left| left.saturating_add(count as u64 * MAX_RATIO));
        Ok(count)
    }
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        let Some(left) = self.allowance.get().checked_sub(count as u64) else {
            return Err(io::Error::other(format!(
                "it expands over the limit of {BASE_ALLOWANCE} bytes plus {MAX_RATIO} times its size"
            )));
        };
        self.allowance.set(left);
        Ok(count)
    }
}

/// Returns whether `file` starts as gzip does. Its offset does not move.
pub fn is_gzip(file: &File) -> bool {
    let mut magic = [0; GZIP_MAGIC.len()];
    block_in_place(|| file.read_exact_at(&mut magic, 0)).is_ok() && magic == GZIP_MAGIC
}

/// Wraps a stream in gzip, zstd, xz, bzip2 or no compression. Reading fails once it has expanded over the limit.
pub fn decompress<'a>(source: impl Read + 'a) -> io::Result<impl Read + 'a> {
    let allowance = Rc::new(Cell::new(BASE_ALLOWANCE));
    let decoder = detect_decoder(CountingReader {
        source,
        allowance: allowance.clone(),
    })?;
    Ok(LimitedReader { decoder, allowance })
}

/// Returns a decoder for the format of `source`. It reads every gzip member, zstd frame and so on, not only the first.
fn detect_decoder<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    (&mut source).take(MAGIC_LENGTH).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(CHUNK_SIZE, Cursor::new(magic.clone()).chain(source));
    Ok(match magic[..] {
        _ if magic.starts_with(&GZIP_MAGIC) => {
            Box::new(flate2::bufread::MultiGzDecoder::new(input))
        }
        // zstd may start with an ordinary frame or with a skippable one.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            let decoder = liblzma::stream::Stream::new_stream_decoder(
                XZ_MEMORY_LIMIT,
                liblzma::stream::CONCATENATED,
            )?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(input, decoder))
        }
        // bzip2's signature and block size, and the start of the first block's magic number.
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, 0x59, ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(input))
        }
        _ => Box::new(input),
    })
}

/// Decompresses `source` on a blocking thread, and returns the output in chunks. An error is the last item.
pub fn decompress_in_background(
    source: impl Read + Send + 'static,
) -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(CHUNKS_AHEAD);
    spawn_blocking(move || {
        if let Err(error) = send_chunks(source, &sender) {
            // If the receiver has gone, nobody wants the output or the error.
            let _ = sender.blocking_send(Err(error));
        }
    });
    receiver
}

/// Sends the decompressed bytes until they end or the receiver has gone.
fn send_chunks(source: impl Read, sender: &mpsc::Sender<io::Result<Vec<u8>>>) -> io::Result<()> {
    let mut output = decompress(source)?;
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_SIZE);
        (&mut output)
            .take(CHUNK_SIZE as u64)
            .read_to_end(&mut chunk)?;
        if chunk.is_empty() || sender.blocking_send(Ok(chunk)).is_err() {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compress(format: &str, plain: &[u8]) -> Vec<u8> {
        let mut encoder: Box<dyn Read> = match format {
            "gzip" => Box::new(flate2::read::GzEncoder::new(
                plain,
                flate2::Compression::fast(),
            )),
            "zstd" => Box::new(zstd::stream::read::Encoder::new(plain, 1).unwrap()),
            "xz" => Box::new(liblzma::read::XzEncoder::new(plain, 1)),
            "bzip2" => Box::new(bzip2::read::BzEncoder::new(
                plain,
                bzip2::Compression::fast(),
            )),
            _ => Box::new(plain),
        };
        let mut packed = Vec::new();
        encoder.read_to_end(&mut packed).unwrap();
        packed
    }

    #[test]
    fn every_member_of_every_format_is_read() {
        for format in ["plain", "gzip", "zstd", "xz", "bzip2"] {
            let packed = [compress(format, b"first "), compress(format, b"second")].concat();
            assert_eq!(
                io::read_to_string(decompress(&packed[..]).unwrap()).unwrap(),
                "first second",
                "{format}"
            );
        }
    }
}
