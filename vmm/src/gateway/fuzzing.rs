//! The entry point of the `gateway` fuzz target, which runs the gateway against a guest and a peer that send the
//! fuzzer's input. The guest's network is internal, so nothing is dialled.

use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use bulkhead_protocol::{Interface, RESOLVER};
use smoltcp::wire::{IPV4_HEADER_LEN, IpProtocol};

use super::event_loop::EventLoop;
use super::{Change, Message};
use crate::egress::Egress;
use crate::network::{Endpoint, Peer, Settings, link, mac_for};

const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 3);

fn settings(has_allow_list: bool) -> anyhow::Result<Settings> {
    let interface = Interface {
        vlan: 1,
        mac: mac_for(OWN),
        address: OWN,
        prefix: 24,
        gateway: GATEWAY,
        internal: true,
    };
    let rules = has_allow_list.then_some(vec!["*.b".parse()?]);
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

/// Makes a frame of `bytes`. Kind 0 adds nothing, kind 1 adds the Ethernet addresses and the VLAN tag, and the others
/// also add an IPv4 header, so that most inputs get past the first checks.
fn frame(kind: u8, bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
    let vlan_tag = [0x81, 0, 0, 1];
    let ethernet = [&[0xff; 6][..], &mac_for(OWN), &vlan_tag].concat();
    let protocol = [IpProtocol::Icmp, IpProtocol::Tcp, IpProtocol::Udp][usize::from(kind % 3)];
    let destination = [GATEWAY, PEER, RESOLVER, Ipv4Addr::BROADCAST][usize::from(kind % 4)];
    let [high, low] = u16::try_from(IPV4_HEADER_LEN + bytes.len())?.to_be_bytes();
    // The EtherType, and then the IPv4 header up to its addresses.
    let ip = [
        8,
        0,
        0x45,
        0,
        high,
        low,
        0,
        0,
        0,
        0,
        64,
        protocol.into(),
        0,
        0,
    ];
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

/// Runs one fuzz input: a series of packets, each after a byte for its kind and one for its length. Kind 255 comes from
/// the peer, and the others from the guest. No input may cause an error.
pub fn fuzz_gateway(mut input: &[u8]) -> anyhow::Result<()> {
    let (nic, mut guest) = UnixStream::pair()?;
    let (ours, peer) = link()?;
    let (gateway, mut event_loop) = EventLoop::new(nic, Default::default())?;
    let peer_settings = Peer {
        vlan: 1,
        address: PEER,
        mac: mac_for(PEER),
        names: vec!["p".to_owned()],
    };
    for change in [
        Change::Settings(settings(input.len().is_multiple_of(2))?),
        Change::Link(peer_settings, ours),
    ] {
        gateway.send(Message::Change {
            change,
            reply: mpsc::channel().0,
        });
    }
    while let [kind, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*length).into()));
        if *kind == u8::MAX {
            // The link may be full or closed, and a real peer's packet would be lost too.
            let _ = rustix::io::write(&peer, bytes);
        } else {
            let frame = frame(*kind, bytes)?;
            guest.write_all(&[&u32::try_from(frame.len())?.to_be_bytes(), &frame[..]].concat())?;
        }
        // A failure here would end the container.
        event_loop.run_once(Some(Duration::ZERO))?;
    }
    Ok(())
}
