//! The container's name server. It knows the containers on shared networks, and passes other questions to the host's
//! resolvers. Each question that has to wait for one gets a thread.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::rdata::{A, PTR};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use socket2::{Domain, Socket, Type};

use super::monitor::Monitor;
use super::screen;
use crate::egress::Egress;
use crate::network::{Endpoint, Peer, Settings};

pub const PORT: u16 = 53;
/// Docker's.
const TIME_TO_LIVE: u32 = 600;
const PATIENCE: Duration = Duration::from_secs(2);
const CLIENT_PATIENCE: Duration = Duration::from_secs(30);
const MAX_THREADS: usize = 128;

/// What the name server knows at one moment.
#[derive(Default)]
pub struct Zone {
    /// By lower-case name, without the final dot.
    addresses: HashMap<String, Vec<Ipv4Addr>>,
    /// By the name under in-addr.arpa.
    pointers: HashMap<String, String>,
    resolvers: Vec<SocketAddr>,
    egress: Egress,
    pub monitor: Arc<Monitor>,
}

impl Zone {
    pub fn new(settings: &Settings, peers: &[&Peer]) -> Self {
        let has_way_out = settings
            .endpoints
            .iter()
            .any(|endpoint| !endpoint.interface.internal);
        let mut zone = Self {
            resolvers: if has_way_out {
                settings.resolvers.clone()
            } else {
                Vec::new()
            },
            egress: settings.egress.clone(),
            ..Self::default()
        };
        // A name on several networks means those on the first.
        for endpoint in settings.endpoints.iter().rev() {
            let found = zone.index(endpoint, peers);
            zone.addresses.extend(found);
        }
        zone
    }

    fn index(&mut self, endpoint: &Endpoint, peers: &[&Peer]) -> HashMap<String, Vec<Ipv4Addr>> {
        let others = peers
            .iter()
            .filter(|peer| peer.vlan == endpoint.interface.vlan)
            .map(|peer| (peer.address, &peer.names));
        let mut found: HashMap<_, Vec<_>> = HashMap::new();
        for (address, names) in others.chain([(endpoint.interface.address, &endpoint.names)]) {
            let linked = endpoint
                .links
                .iter()
                .filter(|(_, real)| names.contains(real))
                .map(|(alias, _)| alias);
            for name in names
                .iter()
                .chain(linked)
                .flat_map(|name| [name.clone(), format!("{name}.{}", endpoint.network)])
            {
                let addresses = found.entry(name.to_lowercase()).or_default();
                addresses.extend((!addresses.contains(&address)).then_some(address));
            }
            let [a, b, c, d] = address.octets();
            let pointer = |name| {
                (
                    format!("{d}.{c}.{b}.{a}.in-addr.arpa"),
                    format!("{name}.{}.", endpoint.network),
                )
            };
            self.pointers.extend(names.first().map(pointer));
        }
        found
    }

    /// The answer, if the question is about one of our names.
    pub fn answer(&self, question: &Message) -> Option<Vec<u8>> {
        let query = question.queries.first()?;
        let labels: Vec<_> = query.name.iter().map(String::from_utf8_lossy).collect();
        let name = labels.join(".").to_lowercase();
        let data = match (query.query_type, self.addresses.get(&name)) {
            (RecordType::A, Some(addresses)) => {
                let mut data: Vec<_> = addresses
                    .iter()
                    .map(|address| RData::A(A(*address)))
                    .collect();
                // Clients take the first, so replicas share the load.
                data.rotate_left(usize::from(question.metadata.id) % addresses.len());
                data
            }
            // The name exists, so musl must not hear that it does not when it asks for AAAA too.
            (_, Some(_)) => Vec::new(),
            (RecordType::PTR, None) => vec![RData::PTR(PTR(Name::from_labels(
                self.pointers
                    .get(&name)?
                    .split_terminator('.')
                    .map(str::as_bytes),
            )
            .ok()?))],
            (_, None) => return None,
        };
        let records = data
            .into_iter()
            .map(|data| Record::from_rdata(query.name.clone(), TIME_TO_LIVE, data));
        Some(respond(question, ResponseCode::NoError, records.collect()))
    }

    /// For a question that is not about one of our names.
    pub fn forward(&self, question: &Message, bytes: &[u8], kind: Type) -> Vec<u8> {
        let ask = |bytes: &[u8]| self.ask_resolvers(question, bytes, kind);
        if self.egress.rules.is_some() {
            screen::resolve(&self.egress, &self.monitor, question, ask)
        } else {
            ask(bytes)
        }
    }

    /// Asks the resolvers in turn, until one gives an answer that is not its own failure.
    fn ask_resolvers(&self, question: &Message, bytes: &[u8], kind: Type) -> Vec<u8> {
        let is_settled = |answer: &Vec<u8>| {
            let code = answer
                .get(3)
                .map(|flags| ResponseCode::from(0, flags & 0xf));
            !matches!(
                code,
                None | Some(ResponseCode::ServFail | ResponseCode::Refused)
            )
        };
        let mut answers = self
            .resolvers
            .iter()
            .filter_map(|resolver| exchange(*resolver, bytes, kind).ok());
        answers
            .find(is_settled)
            .unwrap_or_else(|| respond(question, ResponseCode::ServFail, Vec::new()))
    }

    /// Serves a connection to the name server.
    pub fn converse(&self, mut guest: UnixStream) -> io::Result<()> {
        guest.set_read_timeout(Some(CLIENT_PATIENCE))?;
        guest.set_write_timeout(Some(CLIENT_PATIENCE))?;
        loop {
            let bytes = read_prefixed(&mut guest)?;
            let question = parse(&bytes).ok_or(io::ErrorKind::InvalidData)?;
            write_prefixed(
                &mut guest,
                &self
                    .answer(&question)
                    .unwrap_or_else(|| self.forward(&question, &bytes, Type::STREAM)),
            )?;
        }
    }
}

pub fn parse(bytes: &[u8]) -> Option<Message> {
    Message::from_vec(bytes).ok().filter(|message| {
        message.metadata.message_type == MessageType::Query && message.queries.len() == 1
    })
}

pub fn respond(question: &Message, code: ResponseCode, answers: Vec<Record>) -> Vec<u8> {
    let mut response = Message::error_msg(question.metadata.id, OpCode::Query, code);
    (
        response.metadata.recursion_desired,
        response.metadata.recursion_available,
    ) = (question.metadata.recursion_desired, true);
    (response.queries, response.answers) = (question.queries.clone(), answers);
    response.to_vec().unwrap_or_default()
}

fn read_prefixed(mut source: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    source.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    source.read_exact(&mut message).map(|()| message)
}

fn write_prefixed(mut sink: impl Write, message: &[u8]) -> io::Result<()> {
    sink.write_all(
        &[
            &u16::try_from(message.len())
                .map_err(io::Error::other)?
                .to_be_bytes(),
            message,
        ]
        .concat(),
    )
}

fn exchange(resolver: SocketAddr, question: &[u8], kind: Type) -> io::Result<Vec<u8>> {
    let mut socket = Socket::new(Domain::for_address(resolver), kind, None)?;
    // The write timeout bounds the connect too.
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(&resolver.into())?;
    if kind == Type::STREAM {
        return write_prefixed(&mut socket, question).and_then(|()| read_prefixed(socket));
    }
    socket.send(question)?;
    let mut answer = vec![0; u16::MAX.into()];
    let count = socket.read(&mut answer)?;
    Ok(answer[..count].to_vec())
}

/// Bounds the threads that a guest's questions can start.
#[derive(Default)]
pub struct Workers(Arc<()>);

impl Workers {
    /// With too many at work, `work` is dropped, and the guest asks again.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        if Arc::strong_count(&self.0) <= MAX_THREADS {
            let place = self.0.clone();
            let _ = crate::spawn("dns", move || (work(), drop(place)));
        }
    }
}
