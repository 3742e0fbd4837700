//! How a process's output is put on the wire, for attach, exec and logs.
//!
//! With a terminal it is sent as it is. Without one, standard output and error are multiplexed: each piece follows a
//! header of eight bytes, which are the stream's number, three zeros and the piece's length in big-endian order.

use bulkhead_vmm::records::Stream;

/// The length of a frame's header.
pub const HEADER_LENGTH: usize = 8;
/// The media type of a terminal's output.
pub const RAW_STREAM: &str = "application/vnd.docker.raw-stream";

/// Which streams a client asked for, and in which of the two forms.
#[derive(Clone, Copy)]
pub struct Framing {
    pub tty: bool,
    pub stdout: bool,
    pub stderr: bool,
}

impl Framing {
    /// Returns the media type by which clients tell the two forms apart.
    pub fn content_type(self) -> &'static str {
        if self.tty {
            RAW_STREAM
        } else {
            "application/vnd.docker.multiplexed-stream"
        }
    }

    /// Appends one frame that holds all of `parts` to `wire`, unless its stream was not asked for.
    pub fn append_frame(self, wire: &mut Vec<u8>, stream: Stream, parts: &[&[u8]]) {
        let is_wanted = match stream {
            Stream::Stdout => self.stdout,
            Stream::Stderr => self.stderr,
        };
        if !is_wanted {
            return;
        }
        if !self.tty {
            let length: usize = parts.iter().map(|part| part.len()).sum();
            wire.extend([stream as u8, 0, 0, 0]);
            wire.extend(u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes());
        }
        for part in parts {
            wire.extend_from_slice(part);
        }
    }
}
