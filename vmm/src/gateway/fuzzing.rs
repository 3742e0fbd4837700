//! The gateway against a guest and a peer that send the fuzzer's input. The network is internal, so nothing is dialled.

use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use bulkhead_protocol::{Interface, RESOLVER};

use super::router::Router;
use super::{Change, Message};
use crate::egress::Egress;
use crate::network::{Endpoint, Peer, Settings, link, mac_for};

const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 3);

fn settings(is_limited: bool) -> anyhow::Result<Settings> {
    let interface = Interface {
        vlan: 1,
        mac: mac_for(OWN),
        address: OWN,
        prefix: 24,
        gateway: GATEWAY,
        internal: true,
    };
    let rules = is_limited.then_some(vec!["*.b".parse()?]);
    Ok(Settings {
        endpoints: vec![Endpoint {
            interface,
            network: "n".to_owned(),
            names: vec!["a".to_owned()],
            links: [].into(),
        }],
        egress: Egress {
            rules,
            no_private: false,
        },
        ..Settings::default()
    })
}

/// Most bytes get the headers that take them past the first checks.
fn frame(kind: u8, bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
    let ethernet = [&[0xff; 6][..], &mac_for(OWN), &[0x81, 0, 0, 1]].concat();
    let [high, low] = u16::try_from(20 + bytes.len())?.to_be_bytes();
    let (protocol, destination) = (
        [1, 6, 17][usize::from(kind % 3)],
        [GATEWAY, PEER, RESOLVER, Ipv4Addr::BROADCAST][usize::from(kind % 4)],
    );
    let ip = [8, 0, 0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0];
    Ok(match kind {
        0 => bytes.to_vec(),
        1 => [&ethernet, bytes].concat(),
        _ => [
            &ethernet[..],
            &ip,
            &OWN.octets(),
            &destination.octets(),
            bytes,
        ]
        .concat(),
    })
}

/// The input is a run of packets, each after a kind and a length. Only setting up may fail.
pub fn fuzz_gateway(mut input: &[u8]) -> anyhow::Result<()> {
    let ((wire, mut guest), (ours, peer)) = (UnixStream::pair()?, link()?);
    let (gateway, mut router) = Router::new(wire)?;
    let neighbour = Peer {
        vlan: 1,
        address: PEER,
        mac: mac_for(PEER),
        names: vec!["p".to_owned()],
    };
    for change in [
        Change::Settings(settings(input.len().is_multiple_of(2))?),
        Change::Link(neighbour, ours),
    ] {
        gateway.send(Message::Change(change, mpsc::channel().0));
    }
    while let [kind, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*length).into()));
        if *kind == u8::MAX {
            let _ = rustix::io::write(&peer, bytes);
        } else {
            let frame = frame(*kind, bytes)?;
            guest.write_all(&[&u32::try_from(frame.len())?.to_be_bytes(), &frame[..]].concat())?;
        }
        // A failure here would end the container.
        router.turn(Some(Duration::ZERO))?;
    }
    Ok(())
}
