//! The entry point of the `gateway` fuzz target, which runs the gateway against a guest and a peer that send the
//! fuzzer's input. The guest's network is internal, so nothing is dialled.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use bulkhead_protocol::{Interface, Ipv6Address, RESOLVER};
use smoltcp::wire::{IPV4_HEADER_LEN, IpProtocol};

use super::event_loop::EventLoop;
use super::{Change, Message};
use crate::egress::Egress;
use crate::network::{Endpoint, Peer, Settings, link};

const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 3);

/// The IPv6 addresses of the gateway, the guest and the peer.
const IPV6: [Ipv6Addr; 3] = [
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1),
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2),
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 3),
];

fn settings(has_allow_list: bool) -> anyhow::Result<Settings> {
    let interface = Interface {
        internal: true,
        ipv6: Some(Ipv6Address {
            address: IPV6[1],
            prefix: 64,
            gateway: IPV6[0],
        }),
        ..Interface::new(1, OWN, 24, GATEWAY)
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
/// also add an IPv4 header or, from 128 on, an IPv6 one, so that most inputs get past the first checks.
fn frame(kind: u8, bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
    let vlan_tag = [0x81, 0, 0, 1];
    let ethernet = [&[0xff; 6][..], &Interface::mac_for(OWN), &vlan_tag].concat();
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
        128.. => {
            let protocol =
                [IpProtocol::Icmpv6, IpProtocol::Tcp, IpProtocol::Udp][usize::from(kind % 3)];
            let start = [
                0x86,
                0xdd,
                0x60,
                0,
                0,
                0,
                0,
                bytes.len().try_into()?,
                protocol.into(),
                255,
            ];
            let destination = IPV6[usize::from(kind % 2) * 2];
            [
                &ethernet[..],
                &start,
                &IPV6[1].octets(),
                &destination.octets(),
                bytes,
            ]
            .concat()
        }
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
        further_addresses: vec![IPV6[2].into()],
        mac: Interface::mac_for(PEER),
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
