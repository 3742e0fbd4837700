//! Finishes the work that the guest leaves to its network card (5.1.6.2): checksums, and cutting a large TCP packet
//! into segments. The gateway and other containers get only ordinary frames, as they do from QEMU's card.

use smoltcp::wire::{IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, TCP_HEADER_LEN, TcpPacket, checksum};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_NONE, VIRTIO_NET_HDR_GSO_TCPV4,
};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::frames::{Outbox, VLAN_ETH_HLEN};

/// Linux's `TCP_MIN_GSO_SIZE`. It bounds how many frames one packet can become.
const MIN_SEGMENT_SIZE: usize = 8;

/// `struct virtio_net_hdr` (5.1.6), which precedes each frame in both directions.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct NetHeader {
    pub flags: u8,
    pub gso_type: u8,
    pub _hdr_len: U16,
    pub gso_size: U16,
    pub csum_start: U16,
    pub csum_offset: U16,
    pub num_buffers: U16,
}

impl NetHeader {
    /// Whether the frame has to go through [`send_segments`].
    pub fn is_segmented(&self) -> bool {
        u32::from(self.gso_type) != VIRTIO_NET_HDR_GSO_NONE
    }

    /// Fills in the checksum if the guest has asked for that. It has left the pseudo-header's sum in its place.
    pub fn complete_checksum(&self, frame: &mut [u8]) {
        if u32::from(self.flags) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0
            && let Some(covered) = frame.get_mut(usize::from(self.csum_start.get())..)
        {
            // To UDP, zero means that there is no checksum, and in this arithmetic all ones is the same number.
            let sum = match !checksum::data(covered) {
                0 => u16::MAX,
                sum => sum,
            };
            let place = covered.get_mut(usize::from(self.csum_offset.get())..);
            if let Some(place) = place.and_then(<[u8]>::first_chunk_mut) {
                *place = sum.to_be_bytes();
            }
        }
    }
}

/// Sends the TCP packet in `frame` as segments of `gso_size` bytes. It returns `None` if the frame is no such packet.
pub fn send_segments(header: &NetHeader, frame: &[u8], gateway: &mut Outbox) -> Option<()> {
    let ip = Ipv4Packet::new_checked(frame.get(VLAN_ETH_HLEN..)?).ok()?;
    let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
    let (ip_length, tcp_length) = (usize::from(ip.header_len()), usize::from(tcp.header_len()));
    let size = usize::from(header.gso_size.get());
    let is_valid = u32::from(header.gso_type) == VIRTIO_NET_HDR_GSO_TCPV4
        && ip.next_header() == IpProtocol::Tcp
        && ip_length >= IPV4_HEADER_LEN
        && tcp_length >= TCP_HEADER_LEN
        && size >= MIN_SEGMENT_SIZE;
    let headers = frame.get(..VLAN_ETH_HLEN + ip_length + tcp_length)?;
    let segments = is_valid.then(|| tcp.payload().chunks(size))?;
    let count = segments.len();
    for (number, data) in (0_u16..).zip(segments) {
        let total_length = u16::try_from(ip_length + tcp_length + data.len()).ok()?;
        gateway.send(headers.len() + data.len(), |segment| {
            segment[..headers.len()].copy_from_slice(headers);
            segment[headers.len()..].copy_from_slice(data);
            let mut packet = Ipv4Packet::new_unchecked(&mut segment[VLAN_ETH_HLEN..]);
            packet.set_total_len(total_length);
            packet.set_ident(ip.ident().wrapping_add(number));
            packet.fill_checksum();
            let mut part = TcpPacket::new_unchecked(packet.payload_mut());
            part.set_seq_number(tcp.seq_number() + usize::from(number) * size);
            let is_last = usize::from(number) + 1 == count;
            part.set_fin(tcp.fin() && is_last);
            part.set_psh(tcp.psh() && is_last);
            part.fill_checksum(&ip.src_addr().into(), &ip.dst_addr().into());
        });
    }
    Some(())
}
