//! What a container's networks mean for its names, its files in `/etc` and its gateway.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use bulkhead_protocol::{EtcFiles, RESOLVER};
use bulkhead_vmm::network::{Endpoint, Port, Settings, Transport};
use serde::{Deserialize, Serialize};

use super::{Containers, Record};
use crate::error::{Error, Result};
use crate::networks::host::{self, Resolver};
use crate::networks::{Attachment, BRIDGE, HOST, NONE, Networks, Seat, parse_ports, publications};

const STANDARD_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    ff00::0\tip6-mcastprefix\nff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n";
const HOST_GATEWAY: &str = "host-gateway";
const DNS_PORT: u16 = 53;

/// What `--link` gives a container on the default bridge, which has no name lookup. It is fixed at each start.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Linked {
    hosts: String,
    pub environment: Vec<String>,
}

pub fn transport_name(port: Port) -> &'static str {
    if port.transport == Transport::Tcp {
        "tcp"
    } else {
        "udp"
    }
}

/// The container and the alias of `db:database`, `/db:/app/database` or `db`.
fn split_link(link: &str) -> (&str, &str) {
    let (name, alias) = link.split_once(':').unwrap_or((link, link));
    (
        name.trim_start_matches('/'),
        alias.rsplit('/').next().unwrap_or(alias),
    )
}

/// These go into files where a space or a line break would begin something else.
fn check_word(word: &str, field: &str) -> Result<()> {
    if word.is_empty() || word.contains(char::is_whitespace) {
        return Err(Error::Invalid(format!("invalid {field}: {word:?}")));
    }
    Ok(())
}

/// Puts the network's name in place of its id. One that does not exist is looked for again at start, as on Docker.
pub fn check_attachment(networks: &Networks, attachment: &mut Attachment) -> Result<()> {
    if attachment.network.starts_with("container:") {
        return Err(Error::invalid(
            "Bulkhead does not support NetworkMode container:NAME, since each container has a kernel of its own: \
             put both on a user-defined network (docker network create) and reach the other by name",
        ));
    }
    attachment
        .links
        .iter()
        .try_for_each(|link| check_word(link, "Links"))?;
    let Ok(network) = networks.find(&attachment.network) else {
        return Ok(());
    };
    attachment.network.clone_from(&network.spec.name);
    match (
        attachment.network.as_str(),
        attachment.address.zip(network.addresses.as_ref()),
    ) {
        (HOST, _) => Err(Error::invalid(
            "Bulkhead does not support NetworkMode host, since each container has a kernel of its own: publish \
             ports with -p, and reach the host with --add-host host.docker.internal:host-gateway",
        )),
        (BRIDGE | NONE, _) if attachment.address.is_some() => Err(Error::invalid(
            "user specified IP address is supported on user defined networks only",
        )),
        (BRIDGE | NONE, _) if !attachment.aliases.is_empty() => Err(Error::invalid(
            "network-scoped alias is supported only for containers in user defined networks",
        )),
        (_, Some((address, addresses))) => addresses.check(address),
        (_, None) => Ok(()),
    }
}

impl Record {
    pub fn has_network_device(&self) -> bool {
        !self
            .attachments
            .iter()
            .any(|attachment| attachment.network == NONE)
    }

    pub fn exposed_ports(&self) -> impl Iterator<Item = Port> {
        self.config
            .exposed_ports
            .keys()
            .filter_map(|ports| parse_ports(ports))
            .flatten()
    }

    /// The one with the way out comes first.
    pub fn seats(&self) -> Vec<(&Attachment, &Seat)> {
        let mut seats: Vec<_> = self
            .attachments
            .iter()
            .filter_map(|attachment| Some((attachment, attachment.seat.as_ref()?)))
            .collect();
        seats.sort_by_key(|(_, seat)| seat.interface.internal);
        seats
    }

    pub fn names_on(&self, attachment: &Attachment) -> Vec<String> {
        let mut names = Vec::new();
        let all = [self.name.as_str()]
            .into_iter()
            .chain(attachment.aliases.iter().map(String::as_str))
            .chain([self.id.short(), &self.config.hostname]);
        for name in all
            .filter(|_| ![BRIDGE, NONE].contains(&attachment.network.as_str()))
            .map(str::to_owned)
        {
            names.extend((!names.contains(&name)).then_some(name));
        }
        names
    }

    fn extra_hosts(&self) -> Result<Vec<(&str, Option<IpAddr>)>> {
        let parse = |entry| {
            let invalid =
                || Error::Invalid(format!("invalid ExtraHosts: {entry:?} is not NAME:ADDRESS"));
            let (name, address) = str::split_once(entry, [':', '=']).ok_or_else(invalid)?;
            let address = (address != HOST_GATEWAY)
                .then(|| address.trim_matches(['[', ']']).parse())
                .transpose();
            check_word(name, "ExtraHosts")
                .and(address.map_err(|_| invalid()))
                .map(|address| (name, address))
        };
        self.options
            .extra_hosts
            .iter()
            .map(String::as_str)
            .map(parse)
            .collect()
    }

    fn name_servers(&self) -> Result<Vec<IpAddr>> {
        self.options
            .dns
            .iter()
            .map(|server| {
                server.parse().map_err(|_| {
                    Error::Invalid(format!("invalid Dns: {server:?} is not an address"))
                })
            })
            .collect()
    }

    pub fn check_networking(&self) -> Result<()> {
        if !self.has_network_device() && self.attachments.len() > 1 {
            return Err(Error::invalid(
                "container cannot be connected to multiple networks with one of the networks in private (none) mode",
            ));
        }
        self.options
            .dns_search
            .iter()
            .chain(&self.options.dns_options)
            .try_for_each(|word| check_word(word, "DnsSearch or DnsOptions"))?;
        self.extra_hosts()
            .and(self.name_servers())
            .and(publications(
                &self.options.port_bindings,
                std::iter::empty(),
            ))
            .map(drop)
    }

    /// The host's settings, with the container's own in their place.
    fn resolver(&self) -> Resolver {
        let (host, own) = (Resolver::of_host(), self.name_servers().unwrap_or_default());
        let or_hosts = |own: &[String], hosts| {
            if own.is_empty() {
                hosts
            } else {
                own.iter().filter(|word| *word != ".").cloned().collect()
            }
        };
        Resolver {
            servers: if own.is_empty() { host.servers } else { own },
            search: or_hosts(&self.options.dns_search, host.search),
            options: or_hosts(&self.options.dns_options, host.options),
        }
    }

    /// Whether the container asks its `--dns` servers itself: it has no names to look up, or serves them on loopback.
    fn bypasses_gateway_resolver(&self) -> bool {
        let own = self.name_servers().unwrap_or_default();
        own.iter().any(IpAddr::is_loopback)
            || (!own.is_empty()
                && self
                    .attachments
                    .iter()
                    .all(|attachment| [BRIDGE, NONE].contains(&attachment.network.as_str())))
    }

    pub fn etc_files(&self, networks: &Networks) -> EtcFiles {
        let (hostname, domain) = (&self.config.hostname, &self.config.domainname);
        let names = if domain.is_empty() {
            hostname.clone()
        } else {
            format!("{hostname}.{domain} {hostname}")
        };
        let host_gateway = networks
            .find(BRIDGE)
            .ok()
            .and_then(|bridge| Some(bridge.addresses.as_ref()?.gateway.into()));
        let extra = self
            .extra_hosts()
            .unwrap_or_default()
            .into_iter()
            .filter_map(|(name, address)| Some((address.or(host_gateway)?, name)));
        let own = self
            .seats()
            .into_iter()
            .map(|(_, seat)| (IpAddr::from(seat.interface.address), names.as_str()));
        let mut hosts = format!("{STANDARD_HOSTS}{}", self.linked.hosts);
        extra
            .chain(own)
            .for_each(|(address, names)| writeln!(hosts, "{address}\t{names}").unwrap_or_default());

        let mut resolver = self.resolver();
        if !self.bypasses_gateway_resolver() {
            resolver.servers = vec![RESOLVER.into()];
            // Otherwise a search domain is tried before a neighbour's plain name.
            let has_ndots = self
                .options
                .dns_options
                .iter()
                .any(|option| option.starts_with("ndots:"));
            resolver
                .options
                .retain(|option| has_ndots || !option.starts_with("ndots:"));
            resolver
                .options
                .extend((!has_ndots).then(|| "ndots:0".to_owned()));
        }
        EtcFiles {
            hostname: format!("{hostname}\n"),
            hosts,
            resolv_conf: resolver.render(),
        }
    }

    pub fn gateway_settings(&self, networks: &Networks) -> Settings {
        let endpoint = |(attachment, seat): (&Attachment, &Seat)| Endpoint {
            interface: seat.interface.clone(),
            network: attachment.network.clone(),
            names: self.names_on(attachment),
            links: attachment
                .links
                .iter()
                .map(|link| split_link(link))
                .map(|(name, alias)| (alias.to_owned(), name.to_owned()))
                .collect(),
        };
        // A `--dns` of loopback means the container's own, and must not become a way to the host's.
        let resolvers = self
            .resolver()
            .servers
            .into_iter()
            .filter(|server| self.options.dns.is_empty() || !server.is_loopback());
        Settings {
            endpoints: self.seats().into_iter().map(endpoint).collect(),
            resolvers: resolvers
                .map(|server| SocketAddr::new(server, DNS_PORT))
                .collect(),
            host: host::address(),
            subnets: networks.subnets(),
            egress: self.policy.egress.clone(),
            common_vlan: self
                .seats()
                .iter()
                .find(|(attachment, _)| attachment.network == BRIDGE)
                .map(|(_, seat)| seat.interface.vlan),
        }
    }
}

impl Containers {
    pub(super) fn resolve_links(&self, record: &Record) -> Result<Linked> {
        let mut linked = Linked::default();
        let on_bridge = record
            .attachments
            .iter()
            .filter(|attachment| attachment.network == BRIDGE);
        for (name, alias) in on_bridge
            .flat_map(|attachment| &attachment.links)
            .map(|link| split_link(link))
        {
            let target = self
                .find(name)
                .map_err(|error| {
                    Error::Invalid(format!("could not get container for {name}: {error}"))
                })?
                .view();
            let seat = target
                .seats()
                .into_iter()
                .find(|(attachment, _)| attachment.network == BRIDGE);
            let not_running = || {
                Error::Internal(format!(
                    "Cannot link to a non running container: {} AS {}/{alias}",
                    target.name, record.name
                ))
            };
            let address = seat.ok_or_else(not_running)?.1.interface.address;
            linked.hosts += &format!(
                "{address}\t{alias} {} {}\n",
                target.config.hostname,
                target.name.as_str()
            );

            let mut variables = vec![format!("NAME={}/{alias}", record.name)];
            let mut ports: Vec<_> = target.exposed_ports().collect();
            ports.sort();
            for (index, port) in ports.into_iter().enumerate() {
                let (number, protocol) = (port.number, transport_name(port));
                let (key, url) = (
                    format!("PORT_{number}_{}", protocol.to_uppercase()),
                    format!("{protocol}://{address}:{number}"),
                );
                variables.extend((index == 0).then(|| format!("PORT={url}")));
                variables.extend([
                    format!("{key}={url}"),
                    format!("{key}_ADDR={address}"),
                    format!("{key}_PORT={number}"),
                    format!("{key}_PROTO={protocol}"),
                ]);
            }
            let shared = target
                .config
                .env
                .iter()
                .filter(|entry| !entry.starts_with("PATH=") && !entry.starts_with("HOME="));
            variables.extend(shared.map(|entry| format!("ENV_{entry}")));
            let prefix = alias.to_uppercase().replace('-', "_");
            linked.environment.extend(
                variables
                    .iter()
                    .map(|variable| format!("{prefix}_{variable}")),
            );
        }
        Ok(linked)
    }
}
