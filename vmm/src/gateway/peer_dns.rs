//! DNS queries to a name server in another container, which `--dns` can name.
//!
//! The host has no route to a container, so such a query goes over the link as a datagram from the guest's own address,
//! and its response is taken off the link before the guest would get it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use super::dns::{self, RESOLVER_TIMEOUT};
use super::link::WhenFull;
use super::packet::{FlowKey, Protocol};
use super::router::Router;
use super::sources::Source;
use super::{Gateway, Message, frame_writer};

/// The source ports of the queries. They lie above those that Linux gives to the guest's own sockets.
const SOURCE_PORTS: RangeInclusive<u16> = 61000..=65535;

/// A query that a DNS thread wants sent to a peer.
pub struct PeerQuery {
    server: IpAddr,
    bytes: Vec<u8>,
    response: Sender<Vec<u8>>,
}

/// The queries that one peer has not answered yet.
#[derive(Default)]
pub struct PendingQueries {
    /// Where each response goes, and since when it has been awaited.
    by_flow: HashMap<FlowKey, (Sender<Vec<u8>>, Instant)>,
    sent: usize,
}

impl PendingQueries {
    /// Passes on a packet from the peer if it is the response to a query, and returns whether it was.
    pub fn take_response(&mut self, key: FlowKey, data: &[u8]) -> bool {
        let Some((response, _)) = self.by_flow.remove(&key) else {
            return false;
        };
        // The thread may have given up just now.
        let _ = response.send(data.to_vec());
        true
    }

    /// Chooses the flow for a new query.
    fn add(&mut self, guest: IpAddr, query: &PeerQuery) -> Option<FlowKey> {
        self.by_flow
            .retain(|_, (_, since)| since.elapsed() < RESOLVER_TIMEOUT);
        self.sent += 1;
        let port = SOURCE_PORTS.clone().nth(self.sent % SOURCE_PORTS.len())?;
        let key = FlowKey {
            protocol: Protocol::Udp,
            guest: SocketAddr::new(guest, port),
            remote: SocketAddr::new(query.server, dns::PORT),
        };
        self.by_flow
            .insert(key, (query.response.clone(), Instant::now()));
        Some(key)
    }
}

impl Gateway {
    /// Sends a query to the peer at `server`, and waits for its response.
    pub(super) fn ask_peer(&self, server: IpAddr, query: &[u8]) -> io::Result<Vec<u8>> {
        let (response, responded) = mpsc::channel();
        self.send(Message::PeerQuery(PeerQuery {
            server,
            bytes: query.to_vec(),
            response,
        }));
        responded
            .recv_timeout(RESOLVER_TIMEOUT)
            .map_err(|_| io::Error::other("no container at that address answered"))
    }
}

impl Router {
    /// Sends a query over the link to its server. It is dropped if the guest itself could not reach that.
    pub fn send_peer_query(&mut self, query: &PeerQuery) {
        let settings = self.settings.clone();
        for interface in settings.interfaces() {
            let is_allowed = settings.common_vlan != Some(interface.vlan)
                || settings
                    .egress
                    .allows_address(query.server, Some(dns::PORT));
            if is_allowed
                && let Some(token) = self.sources.link_token(interface.vlan, query.server)
                && let Some(Source::Link(link)) = self.sources.get_mut(token)
                && let Some((own, _)) = interface.address_and_gateway(query.server)
                && let Some(key) = link.queries.add(own, query)
                && let Some(packet) = frame_writer::udp_packet_from_guest(key, &query.bytes)
            {
                return link.send(&packet, WhenFull::Queue);
            }
        }
    }
}
