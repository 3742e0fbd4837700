//! What follows from a container's networks and DNS options: its names, its files in `/etc`, and its gateway's settings.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bulkhead_protocol::{EtcFiles, RESOLVER, ROUTED_RESOLVER, is_link_local};
use bulkhead_vmm::egress::Egress;
use bulkhead_vmm::network::{self, Port, Settings, Transport};
use ipnet::IpNet;

use super::links::Link;
use super::{Record, owner_in};
use crate::error::{Error, Result};
use crate::networks::host::{self, Resolver};
use crate::networks::{
    Addresses, Attachment, BRIDGE, Endpoint, HOST, NONE, Networks, parse_ports, publications,
};

const STANDARD_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    ff00::0\tip6-mcastprefix\nff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n";
/// In `--add-host`, this word stands for the address at which the container reaches the host.
const HOST_GATEWAY: &str = "host-gateway";
const DNS_PORT: u16 = 53;

/// The name of a port's protocol, as in `80/tcp`.
pub fn transport_name(port: Port) -> &'static str {
    if port.transport == Transport::Tcp {
        "tcp"
    } else {
        "udp"
    }
}

/// Refuses an empty value, or one with white space. It goes into a file in `/etc`, where a space or a line break would
/// begin something else.
fn check_word(word: &str, field: &str) -> Result<()> {
    if word.is_empty() || word.contains(char::is_whitespace) {
        return Err(Error::Invalid(format!("invalid {field}: {word:?}")));
    }
    Ok(())
}

/// Checks a container's settings for a network, and replaces the network's id with its name. A network that does not
/// exist is no error yet: as on Docker, it is looked for again at the start.
pub fn check_attachment(networks: &Networks, attachment: &mut Attachment) -> Result<()> {
    if owner_in(&attachment.network).is_some() {
        return Err(Error::invalid("only NetworkMode can name a container"));
    }
    attachment
        .links
        .iter()
        .try_for_each(|link| check_word(link, "Links"))?;
    let Ok(network) = networks.find(&attachment.network) else {
        return Ok(());
    };
    attachment.network.clone_from(&network.spec.name);
    let wanted = [
        (attachment.address.map(IpAddr::V4), &network.addresses),
        (network.chosen_ipv6(attachment), &network.ipv6),
    ];
    let mut wanted = wanted
        .into_iter()
        .filter_map(|(address, among)| Some((address?, among.as_ref())));
    if !network.is_predefined() {
        return wanted.try_for_each(|(address, among)| Addresses::check(among, address));
    }
    let refusal = if wanted.next().is_some() {
        "user specified IP address is supported on user defined networks only"
    } else if !attachment.aliases.is_empty() {
        "network-scoped alias is supported only for containers in user defined networks"
    } else if attachment.network == HOST
        && (attachment.mac.is_some() || !attachment.link_local.is_empty())
    {
        "conflicting options: mac-address or link-local-ip and the network mode"
    } else {
        return Ok(());
    };
    Err(Error::invalid(refusal))
}

impl Record {
    fn is_on(&self, network: &str) -> bool {
        self.attachments
            .iter()
            .any(|attachment| attachment.network == network)
    }

    /// Whether it has `--network host`.
    pub fn is_on_host_network(&self) -> bool {
        self.is_on(HOST)
    }

    /// Whether it has `--network container:NAME`.
    pub fn joins_network(&self) -> bool {
        owner_in(&self.options.network_mode).is_some()
    }

    /// Whether it needs a network device, which it does unless it is on the network `none` or on another container's.
    pub fn has_network_device(&self) -> bool {
        !self.is_on(NONE) && !self.joins_network()
    }

    pub fn exposed_ports(&self) -> impl Iterator<Item = Port> {
        self.config
            .exposed_ports
            .keys()
            .filter_map(|ports| parse_ports(ports))
            .flatten()
    }

    /// The addresses that it has while it runs, each with its attachment. The first has the default route, so the
    /// networks with a way out come first, by their `GwPriority`.
    pub fn endpoints(&self) -> Vec<(&Attachment, &Endpoint)> {
        let mut endpoints: Vec<_> = self
            .attachments
            .iter()
            .filter_map(|attachment| Some((attachment, attachment.endpoint.as_ref()?)))
            .collect();
        endpoints.sort_by_key(|(attachment, endpoint)| {
            (
                endpoint.interface.internal,
                Reverse(attachment.gateway_priority),
            )
        });
        endpoints
    }

    /// Its address on the default bridge, if it runs there.
    pub(super) fn bridge_endpoint(&self) -> Option<&Endpoint> {
        let on_bridge = self
            .attachments
            .iter()
            .find(|attachment| attachment.network == BRIDGE);
        on_bridge?.endpoint.as_ref()
    }

    /// The names by which the others on a network can look it up. As on Docker, the default bridge has none.
    pub fn names_on(&self, attachment: &Attachment) -> Vec<String> {
        let mut names = Vec::new();
        if [BRIDGE, HOST, NONE].contains(&attachment.network.as_str()) {
            return names;
        }
        let all = [self.name.as_str()]
            .into_iter()
            .chain(attachment.aliases.iter().map(String::as_str))
            .chain([self.id.short(), &self.config.hostname]);
        for name in all.map(str::to_owned) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// Parses `--add-host` into names and addresses. An address of `None` is [`HOST_GATEWAY`].
    fn extra_hosts(&self) -> Result<Vec<(&str, Option<IpAddr>)>> {
        let parse = |entry| {
            let invalid =
                || Error::Invalid(format!("invalid ExtraHosts: {entry:?} is not NAME:ADDRESS"));
            let (name, address) = str::split_once(entry, [':', '=']).ok_or_else(invalid)?;
            let address = (address != HOST_GATEWAY)
                .then(|| address.trim_matches(['[', ']']).parse())
                .transpose();
            check_word(name, "ExtraHosts")?;
            Ok((name, address.map_err(|_| invalid())?))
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

    /// Whether it is the idle container whose network namespace Nomad would set up from the host, for a group of tasks.
    fn is_nomads_network_holder(&self) -> bool {
        let allocation = self.config.labels.get("com.hashicorp.nomad.alloc_id");
        allocation.is_some_and(|id| self.name.as_str() == format!("nomad_init_{id}"))
    }

    /// Checks the options that the other functions here later take to be well formed.
    pub fn check_networking(&self) -> Result<()> {
        if self.attachments.len() > usize::from(self.is_on_host_network())
            && (self.is_on_host_network() || self.joins_network())
        {
            return Err(Error::invalid(
                "container sharing network namespace with another container or host cannot be connected to any other network",
            ));
        }
        if self.is_on(NONE) && self.attachments.len() > 1 {
            return Err(Error::invalid(
                "container cannot be connected to multiple networks with one of the networks in private (none) mode",
            ));
        }
        if self.is_nomads_network_holder() {
            return Err(Error::invalid(
                "Nomad's network modes bridge, cni and none need a network namespace on the host, which a VM cannot join: \
                 leave mode out of the group's network block, and list the task's ports in its config",
            ));
        }
        self.options
            .dns_search
            .iter()
            .chain(&self.options.dns_options)
            .try_for_each(|word| check_word(word, "DnsSearch or DnsOptions"))?;
        self.extra_hosts()?;
        self.name_servers()?;
        publications(&self.options.port_bindings, std::iter::empty())?;
        Ok(())
    }

    /// The host's resolver settings, with the container's `--dns`, `--dns-search` and `--dns-option` in their place.
    fn resolver(&self) -> Resolver {
        let host = Resolver::of_host();
        let own = self.name_servers().unwrap_or_default();
        // A lone "." clears the host's list.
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

    /// Whether the container asks its `--dns` servers itself, and not through its gateway. It does if one of them is on
    /// its own loopback, or if it is on no network where containers have names. On the host's network it asks the host's
    /// too, unless it cannot reach one because that is link-local.
    fn bypasses_gateway_resolver(&self) -> bool {
        if self.is_on_host_network() {
            return !self.options.dns.is_empty()
                || !self.resolver().servers.into_iter().any(is_link_local);
        }
        let own = self.name_servers().unwrap_or_default();
        own.iter().any(IpAddr::is_loopback)
            || (!own.is_empty()
                && self
                    .attachments
                    .iter()
                    .all(|attachment| [BRIDGE, NONE].contains(&attachment.network.as_str())))
    }

    /// The contents of its `/etc/hostname`, `/etc/hosts` and `/etc/resolv.conf`.
    pub fn etc_files(&self, networks: &Networks) -> EtcFiles {
        EtcFiles {
            hostname: format!("{}\n", self.config.hostname),
            hosts: self.hosts_file(networks),
            resolv_conf: self.resolv_conf(),
            container_id: self.id.to_string(),
            shared_with: None,
        }
    }

    fn hosts_file(&self, networks: &Networks) -> String {
        let (hostname, domain) = (&self.config.hostname, &self.config.domainname);
        let names = if domain.is_empty() {
            hostname.clone()
        } else {
            format!("{hostname}.{domain} {hostname}")
        };
        let host_gateway = networks
            .find(BRIDGE)
            .ok()
            .and_then(|bridge| Some(bridge.addresses.as_ref()?.gateway));
        // The host has no bridge whose address would lead to it.
        let on_host = self
            .is_on_host_network()
            .then_some(Ipv4Addr::LOCALHOST.into());
        let host_gateway = on_host.or(host_gateway);
        let extra = self
            .extra_hosts()
            .unwrap_or_default()
            .into_iter()
            .filter_map(|(name, address)| Some((address.or(host_gateway)?, name)));
        let own = (self.endpoints().into_iter())
            .map(|(_, endpoint)| &endpoint.interface)
            .filter(|interface| !interface.is_on_host_network())
            .flat_map(|interface| {
                [
                    Some(interface.address.into()),
                    interface.ipv6.map(|ipv6| ipv6.address.into()),
                ]
            })
            .filter_map(|address| Some((address?, names.as_str())));
        let mut hosts = if self.is_on_host_network() {
            format!("{}\n", host::hosts_file().trim_end())
        } else {
            format!("{STANDARD_HOSTS}{}", self.links.hosts)
        };
        for (address, names) in extra.chain(own) {
            hosts += &format!("{address}\t{names}\n");
        }
        hosts
    }

    fn resolv_conf(&self) -> String {
        let mut resolver = self.resolver();
        if !self.bypasses_gateway_resolver() {
            resolver.servers = vec![RESOLVER.into()];
            // A dockerd in the container leaves loopback addresses out of its own containers' files.
            if self.options.privileged && self.is_on(BRIDGE) {
                resolver.servers.push(ROUTED_RESOLVER.into());
            }
            // Without ndots:0, the search domains would be tried before a neighbour's plain name.
            let is_ndots = |option: &String| option.starts_with("ndots:");
            if !self.options.dns_options.iter().any(is_ndots) {
                resolver.options.retain(|option| !is_ndots(option));
                resolver.options.push("ndots:0".to_owned());
            }
        }
        resolver.render()
    }

    /// What the gateway in its runner needs to know.
    pub fn gateway_settings(&self, networks: &Networks) -> Settings {
        let endpoint = |(attachment, endpoint): (&Attachment, &Endpoint)| network::Endpoint {
            interface: endpoint.interface.clone(),
            network: attachment.network.clone(),
            names: self.names_on(attachment),
            links: attachment
                .links
                .iter()
                .map(|text| Link::parse(text))
                .map(|link| (link.alias.to_owned(), link.container.to_owned()))
                .collect(),
        };
        // A `--dns` of loopback means the container's own, and must not become a way to the host's.
        let resolvers = self
            .resolver()
            .servers
            .into_iter()
            .filter(|server| self.options.dns.is_empty() || !server.is_loopback());
        let mut settings = Settings {
            endpoints: self.endpoints().into_iter().map(endpoint).collect(),
            resolvers: resolvers
                .map(|server| SocketAddr::new(server, DNS_PORT))
                .collect(),
            // Whoever allows the host's network means its private addresses too, also under the hardened profile.
            egress: if self.is_on_host_network() {
                Egress::default()
            } else {
                self.policy.egress.clone()
            },
            common_vlan: self
                .bridge_endpoint()
                .map(|endpoint| endpoint.interface.vlan),
            ..Settings::default()
        };
        for subnet in networks.subnets() {
            match subnet {
                IpNet::V4(subnet) => settings.subnets.push(subnet),
                IpNet::V6(subnet) => settings.ipv6_subnets.push(subnet),
            }
        }
        // The first address of each family is the one that counts.
        for (address, _) in host::addresses().into_iter().rev() {
            match address {
                IpAddr::V4(address) => settings.host = Some(address),
                IpAddr::V6(address) => settings.ipv6_host = Some(address),
            }
        }
        settings
    }
}
