//! The framing of every connection, from the host to init and from the daemon to a runner. A frame is a kind byte, a
//! big-endian 32-bit length, and that many bytes.

use std::io::{self, BufRead, IoSlice, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The length of a frame's header.
pub const HEADER_LENGTH: usize = 5;
/// The largest payload of any frame other than a message.
pub const MAX_DATA: usize = 64 << 10;
/// The largest payload of a message. It has room for the 2 MiB of arguments and environment that Linux allows.
pub const MAX_MESSAGE: usize = 4 << 20;

/// What a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Standard input, or part of an archive.
    Data = 0,
    /// Standard output, or all that a terminal shows.
    Stdout = 1,
    /// Standard error.
    Stderr = 2,
    /// One JSON value.
    Message = 3,
    /// The end of the data. A connection that closes without it was cut off.
    End = 4,
}

/// A frame that has been read, or is to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What the payload is.
    pub kind: Kind,
    /// The bytes that follow the header.
    pub payload: Vec<u8>,
}

impl Frame {
    /// Makes a frame that carries `message` as JSON.
    pub fn of(message: &impl Serialize) -> io::Result<Self> {
        Ok(Self {
            kind: Kind::Message,
            payload: serde_json::to_vec(message)?,
        })
    }

    /// Parses the message that this frame carries. A frame of any other kind is an error.
    pub fn message<T: DeserializeOwned>(&self) -> io::Result<T> {
        if self.kind != Kind::Message {
            return Err(invalid(format!("expected a message, got {:?}", self.kind)));
        }
        Ok(serde_json::from_slice(&self.payload)?)
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// Returns `length` as a header holds it, or fails if it is over the limit for `kind`.
fn check_length(kind: Kind, length: usize) -> io::Result<u32> {
    let limit = if kind == Kind::Message {
        MAX_MESSAGE
    } else {
        MAX_DATA
    };
    match u32::try_from(length) {
        Ok(encoded) if length <= limit => Ok(encoded),
        _ => Err(invalid(format!(
            "a frame of {length} bytes is over the limit of {limit}"
        ))),
    }
}

/// Makes the header for a payload of `length` bytes.
pub fn encode_header(kind: Kind, length: usize) -> io::Result<[u8; HEADER_LENGTH]> {
    let [a, b, c, d] = check_length(kind, length)?.to_be_bytes();
    Ok([kind as u8, a, b, c, d])
}

/// Returns the kind and the payload length that a header announces. The length has been checked against the kind's
/// limit, so the caller may allocate it.
pub fn decode_header([kind, length @ ..]: [u8; HEADER_LENGTH]) -> io::Result<(Kind, usize)> {
    let kind = [
        Kind::Data,
        Kind::Stdout,
        Kind::Stderr,
        Kind::Message,
        Kind::End,
    ]
    .into_iter()
    .find(|known| *known as u8 == kind)
    .ok_or_else(|| invalid(format!("unknown frame kind {kind}")))?;
    let length = u32::from_be_bytes(length) as usize;
    check_length(kind, length)?;
    Ok((kind, length))
}

/// Reads one frame and not a byte more, so that the connection can be handed to another reader afterwards.
pub fn read(mut source: impl Read) -> io::Result<Frame> {
    let mut header = [0; HEADER_LENGTH];
    source.read_exact(&mut header)?;
    let (kind, length) = decode_header(header)?;
    let mut payload = vec![0; length];
    source.read_exact(&mut payload)?;
    Ok(Frame { kind, payload })
}

/// Writes one frame, in one call where the sink allows it.
pub fn write(mut sink: impl Write, kind: Kind, payload: &[u8]) -> io::Result<()> {
    let header = encode_header(kind, payload.len())?;
    let written = match sink.write_vectored(&[IoSlice::new(&header), IoSlice::new(payload)]) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
        result => result?,
    };
    sink.write_all(&header[written.min(HEADER_LENGTH)..])?;
    sink.write_all(&payload[written.saturating_sub(HEADER_LENGTH)..])
}

/// Reads one message.
pub fn receive<T: DeserializeOwned>(source: impl Read) -> io::Result<T> {
    read(source)?.message()
}

/// Writes one message.
pub fn send(sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    write(sink, Kind::Message, &Frame::of(message)?.payload)
}

/// Reads the payloads of consecutive data frames as one stream of bytes, which ends at the end frame.
pub struct DataReader<R> {
    source: R,
    current: io::Cursor<Vec<u8>>,
    ended: bool,
}

impl<R: Read> DataReader<R> {
    /// Reads frames from `source`.
    pub fn new(source: R) -> Self {
        Self {
            source,
            current: io::Cursor::default(),
            ended: false,
        }
    }
}

impl<R: Read> BufRead for DataReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.current.fill_buf()?.is_empty() && !self.ended {
            let frame = read(&mut self.source)?;
            match frame.kind {
                Kind::Data => self.current = io::Cursor::new(frame.payload),
                Kind::End => self.ended = true,
                other => return Err(invalid(format!("expected data, got {other:?}"))),
            }
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.current.consume(count);
    }
}

impl<R: Read> Read for DataReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        self.fill_buf()?;
        self.current.read(buffer)
    }
}

/// Turns each write into a data frame. It does not write the end frame.
pub struct DataWriter<W>(pub W);

impl<W: Write> Write for DataWriter<W> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let count = buffer.len().min(MAX_DATA);
        write(&mut self.0, Kind::Data, &buffer[..count])?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn an_oversized_length_is_refused_before_anything_is_allocated() {
        let error = read(&[3, 0xff, 0xff, 0xff, 0xff][..]).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }

    #[test]
    fn data_that_stops_without_an_end_frame_is_an_error() {
        let mut wire = Vec::new();
        write(&mut wire, Kind::Data, b"half").unwrap();
        let error = DataReader::new(&wire[..])
            .read_to_end(&mut Vec::new())
            .unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn data_comes_back_unchanged(pattern in vec(any::<u8>(), 0..300), repeats in 0..600_usize) {
            let data = pattern.repeat(repeats);
            let mut wire = Vec::new();
            DataWriter(&mut wire).write_all(&data).unwrap();
            write(&mut wire, Kind::End, &[]).unwrap();
            let mut back = Vec::new();
            DataReader::new(&wire[..]).read_to_end(&mut back).unwrap();
            prop_assert_eq!(back, data);
        }

        #[test]
        fn a_frame_never_holds_more_than_was_sent(wire in vec(prop_oneof![0..5_u8, any::<u8>()], 0..40)) {
            if let Ok(frame) = read(&wire[..]) {
                prop_assert_eq!(&frame.payload[..], &wire[HEADER_LENGTH..][..frame.payload.len()]);
            }
        }
    }
}
