//! The gateway against a guest that sends anything. Its network here is internal, so no test dials any address.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use bulkhead_protocol::{Interface, RESOLVER};
use hickory_proto::op::{Message as DnsMessage, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use proptest::collection::vec;
use proptest::prelude::*;
use socket2::Socket;

use super::dns::{self, Zone};
use super::link::Link;
use super::packet::Envelope;
use super::router::Router;
use super::{Change, Message};
use crate::frames::{self, Inbox};
use crate::network::{Endpoint, Peer, Settings, link, mac_for};

const OWN: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 2);
const PEER: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 3);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(172, 18, 0, 1);

pub fn interface() -> Interface {
    Interface {
        vlan: 1,
        mac: mac_for(OWN),
        address: OWN,
        prefix: 16,
        gateway: GATEWAY,
        internal: false,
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
        mac: mac_for(PEER),
        names: vec!["db".into(), "Shared_1".into()],
    }
}

struct Bench {
    router: Router,
    guest: UnixStream,
    heard: Inbox,
    peer: Socket,
}

impl Bench {
    fn new() -> Self {
        let ((wire, guest), (ours, theirs)) = (UnixStream::pair().unwrap(), link().unwrap());
        let (gateway, mut router) = Router::new(wire).unwrap();
        let mut settings = settings();
        settings.endpoints[0].interface.internal = true;
        for change in [Change::Settings(settings), Change::Link(peer(), ours)] {
            gateway.send(Message::Change(change, mpsc::channel().0));
        }
        router.turn(Some(Duration::ZERO)).unwrap();
        Self {
            router,
            heard: frames::split(guest.try_clone().unwrap()).unwrap().0,
            guest,
            peer: theirs.into(),
        }
    }

    /// Returns what the peer got.
    fn send(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        self.guest
            .write_all(&[&u32::try_from(frame.len()).unwrap().to_be_bytes(), frame].concat())
            .unwrap();
        self.router.turn(Some(Duration::ZERO)).unwrap();
        let mut packet = [0; 512];
        self.peer
            .read(&mut packet)
            .ok()
            .map(|count| packet[..count].to_vec())
    }
}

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

fn frame(mac: [u8; 6], vlan: u8, packet: &[u8]) -> Vec<u8> {
    [&[0xff; 6][..], &mac, &[0x81, 0, 0, vlan, 0x08, 0], packet].concat()
}

#[test]
fn a_frame_reaches_a_peer_only_with_the_guests_own_tag_and_addresses() {
    let (mut bench, honest) = (Bench::new(), ip(OWN, PEER, 17, b"payload!"));
    assert_eq!(
        bench.send(&frame(mac_for(OWN), 1, &honest)),
        Some(honest.clone())
    );
    assert_eq!(bench.send(&frame(mac_for(OWN), 2, &honest)), None);
    assert_eq!(bench.send(&frame(mac_for(PEER), 1, &honest)), None);
    assert_eq!(
        bench.send(&frame(mac_for(OWN), 1, &ip(GATEWAY, PEER, 17, b"payload!"))),
        None
    );
    let double_tagged = [
        &[0xff; 6][..],
        &mac_for(OWN),
        &[0x81, 0, 0, 1, 0x81, 0, 0, 2, 0x08, 0],
        &honest,
    ]
    .concat();
    assert_eq!(bench.send(&double_tagged), None);
}

#[test]
fn a_peer_cannot_speak_for_another_address() {
    let mut bench = Bench::new();
    for (source, is_delivered) in [(GATEWAY, false), (PEER, true)] {
        bench.peer.send(&ip(source, OWN, 17, b"payload!")).unwrap();
        bench.send(&[]);
        assert_eq!(
            bench.heard.receive().unwrap().is_some(),
            is_delivered,
            "{source}"
        );
    }
}

#[test]
fn a_peer_that_never_reads_is_owed_only_so_much() {
    let (ours, _theirs) = link().unwrap();
    let mut link = Link::new(peer(), ours, Envelope::from_gateway(&interface()));
    (0..1000).for_each(|_| link.send(&[0; 60_000], true));
    assert!((6 << 20..7 << 20).contains(&link.queued), "{}", link.queued);
}

#[test]
fn a_guest_that_never_reads_is_owed_only_so_much() {
    let (wire, guest) = UnixStream::pair().unwrap();
    let (mut outbox, mut heard) = (
        frames::split(wire).unwrap().1,
        frames::split(guest).unwrap().0,
    );
    (0..1000).for_each(|_| outbox.send(60_000, |_| ()));
    let mut hear = || {
        outbox
            .flush()
            .ok()
            .and_then(|()| Some(heard.receive().unwrap()?.len()))
    };
    let owed: usize = std::iter::from_fn(&mut hear).sum();
    assert!((1 << 20..3 << 20).contains(&owed), "{owed}");
}

fn question(name: &str, kind: RecordType) -> DnsMessage {
    let mut message = DnsMessage::query();
    message.metadata.id = 0;
    message.add_query(Query::query(
        Name::from_labels(name.split('.').map(str::as_bytes)).unwrap(),
        kind,
    ));
    message
}

fn look_up(name: &str, kind: RecordType) -> Option<Vec<String>> {
    let answer =
        DnsMessage::from_vec(&Zone::new(&settings(), &[&peer()]).answer(&question(name, kind))?)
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
    assert_eq!(look_up("db", RecordType::AAAA), Some(vec![]));
    assert_eq!(look_up("db.elsewhere", RecordType::A), None);
}

fn damaged(mut bytes: Vec<u8>, changes: Vec<(usize, u8)>, cut: usize) -> Vec<u8> {
    let length = bytes.len();
    changes
        .into_iter()
        .for_each(|(position, byte)| bytes[position % length] = byte);
    bytes.truncate(length.saturating_sub(cut));
    bytes
}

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
    let query = question("db", RecordType::A).to_vec().unwrap();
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
        let mut bench = Bench::new();
        for passed in frames.iter().filter_map(|frame| bench.send(frame)) {
            prop_assert_eq!(&passed[12..16], &OWN.octets());
        }
    }

    #[test]
    fn a_damaged_question_gets_a_sound_answer_or_none(changes in vec(any::<(usize, u8)>(), 0..4), cut in 0..8_usize) {
        let bytes = damaged(question("db.shop", RecordType::A).to_vec().unwrap(), changes, cut);
        if let Some(answer) = dns::parse(&bytes).and_then(|asked| Zone::new(&settings(), &[&peer()]).answer(&asked)) {
            prop_assert!(answer[..2] == bytes[..2] && DnsMessage::from_vec(&answer).is_ok());
        }
    }
}
