//! Undoes a stream's compression, which is told by its first bytes because media types and headers are not reliable.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use tokio::sync::mpsc;

const CHUNK: usize = 64 << 10;
const XZ_MEMORY_LIMIT: u64 = 256 << 20;
/// Twice what gzip can reach, on a file of zeros.
const MAX_RATIO: u64 = 2000;
/// The other formats go far beyond that ratio on zeros, and real images do hold such files.
const FREE_EXPANSION: u64 = 4 << 30;

/// The compressed side of a stream. Each byte that is read earns the plain side more.
struct Earning<R> {
    source: R,
    allowance: Rc<Cell<u64>>,
}

struct Spending<'a> {
    plain: Box<dyn Read + 'a>,
    allowance: Rc<Cell<u64>>,
}

impl<R: Read> Read for Earning<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.allowance
            .update(|left| left.saturating_add(count as u64 * MAX_RATIO));
        Ok(count)
    }
}

impl Read for Spending<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.plain.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64).ok_or_else(|| {
            io::Error::other(format!("it expands over the limit of {FREE_EXPANSION} bytes plus {MAX_RATIO} times its size"))
        })?;
        self.allowance.set(left);
        Ok(count)
    }
}

pub fn is_gzip(file: &File) -> bool {
    let mut magic = [0; 3];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == [0x1f, 0x8b, 0x08]
}

/// Fails once the stream has grown out of all proportion.
pub fn decompress<'a>(source: impl Read + 'a) -> io::Result<impl Read + 'a> {
    let allowance = Rc::new(Cell::new(FREE_EXPANSION));
    let plain = decoder(Earning {
        source,
        allowance: allowance.clone(),
    })?;
    Ok(Spending { plain, allowance })
}

/// Every gzip member, zstd frame and so on is read, not only the first.
fn decoder<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    (&mut source).take(10).read_to_end(&mut magic)?;
    let whole = BufReader::with_capacity(CHUNK, Cursor::new(magic.clone()).chain(source));
    Ok(match magic[..] {
        [0x1f, 0x8b, 0x08, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // A frame, or a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            let decoder = liblzma::stream::Stream::new_stream_decoder(
                XZ_MEMORY_LIMIT,
                liblzma::stream::CONCATENATED,
            )?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(whole, decoder))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, 0x59, ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(whole))
        }
        _ => Box::new(whole),
    })
}

/// The plain bytes of `source`, in chunks from a thread that stays a little ahead. An error is the last item.
pub fn chunks(source: impl Read + Send + 'static) -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(8);
    tokio::task::spawn_blocking(move || {
        let pump = || {
            let mut plain = decompress(source)?;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                if (&mut plain).take(CHUNK as u64).read_to_end(&mut chunk)? == 0
                    || sender.blocking_send(Ok(chunk)).is_err()
                {
                    return Ok(());
                }
            }
        };
        if let Err(error) = pump() {
            let _ = sender.blocking_send(Err(error));
        }
    });
    receiver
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
