//! The header of a vsock packet (5.10.6) and its constants, named as in `linux/virtio_vsock.h`.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The well-known context id (CID) of the host.
pub const VMADDR_CID_HOST: u64 = 2;
/// The guest's context id. Every guest has the same, since each has a device of its own.
pub const GUEST_CID: u64 = 3;
pub const VIRTIO_VSOCK_TYPE_STREAM: u16 = 1;

pub const VIRTIO_VSOCK_OP_REQUEST: u16 = 1;
pub const VIRTIO_VSOCK_OP_RESPONSE: u16 = 2;
pub const VIRTIO_VSOCK_OP_RST: u16 = 3;
pub const VIRTIO_VSOCK_OP_SHUTDOWN: u16 = 4;
pub const VIRTIO_VSOCK_OP_RW: u16 = 5;
pub const VIRTIO_VSOCK_OP_CREDIT_UPDATE: u16 = 6;
pub const VIRTIO_VSOCK_OP_CREDIT_REQUEST: u16 = 7;

/// The flag of a shutdown packet whose sender will receive no more data.
pub const VIRTIO_VSOCK_SHUTDOWN_RCV: u32 = 1;
/// The flag of a shutdown packet whose sender will send no more data.
pub const VIRTIO_VSOCK_SHUTDOWN_SEND: u32 = 2;

/// The two ports that identify a connection. They sort by the host's port first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

/// `struct virtio_vsock_hdr`, which starts every packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
pub struct Header {
    pub src_cid: U64,
    pub dst_cid: U64,
    pub src_port: U32,
    pub dst_port: U32,
    /// The number of data bytes after the header.
    pub len: U32,
    pub socket_type: U16,
    /// One of `VIRTIO_VSOCK_OP_*`.
    pub op: U16,
    pub flags: U32,
    /// The size of the sender's receive buffer.
    pub buf_alloc: U32,
    /// How many bytes the sender has taken out of that buffer, modulo 2^32.
    pub fwd_cnt: U32,
}

impl Header {
    /// Returns the header of a packet to the guest that has no data and grants no credit.
    pub fn to_guest(ports: Ports, op: u16) -> Self {
        Self {
            src_cid: VMADDR_CID_HOST.into(),
            dst_cid: GUEST_CID.into(),
            src_port: ports.host.into(),
            dst_port: ports.guest.into(),
            socket_type: VIRTIO_VSOCK_TYPE_STREAM.into(),
            op: op.into(),
            ..Self::new_zeroed()
        }
    }
}
