//! The protocol of `fsutil`, by which BuildKit's clients send a folder and receive a build's files. This crate checks
//! and converts its packets, and does no I/O.
//!
//! 1. The sender lists the tree with one `STAT` for each entry, depth first and with names in byte order. A `STAT` with
//!    no entry ends the list. An entry's id is its position in the list.
//! 2. The receiver sends a `REQ` for each regular file that it wants, and may begin before the list has ended.
//! 3. The sender answers each with `DATA` packets, of which an empty one is the last. Those of different files interleave.
//! 4. The receiver sends `FIN`, and the sender answers with the same. Either may send `ERR` instead.

mod receiver;
mod stat;

pub use bollard_buildkit_proto::fsutil::types::Packet;
pub use bollard_buildkit_proto::fsutil::types::packet::PacketType;

pub use self::receiver::{Event, Receiver};
pub use self::stat::stat_packet;

/// Makes a packet of any type, without an entry.
pub fn packet(kind: PacketType, id: u32, data: Vec<u8>) -> Packet {
    Packet {
        r#type: kind.into(),
        stat: None,
        id,
        data,
    }
}
