//! Tests of the gateway against a guest and a peer that send arbitrary bytes. The guest's network is internal here, so
//! no test dials any address.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use bulkhead_protocol::{Interface, Ipv6Address, RESOLVER};
use hickory_proto::op::{Message as DnsMessage, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use proptest::collection::vec;
use proptest::prelude::*;
use socket2::Socket;

use super::dns::{self, Zone};
use super::event_loop::EventLoop;
use super::frame_writer::FrameWriter;
use super::link::{Link, WhenFull};
use super::{Change, Message};
use crate::frames::{self, Inbox};
use crate::network::{Endpoint, Peer, Settings, link};

const OWN: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 2);
const PEER: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 3);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 1);

fn mac_for(address: Ipv4Addr) -> [u8; 6] {
    Interface::mac_for(address)
}

/// Returns the IPv6 address of the container or gateway that has this IPv4 address.
fn ipv6_of(address: Ipv4Addr) -> Ipv6Addr {
    Ipv6Addr::new(0x2001, 0xdb8, 0x18, 0, 0, 0, 0, address.octets()[3].into())
}

pub fn interface() -> Interface {
    Interface {
        ipv6: Some(Ipv6Address {
            address: ipv6_of(OWN),
            prefix: 64,
            gateway: ipv6_of(GATEWAY),
        }),
        ..Interface::new(1, OWN, 16, GATEWAY)
    }
}

pub fn settings() -> Settings {
    let links = [("database".to_owned(), "db".to_owned())].into();
    let endpoint = Endpoint {
        interface: interface(),
        network: "shop".into(),
        names: vec!["app".into()],
        links,
    };
    let subnets = ["172.18.0.0/16", "172.19.0.0/16"]
        .map(|subnet| subnet.parse().unwrap())
        .to_vec();
    Settings {
        endpoints: vec![endpoint],
        subnets,
        ..Settings::default()
    }
}

fn peer() -> Peer {
    Peer {
        vlan: 1,
        address: PEER,
        further_addresses: vec![ipv6_of(PEER).into(), "169.254.169.254".parse().unwrap()],
        mac: mac_for(PEER),
        names: vec!["db".into(), "Shared_1".into()],
    }
}

/// A gateway that is run by hand, with the guest's end of its network card and one peer's end of a link.
struct Harness {
    event_loop: EventLoop,
    guest: UnixStream,
    to_guest: Inbox,
    peer: Socket,
}

impl Harness {
    fn new() -> Self {
        let (nic, guest) = UnixStream::pair().unwrap();
        let (ours, theirs) = link().unwrap();
        let (gateway, mut event_loop) = EventLoop::new(nic, Default::default()).unwrap();
        let mut settings = settings();
        settings.endpoints[0].interface.internal = true;
        for change in [Change::Settings(settings), Change::Link(peer(), ours)] {
            gateway.send(Message::Change {
                change,
                reply: mpsc::channel().0,
            });
        }
        event_loop.run_once(Some(Duration::ZERO)).unwrap();
        Self {
            event_loop,
            to_guest: frames::split(guest.try_clone().unwrap()).unwrap().0,
            guest,
            peer: theirs.into(),
        }
    }

    /// Sends a frame from the guest, runs the gateway once, and returns the packet that the peer got.
    fn send(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        self.guest
            .write_all(&[&u32::try_from(frame.len()).unwrap().to_be_bytes(), frame].concat())
            .unwrap();
        self.event_loop.run_once(Some(Duration::ZERO)).unwrap();
        let mut packet = [0; 512];
        self.peer
            .read(&mut packet)
            .ok()
            .map(|count| packet[..count].to_vec())
    }
}

/// Builds an IPv4 packet, without a checksum.
fn ip(source: Ipv4Addr, destination: Ipv4Addr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let [high, low] = u16::try_from(20 + payload.len()).unwrap().to_be_bytes();
    [
        &[0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0][..],
        &source.octets(),
        &destination.octets(),
        payload,
    ]
    .concat()
}

/// Builds a tagged Ethernet frame from `mac` around an IPv4 packet.
fn frame(mac: [u8; 6], vlan: u8, packet: &[u8]) -> Vec<u8> {
    [&[0xff; 6][..], &mac, &[0x81, 0, 0, vlan, 0x08, 0], packet].concat()
}

#[test]
fn a_frame_reaches_a_peer_only_with_the_guests_own_tag_and_addresses() {
    let mut harness = Harness::new();
    let honest = ip(OWN, PEER, 17, b"payload!");
    assert_eq!(
        harness.send(&frame(mac_for(OWN), 1, &honest)),
        Some(honest.clone())
    );
    assert_eq!(harness.send(&frame(mac_for(OWN), 2, &honest)), None);
    assert_eq!(harness.send(&frame(mac_for(PEER), 1, &honest)), None);
    assert_eq!(
        harness.send(&frame(mac_for(OWN), 1, &ip(GATEWAY, PEER, 17, b"payload!"))),
        None
    );
    let double_tagged = [
        &[0xff; 6][..],
        &mac_for(OWN),
        &[0x81, 0, 0, 1, 0x81, 0, 0, 2, 0x08, 0],
        &honest,
    ]
    .concat();
    assert_eq!(harness.send(&double_tagged), None);
}

#[test]
fn an_ipv6_packet_reaches_a_peer_only_from_the_guests_own_address() {
    let mut harness = Harness::new();
    for (source, is_delivered) in [(GATEWAY, false), (OWN, true)] {
        let addresses = [ipv6_of(source).octets(), ipv6_of(PEER).octets()].concat();
        let packet = [&[0x60, 0, 0, 0, 0, 0, 59, 64][..], &addresses].concat();
        let frame = [
            &[0xff; 6][..],
            &mac_for(OWN),
            &[0x81, 0, 0, 1, 0x86, 0xdd],
            &packet,
        ]
        .concat();
        assert_eq!(harness.send(&frame).is_some(), is_delivered, "{source}");
    }
}

#[test]
fn a_peers_link_local_address_is_reached_only_from_another() {
    let metadata = Ipv4Addr::new(169, 254, 169, 254);
    let packet = ip(OWN, metadata, 17, b"payload!");
    assert_eq!(Harness::new().send(&frame(mac_for(OWN), 1, &packet)), None);
}

#[test]
fn a_peer_cannot_speak_for_another_address() {
    let mut harness = Harness::new();
    for (source, is_delivered) in [(GATEWAY, false), (PEER, true)] {
        harness
            .peer
            .send(&ip(source, OWN, 17, b"payload!"))
            .unwrap();
        harness.send(&[]);
        assert_eq!(
            harness.to_guest.receive().unwrap().is_some(),
            is_delivered,
            "{source}"
        );
    }
}

#[test]
fn a_peer_that_never_reads_is_owed_only_so_much() {
    let (ours, _theirs) = link().unwrap();
    let mut link = Link::new(peer(), ours, FrameWriter::from_gateway(&interface()));
    for _ in 0..1000 {
        link.send(&[0; 60_000], WhenFull::Queue);
    }
    assert!((6 << 20..7 << 20).contains(&link.queued), "{}", link.queued);
}

#[test]
fn a_guest_that_never_reads_is_owed_only_so_much() {
    let (nic, guest) = UnixStream::pair().unwrap();
    let (_, mut outbox) = frames::split(nic).unwrap();
    let (mut to_guest, _) = frames::split(guest).unwrap();
    for _ in 0..1000 {
        outbox.send(60_000, |_| ());
    }
    let mut receive = || {
        outbox
            .flush()
            .ok()
            .and_then(|()| Some(to_guest.receive().unwrap()?.len()))
    };
    let owed: usize = std::iter::from_fn(&mut receive).sum();
    assert!((1 << 20..3 << 20).contains(&owed), "{owed}");
}

fn dns_query(name: &str, kind: RecordType) -> DnsMessage {
    let mut message = DnsMessage::query();
    message.metadata.id = 0;
    message.add_query(Query::query(
        Name::from_labels(name.split('.').map(str::as_bytes)).unwrap(),
        kind,
    ));
    message
}

/// Returns the records that the DNS server has for a name, or `None` if it would forward the query.
fn look_up(name: &str, kind: RecordType) -> Option<Vec<String>> {
    let answer =
        DnsMessage::from_vec(&Zone::new(&settings(), &[&peer()]).answer(&dns_query(name, kind))?)
            .unwrap();
    assert_eq!(answer.metadata.response_code, ResponseCode::NoError);
    Some(
        answer
            .answers
            .iter()
            .map(|record| record.data.to_string())
            .collect(),
    )
}

#[test]
fn names_aliases_and_links_resolve_in_any_case() {
    for name in ["db", "DB.shop", "shared_1", "database"] {
        assert_eq!(
            look_up(name, RecordType::A).unwrap(),
            ["172.18.0.3"],
            "{name}"
        );
    }
    assert_eq!(
        look_up("3.0.18.172.in-addr.arpa", RecordType::PTR).unwrap(),
        ["db.shop."]
    );
    assert_eq!(look_up("db", RecordType::AAAA).unwrap(), ["2001:db8:18::3"]);
    assert_eq!(look_up("db", RecordType::MX), Some(vec![]));
    assert_eq!(look_up("db.elsewhere", RecordType::A), None);
}

/// Overwrites a byte for each of `changes`, and removes `cut` bytes from the end.
fn damaged(mut bytes: Vec<u8>, changes: Vec<(usize, u8)>, cut: usize) -> Vec<u8> {
    let length = bytes.len();
    for (position, byte) in changes {
        bytes[position % length] = byte;
    }
    bytes.truncate(length.saturating_sub(cut));
    bytes
}

/// Generates the guest's frames: TCP segments, DNS queries, pings and noise, some of them damaged.
fn any_frame() -> impl Strategy<Value = Vec<u8>> {
    let destination = prop::sample::select(vec![
        PEER,
        GATEWAY,
        RESOLVER,
        Ipv4Addr::BROADCAST,
        Ipv4Addr::new(198, 51, 100, 1),
    ]);
    let segment = (any::<u8>(), vec(any::<u8>(), 0..20)).prop_map(|(flags, rest)| {
        (
            6,
            [
                &[4, 0, 0, 53][..],
                &[0; 8],
                &[0x50, flags, 1, 0],
                &[0; 4],
                &rest,
            ]
            .concat(),
        )
    });
    let query = dns_query("db", RecordType::A).to_vec().unwrap();
    let datagram = Just((
        17,
        [
            &[4, 0, 0, 53, 0, u8::try_from(8 + query.len()).unwrap(), 0, 0][..],
            &query,
        ]
        .concat(),
    ));
    let content = prop_oneof![
        segment,
        datagram,
        Just((1, vec![8, 0, 0, 0, 0, 1, 0, 1])),
        (any::<u8>(), vec(any::<u8>(), 0..40))
    ];
    let damage = (
        vec(any::<(usize, u8)>(), 0..3),
        prop_oneof![4 => Just(0), 1 => 0..60_usize],
    );
    (destination, content, damage).prop_map(|(to, (protocol, payload), (changes, cut))| {
        damaged(
            frame(mac_for(OWN), 1, &ip(OWN, to, protocol, &payload)),
            changes,
            cut,
        )
    })
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn whatever_the_guest_sends_a_peer_sees_only_its_address(frames in vec(any_frame(), 1..24)) {
        let mut harness = Harness::new();
        for passed in frames.iter().filter_map(|frame| harness.send(frame)) {
            prop_assert!(passed[0] >> 4 == 4 && passed[12..16] == OWN.octets());
        }
    }

    #[test]
    fn a_damaged_question_gets_a_sound_answer_or_none(changes in vec(any::<(usize, u8)>(), 0..4), cut in 0..8_usize) {
        let bytes = damaged(dns_query("db.shop", RecordType::A).to_vec().unwrap(), changes, cut);
        if let Some(answer) = dns::parse(&bytes).and_then(|asked| Zone::new(&settings(), &[&peer()]).answer(&asked)) {
            prop_assert!(answer[..2] == bytes[..2] && DnsMessage::from_vec(&answer).is_ok());
        }
    }
}
