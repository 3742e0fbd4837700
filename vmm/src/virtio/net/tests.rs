use std::net::Ipv4Addr;

use proptest::collection::vec;
use proptest::prelude::*;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket, TcpSeqNumber, checksum};

use super::super::test_driver::{Driver, hostile_queue};
use super::*;
use crate::frames::VLAN_ETH_HLEN;

const SOURCE: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 2);
const DESTINATION: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 3);
const ALL_FEATURES: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF | 1 << VIRTIO_NET_F_GUEST_CSUM;

fn device_with_waiting(frame: &[u8]) -> (Net, UnixStream) {
    let (ours, mut gateway) = UnixStream::pair().unwrap();
    let length = u32::try_from(frame.len()).unwrap().to_be_bytes();
    gateway.write_all(&[&length, frame].concat()).unwrap();
    (Net::new(ours).unwrap(), gateway)
}

/// Returns the frames that the gateway gets when the guest sends this one.
fn transmitted(header: &NetHeader, frame: &[u8]) -> Vec<Vec<u8>> {
    let (mut net, gateway) = device_with_waiting(b"");
    let mut driver = Driver::new(2);
    driver.offer(TX_QUEUE, &[header.as_bytes(), frame].concat(), 0);
    driver.run(&mut net).unwrap();
    let (mut inbox, _) = frames::split(gateway).unwrap();
    std::iter::from_fn(|| inbox.receive().unwrap().map(<[u8]>::to_vec)).collect()
}

/// Returns a frame with a FIN, as Linux leaves it to a card: its checksum is only that of the pseudo-header.
fn tcp_frame(data: &[u8]) -> Vec<u8> {
    let mut frame = [&[0; VLAN_ETH_HLEN + 40], data].concat();
    let mut ip = Ipv4Packet::new_unchecked(&mut frame[VLAN_ETH_HLEN..]);
    let header = Ipv4Repr {
        src_addr: SOURCE,
        dst_addr: DESTINATION,
        next_header: IpProtocol::Tcp,
        payload_len: 20 + data.len(),
        hop_limit: 64,
    };
    header.emit(&mut ip, &ChecksumCapabilities::default());
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    tcp.set_header_len(20);
    tcp.set_seq_number(TcpSeqNumber(1000));
    tcp.set_fin(true);
    let length = header.payload_len.try_into().unwrap();
    tcp.set_checksum(checksum::pseudo_header_v4(
        &SOURCE,
        &DESTINATION,
        IpProtocol::Tcp,
        length,
    ));
    frame
}

/// Checks both of a frame's checksums, and returns its sequence number, whether it has a FIN, and its data.
fn verified(frame: &[u8]) -> (i32, bool, &[u8]) {
    let ip = Ipv4Packet::new_checked(&frame[VLAN_ETH_HLEN..]).unwrap();
    let tcp = TcpPacket::new_checked(ip.payload()).unwrap();
    assert!(ip.verify_checksum() && tcp.verify_checksum(&SOURCE.into(), &DESTINATION.into()));
    (tcp.seq_number().0, tcp.fin(), tcp.payload())
}

fn header_for_checksum() -> NetHeader {
    NetHeader {
        flags: VIRTIO_NET_HDR_F_NEEDS_CSUM.try_into().unwrap(),
        csum_start: 38.into(),
        csum_offset: 16.into(),
        ..NetHeader::new_zeroed()
    }
}

#[test]
fn a_frame_without_offloads_is_sent_unchanged() {
    assert_eq!(transmitted(&NetHeader::new_zeroed(), b"out"), [b"out"]);
}

#[test]
fn a_checksum_that_the_guest_left_out_is_filled_in() {
    let frames = transmitted(&header_for_checksum(), &tcp_frame(b"odd"));
    assert_eq!(verified(&frames[0]), (1000, true, &b"odd"[..]));
}

#[test]
fn a_large_tcp_packet_is_cut_into_segments() {
    let header = NetHeader {
        gso_type: VIRTIO_NET_HDR_GSO_TCPV4.try_into().unwrap(),
        gso_size: 8.into(),
        ..header_for_checksum()
    };
    let frames = transmitted(&header, &tcp_frame(b"11111111222222223"));
    let found: Vec<_> = frames.iter().map(|frame| verified(frame)).collect();
    let expected: [(_, _, &[u8]); 3] = [
        (1000, false, b"11111111"),
        (1008, false, b"22222222"),
        (1016, true, b"3"),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_driver_without_the_offloads_gets_a_plain_header() {
    let (mut net, _gateway) = device_with_waiting(b"in");
    let mut driver = Driver::new(2);
    driver.offer(RX_QUEUE, &[], 100);
    driver.run(&mut net).unwrap();
    assert_eq!(
        driver.take(RX_QUEUE).unwrap(),
        b"\0\0\0\0\0\0\0\0\0\0\x01\0in"
    );
}

#[test]
fn a_frame_waits_for_enough_buffers_and_is_spread_over_them() {
    let (mut net, _gateway) = device_with_waiting(b"abcdefghijklmnopqrstuvwxyz");
    let mut driver = Driver::with_features(2, ALL_FEATURES);
    driver.offer(RX_QUEUE, &[], 16);
    driver.offer(RX_QUEUE, &[], 16);
    driver.run(&mut net).unwrap();
    assert_eq!(driver.take(RX_QUEUE), None);
    driver.offer(RX_QUEUE, &[], 16);
    driver.run(&mut net).unwrap();
    let buffers: Vec<_> = std::iter::from_fn(|| driver.take(RX_QUEUE)).collect();
    let expected: [&[u8]; 3] = [
        b"\x02\0\0\0\0\0\0\0\0\0\x03\0abcd",
        b"efghijklmnopqrst",
        b"uvwxyz",
    ];
    assert_eq!(buffers, expected);
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn malformed_chains_do_no_harm(queues in [hostile_queue(), hostile_queue()], has_features: bool) {
        let (mut net, _gateway) = device_with_waiting(&[1; 200]);
        Driver::with_features(2, if has_features { ALL_FEATURES } else { 0 }).attack(&mut net, &queues);
    }

    #[test]
    fn any_header_with_a_damaged_packet_does_no_harm(
        flags in 0..2_u8,
        gso_type in 0..2_u8,
        numbers in [0..200_u16, 0..200, 0..200],
        damage in vec((0..60_usize, any::<u8>()), 0..3),
    ) {
        let [gso_size, csum_start, csum_offset] = numbers.map(Into::into);
        let header = NetHeader { flags, gso_type, gso_size, csum_start, csum_offset, ..NetHeader::new_zeroed() };
        let mut frame = tcp_frame(&[7; 100]);
        for (position, byte) in damage {
            frame[position] = byte;
        }
        prop_assert!(transmitted(&header, &frame).len() <= 13);
    }
}
