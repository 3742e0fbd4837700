//! Published ports. The daemon binds them, so that a taken one fails the start, and the runner serves them.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use bulkhead_vmm::network::{Port, Transport};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use crate::error::{Error, Result};

/// How often the kernel is asked for a free port. The one that it picks for IPv4 may be taken on IPv6.
const TRIES_FOR_ANY_PORT: usize = 16;

/// `HostConfig.PortBindings`: where to publish each of the container's ports, such as `80/tcp`.
pub type PortBindings = BTreeMap<String, Option<Vec<PortBinding>>>;

/// Where on the host a request asks for one of the container's ports to be published.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct PortBinding {
    /// Empty for all of the host's addresses.
    pub host_ip: String,
    /// A number or a range, or empty for any free port.
    pub host_port: String,
}

/// A port of a running container and the host's address that leads to it. It is stored in the container's record.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Published {
    pub port: Port,
    pub host: SocketAddr,
}

/// One port to publish, on the first of `numbers` that is free on all of `addresses`.
pub struct Publication {
    port: Port,
    addresses: Vec<IpAddr>,
    numbers: RangeInclusive<u16>,
}

/// Parses `80` or `8000-8080`.
fn numbers(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}

/// Parses `80`, `53/udp` or `8000-8080/tcp` into its ports.
pub fn parse_ports(text: &str) -> Option<impl Iterator<Item = Port> + use<>> {
    let (range, transport) = match text.to_lowercase().split_once('/').unwrap_or((text, "tcp")) {
        (range, "tcp") => (numbers(range)?, Transport::Tcp),
        (range, "udp") => (numbers(range)?, Transport::Udp),
        _ => return None,
    };
    Some(range.map(move |number| Port { number, transport }))
}

/// Lists what `bindings` ask to publish. Each port in `also` that has no binding is published on any free port, as
/// `--publish-all` does.
pub fn publications(
    bindings: &PortBindings,
    also: impl Iterator<Item = Port>,
) -> Result<Vec<Publication>> {
    let everywhere = || vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let mut found = Vec::new();
    for (ports, binding) in bindings
        .iter()
        .flat_map(|(ports, list)| list.iter().flatten().map(move |binding| (ports, binding)))
    {
        let invalid = |what: &str| {
            Error::Invalid(format!(
                "invalid port specification {what:?} in PortBindings: Bulkhead has tcp and udp"
            ))
        };
        let addresses = match binding.host_ip.as_str() {
            "" => everywhere(),
            address => vec![address.parse().map_err(|_| invalid(address))?],
        };
        let numbers = if binding.host_port.is_empty() {
            0..=0
        } else {
            numbers(&binding.host_port).ok_or_else(|| invalid(&binding.host_port))?
        };
        let ports = parse_ports(ports).ok_or_else(|| invalid(ports))?;
        found.extend(ports.map(|port| Publication {
            port,
            addresses: addresses.clone(),
            numbers: numbers.clone(),
        }));
    }
    let unbound: Vec<_> = also
        .filter(|port| !found.iter().any(|bound| bound.port == *port))
        .collect();
    found.extend(unbound.into_iter().map(|port| Publication {
        port,
        addresses: everywhere(),
        numbers: 0..=0,
    }));
    Ok(found)
}

fn listen(transport: Transport, address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(
        Domain::for_address(address),
        if transport == Transport::Tcp {
            Type::STREAM
        } else {
            Type::DGRAM
        },
        None,
    )?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    // For UDP this would let two containers share the port.
    socket.set_reuse_address(transport == Transport::Tcp)?;
    socket.bind(&address.into())?;
    if transport == Transport::Tcp {
        socket.listen(4096)?;
    }
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

impl Publication {
    /// Binds the host's sockets for this port: one for each address.
    pub fn bind(&self) -> Result<Vec<(Published, OwnedFd)>> {
        let tries = if self.numbers == (0..=0) {
            TRIES_FOR_ANY_PORT
        } else {
            1
        };
        let mut outcome = Ok(Vec::new());
        for number in self
            .numbers
            .clone()
            .flat_map(|number| std::iter::repeat_n(number, tries))
        {
            outcome = self.bind_number(number);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn bind_number(&self, mut number: u16) -> Result<Vec<(Published, OwnedFd)>> {
        let mut bound = Vec::new();
        for wanted in &self.addresses {
            let wanted = SocketAddr::new(*wanted, number);
            let cause = match listen(self.port.transport, wanted) {
                Ok((socket, host)) => {
                    number = host.port();
                    bound.push((
                        Published {
                            port: self.port,
                            host,
                        },
                        socket.into(),
                    ));
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    "port is already allocated".to_owned()
                }
                // The host has no IPv6.
                Err(_) if !bound.is_empty() => continue,
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    "only root may use a port below net.ipv4.ip_unprivileged_port_start".to_owned()
                }
                Err(error) => error.to_string(),
            };
            return Err(Error::Internal(format!(
                "Bind for {wanted} failed: {cause}"
            )));
        }
        Ok(bound)
    }
}
