//! The container's DNS server. It answers for the containers on shared networks, and forwards other queries to the
//! host's resolvers. Forwarding blocks, so each such query gets a thread.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::is_link_local;
use hickory_proto::op::{Edns, Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use socket2::{Domain, Socket, Type};
use tracing::{debug, warn};

use super::monitor::Monitor;
use super::{Gateway, dns_filter, nat};
use crate::egress::Egress;
use crate::network::{Endpoint, Peer, Settings};

/// The port of DNS, over UDP and TCP.
pub const PORT: u16 = 53;
/// The time to live of containers' records, in seconds, as in Docker's DNS server.
const TTL: u32 = 600;
/// How long each step of an exchange with a resolver may take before the next resolver is tried.
pub const RESOLVER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the guest's TCP connection to the server may stall.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_THREADS: usize = 128;

/// The DNS server's names and settings. It is immutable, so that threads can share it, and is replaced on any change.
#[derive(Default)]
pub struct Zone {
    /// The A and AAAA records, by lower-case name without the final dot.
    addresses: HashMap<String, Vec<IpAddr>>,
    /// The PTR records, by their name under `in-addr.arpa` or `ip6.arpa`.
    pointers: HashMap<String, String>,
    /// The resolvers that the container can reach, in the order in which they are asked.
    resolvers: Vec<Resolver>,
    /// The way to a resolver in another container.
    pub gateway: Option<Gateway>,
    egress: Egress,
    /// Learns the addresses of allowed names, and the names that were refused.
    pub monitor: Arc<Monitor>,
}

/// A server to which queries are forwarded.
#[derive(Clone, Copy, Debug)]
enum Resolver {
    /// One that the host dials.
    Outside(SocketAddr),
    /// One in a container on a shared network.
    Peer(IpAddr),
}

impl Resolver {
    /// Finds the way to the server at `address`. Internal networks have none to the outside.
    fn at(address: SocketAddr, settings: &Settings) -> Option<Self> {
        let way_out = settings.interfaces().find(|interface| !interface.internal);
        let ip = address.ip();
        if (settings.interfaces()).any(|own| nat::is_on_link(own, ip) && !nat::is_gateway(own, ip))
        {
            return Some(Self::Peer(ip));
        }
        if settings.all_subnets().any(|subnet| subnet.contains(&ip)) {
            let host = nat::destination(settings, way_out?, ip)?;
            return Some(Self::Outside(SocketAddr::new(host, address.port())));
        }
        way_out.map(|_| Self::Outside(address))
    }
}

impl Zone {
    /// Collects the names of the container itself and of its `peers`.
    pub fn new(settings: &Settings, peers: &[&Peer]) -> Self {
        let mut zone = Self {
            egress: settings.egress.clone(),
            ..Self::default()
        };
        let resolvers = settings.resolvers.iter();
        zone.resolvers = resolvers
            .filter_map(|address| Resolver::at(*address, settings))
            .collect();
        // A name that exists on several networks means the containers on the first, so that one is added last.
        for endpoint in settings.endpoints.iter().rev() {
            zone.add_network(endpoint, peers);
        }
        zone
    }

    /// Adds the records of one network, replacing those that have the same names.
    fn add_network(&mut self, endpoint: &Endpoint, peers: &[&Peer]) {
        let network = &endpoint.network;
        let interface = &endpoint.interface;
        let own = [interface.address.into()]
            .into_iter()
            .chain(interface.further_addresses());
        let members = peers
            .iter()
            .filter(|peer| peer.vlan == interface.vlan)
            .flat_map(|peer| peer.addresses().map(|address| (address, &peer.names)))
            .chain(own.map(|address| (address, &endpoint.names)))
            .filter(|(address, _)| !is_link_local(*address));
        let mut records: HashMap<String, Vec<IpAddr>> = HashMap::new();
        for (address, names) in members {
            let link_aliases = endpoint
                .links
                .iter()
                .filter(|(_, target)| names.contains(target))
                .map(|(alias, _)| alias);
            for name in names.iter().chain(link_aliases) {
                for name in [name.clone(), format!("{name}.{network}")] {
                    let addresses = records.entry(name.to_lowercase()).or_default();
                    if !addresses.contains(&address) {
                        addresses.push(address);
                    }
                }
            }
            if let Some(name) = names.first() {
                let reverse = Name::from(address).to_ascii();
                let reverse = reverse.trim_end_matches('.').to_owned();
                self.pointers.insert(reverse, format!("{name}.{network}."));
            }
        }
        self.addresses.extend(records);
    }

    /// Returns the encoded response, if `query` is about a container's name or address.
    pub fn answer(&self, query: &Message) -> Option<Vec<u8>> {
        let question = query.queries.first()?;
        let labels: Vec<_> = question.name.iter().map(String::from_utf8_lossy).collect();
        let name = labels.join(".").to_lowercase();
        let data = match (question.query_type, self.addresses.get(&name)) {
            // A name that lacks this type gets no records. musl asks for AAAA too, and NXDOMAIN would fail its lookup.
            (wanted, Some(addresses)) => {
                let all = addresses.iter().map(|address| RData::from(*address));
                let mut data: Vec<_> = all.filter(|data| data.record_type() == wanted).collect();
                // Clients take the first address, so rotating them makes replicas share the load.
                let turn = usize::from(query.metadata.id).checked_rem(data.len());
                data.rotate_left(turn.unwrap_or(0));
                data
            }
            (RecordType::PTR, None) => {
                let labels = self.pointers.get(&name)?.split_terminator('.');
                let target = Name::from_labels(labels.map(str::as_bytes)).ok()?;
                vec![RData::PTR(PTR(target))]
            }
            (_, None) => return None,
        };
        let records = data
            .into_iter()
            .map(|data| Record::from_rdata(question.name.clone(), TTL, data));
        Some(respond(query, ResponseCode::NoError, records.collect()))
    }

    /// Gets the response to `query`, whose encoding is `bytes`, from the host's resolvers, within the container's
    /// allow-list. `socket_type` is the guest's own choice of UDP or TCP. This blocks.
    pub fn forward(&self, query: &Message, bytes: &[u8], socket_type: Type) -> Vec<u8> {
        let ask = |bytes: &[u8]| self.ask_resolvers(query, bytes, socket_type);
        if self.egress.rules.is_some() {
            return dns_filter::resolve(&self.egress, &self.monitor, query, ask);
        }
        let response = ask(bytes);
        // The container may be given an allow-list later, which keeps the connections to its names.
        if let Ok(parsed) = Message::from_vec(&response) {
            dns_filter::record_resolutions(&self.monitor, query, &parsed);
        }
        response
    }

    /// Asks the resolvers in turn, until one gives a response that is not a failure of its own.
    fn ask_resolvers(&self, query: &Message, bytes: &[u8], socket_type: Type) -> Vec<u8> {
        for resolver in &self.resolvers {
            let asked = match (*resolver, &self.gateway) {
                (Resolver::Outside(address), _) => exchange(address, bytes, socket_type),
                (Resolver::Peer(address), Some(gateway)) => {
                    gateway.ask_peer(address, &as_datagram(bytes, socket_type))
                }
                (Resolver::Peer(_), None) => continue,
            };
            match asked {
                Ok(response) => match response_code(&response) {
                    code @ (None | Some(ResponseCode::ServFail | ResponseCode::Refused)) => {
                        debug!(?resolver, ?code, "a DNS resolver could not answer");
                    }
                    Some(_) => return response,
                },
                Err(error) => warn!(?resolver, %error, "could not query a DNS resolver"),
            }
        }
        respond(query, ResponseCode::ServFail, Vec::new())
    }

    /// Serves the queries on one TCP connection. It ends only with an error, which is `UnexpectedEof` when the guest
    /// closes.
    pub fn serve_tcp(&self, mut guest: UnixStream) -> io::Result<()> {
        guest.set_read_timeout(Some(CLIENT_TIMEOUT))?;
        guest.set_write_timeout(Some(CLIENT_TIMEOUT))?;
        loop {
            let bytes = read_prefixed(&mut guest)?;
            let query = parse(&bytes).ok_or(io::ErrorKind::InvalidData)?;
            let response = self
                .answer(&query)
                .unwrap_or_else(|| self.forward(&query, &bytes, Type::STREAM));
            write_prefixed(&mut guest, &response)?;
        }
    }
}

/// Decodes a message, if it is a query with exactly one question.
pub fn parse(bytes: &[u8]) -> Option<Message> {
    Message::from_vec(bytes).ok().filter(|message| {
        message.metadata.message_type == MessageType::Query && message.queries.len() == 1
    })
}

/// Encodes a response to `query`.
pub fn respond(query: &Message, code: ResponseCode, answers: Vec<Record>) -> Vec<u8> {
    let mut response = Message::error_msg(query.metadata.id, OpCode::Query, code);
    response.metadata.recursion_desired = query.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    response.queries = query.queries.clone();
    response.answers = answers;
    response.to_vec().unwrap_or_else(|error| {
        warn!(%error, "could not encode a DNS response");
        Vec::new()
    })
}

/// Readies a query to be sent by UDP. One that came by TCP may need a long response, so it offers room for that (RFC 6891).
fn as_datagram(bytes: &[u8], socket_type: Type) -> Vec<u8> {
    let enlarged = parse(bytes)
        .filter(|_| socket_type == Type::STREAM)
        .and_then(|mut query| {
            query
                .edns
                .get_or_insert_with(Edns::new)
                .set_max_payload(u16::MAX);
            query.to_vec().ok()
        });
    enlarged.unwrap_or_else(|| bytes.to_vec())
}

/// Returns the RCODE of an encoded response: the low four bits of its fourth byte (RFC 1035, 4.1.1).
fn response_code(response: &[u8]) -> Option<ResponseCode> {
    Some(ResponseCode::from(0, response.get(3)? & 0xf))
}

/// Reads a message from a TCP stream, where its length comes first in two bytes (RFC 1035, 4.2.2).
fn read_prefixed(mut source: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    source.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    source.read_exact(&mut message)?;
    Ok(message)
}

/// Writes a message to a TCP stream, after its length.
fn write_prefixed(mut sink: impl Write, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    sink.write_all(&[&length.to_be_bytes(), message].concat())
}

/// Sends one query to a resolver from a new socket, and returns its response.
fn exchange(resolver: SocketAddr, query: &[u8], socket_type: Type) -> io::Result<Vec<u8>> {
    let mut socket = Socket::new(Domain::for_address(resolver), socket_type, None)?;
    // The write timeout bounds the connect too.
    socket.set_write_timeout(Some(RESOLVER_TIMEOUT))?;
    socket.set_read_timeout(Some(RESOLVER_TIMEOUT))?;
    socket.connect(&resolver.into())?;
    if socket_type == Type::STREAM {
        write_prefixed(&mut socket, query)?;
        return read_prefixed(socket);
    }
    socket.send(query)?;
    let mut response = vec![0; u16::MAX.into()];
    let count = socket.read(&mut response)?;
    Ok(response[..count].to_vec())
}

/// Starts the threads for a guest's queries, at most `MAX_THREADS` at a time.
#[derive(Default)]
pub struct Workers {
    /// Each thread holds a clone, so the reference count counts them.
    permits: Arc<()>,
}

impl Workers {
    /// Runs `work` on a new thread. If that is not possible it is dropped, and the guest's resolver retries.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        if Arc::strong_count(&self.permits) > MAX_THREADS {
            warn!("dropped a DNS query: {MAX_THREADS} are already waiting");
            return;
        }
        let permit = self.permits.clone();
        let spawned = crate::spawn("dns", move || {
            work();
            drop(permit);
        });
        if let Err(error) = spawned {
            warn!(%error, "dropped a DNS query: could not start a thread");
        }
    }
}
