//! Which running containers are on each network, and the links between their runners.
//!
//! Every two containers on a network share a socket pair, their *link*, which carries their packets.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::{Interface, Ipv6Address};
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::network::{self, Peer};
use futures_util::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Addresses, HOST, Network, Networks, State, host};
use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::lock;

/// How long a peer's runner may take to answer. One that is stuck must not keep others from starting.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// The delays between attempts to make a link. Each is twice the last.
const FIRST_LINK_DELAY: Duration = Duration::from_millis(500);
const MAX_LINK_DELAY: Duration = Duration::from_secs(10);
/// How many peers are spoken to at once.
const CONCURRENT_LINKS: usize = 16;

/// A container's settings for one network, which it has whether or not it runs. They are stored in its record, so
/// their serialized names must never change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attachment {
    /// The network's name. It is not its id, so that the attachment holds if the network is removed and made again.
    pub network: String,
    pub aliases: Vec<String>,
    /// The entries of `--link`, each `container:alias`.
    pub links: Vec<String>,
    /// The addresses that the user asked for.
    pub address: Option<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6_address: Option<Ipv6Addr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub link_local: Vec<IpAddr>,
    pub mac: Option<[u8; 6]>,
    /// Driver options, which have no effect and are only kept for inspect.
    pub options: BTreeMap<String, String>,
    /// Of a container's networks, the one with the highest priority has its default route.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub gateway_priority: i64,
    /// What the container has on the network while it runs.
    #[serde(rename = "seat")]
    pub endpoint: Option<Endpoint>,
}

fn is_zero(number: &i64) -> bool {
    *number == 0
}

/// A running container's address on a network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub id: Id,
    pub network: Id,
    pub interface: Interface,
}

/// A running container on one network, as the other containers there need to know it.
#[derive(Clone)]
pub struct Member {
    pub container: Id,
    pub container_name: String,
    pub endpoint: Endpoint,
    /// The names by which the others can look it up.
    pub names: Vec<String>,
    /// Its runner, from when the runner's gateway knows the network and so can be given links. On the host's network
    /// there are no links, and so this stays `None`.
    pub runner: Option<Arc<Runner>>,
}

impl Member {
    /// Describes `other` for this member's gateway.
    fn describe_peer(&self, other: &Self) -> Peer {
        let interface = &other.endpoint.interface;
        Peer {
            vlan: self.endpoint.interface.vlan,
            address: interface.address,
            further_addresses: interface.further_addresses().collect(),
            mac: interface.mac,
            names: other.names.clone(),
        }
    }

    /// Gives this member's gateway its end of the link to `other`.
    async fn link_to(&self, other: &Self, end: OwnedFd) -> Result<()> {
        match &self.runner {
            Some(runner) => Ok(runner.link(self.describe_peer(other), end).await?),
            None => Ok(()),
        }
    }
}

impl State {
    /// Returns a free address among `addresses`, with their gateway and the length of their prefix.
    fn allocate(
        &self,
        addresses: &Addresses,
        wanted: Option<IpAddr>,
    ) -> Result<(IpAddr, IpAddr, u8)> {
        let in_use = |address| {
            let mut interfaces = self.members.iter().map(|member| &member.endpoint.interface);
            interfaces.any(|other| !other.is_on_host_network() && other.has_address(address))
        };
        let address = addresses.allocate(wanted, in_use)?;
        Ok((address, addresses.gateway, addresses.subnet.prefix_len()))
    }

    /// Chooses the addresses of a container's interface on a network that has subnets.
    fn new_interface(
        &self,
        network: &Network,
        attachment: &Attachment,
        vlan: u16,
    ) -> Result<Interface> {
        let allocate = |addresses: &Option<Addresses>, wanted: Option<IpAddr>| {
            wanted
                .map(|wanted| Addresses::check(addresses.as_ref(), wanted))
                .transpose()?;
            addresses
                .as_ref()
                .map(|addresses| self.allocate(addresses, wanted))
                .transpose()
        };
        let Some((IpAddr::V4(address), IpAddr::V4(gateway), prefix)) =
            allocate(&network.addresses, attachment.address.map(IpAddr::V4))?
        else {
            return Err(Error::Invalid(format!(
                "network {} has no addresses",
                network.spec.name
            )));
        };
        let ipv6 = match allocate(&network.ipv6, network.chosen_ipv6(attachment))? {
            Some((IpAddr::V6(address), IpAddr::V6(gateway), prefix)) => Some(Ipv6Address {
                address,
                prefix,
                gateway,
            }),
            _ => None,
        };
        let plain = Interface::new(vlan, address, prefix, gateway);
        Ok(Interface {
            mac: attachment.mac.unwrap_or(plain.mac),
            internal: network.spec.internal,
            ipv6,
            link_local: attachment.link_local.clone(),
            ..plain
        })
    }
}

impl Networks {
    /// Gives a container an address on a network, which it keeps until it leaves. `vlan` is the tag that the network has
    /// on the container's one network device.
    pub fn reserve(&self, container: &Id, attachment: &Attachment, vlan: u16) -> Result<Endpoint> {
        let mut state = lock(&self.state);
        let network = state.find(&attachment.network)?;
        let interface = match network.spec.name.as_str() {
            HOST => Interface {
                host_addresses: Some(host::addresses()),
                ..Interface::new(vlan, Ipv4Addr::UNSPECIFIED, 32, Ipv4Addr::UNSPECIFIED)
            },
            _ => state.new_interface(&network, attachment, vlan)?,
        };
        let endpoint = Endpoint {
            id: Id::random(),
            network: network.id.clone(),
            interface,
        };
        state.members.push(Member {
            container: container.clone(),
            container_name: String::new(),
            endpoint: endpoint.clone(),
            names: Vec::new(),
            runner: None,
        });
        self.emit_event(&network, "connect", Some(container));
        Ok(endpoint)
    }

    /// Replaces what is known of a member, and returns its peers: the others on its network that can be linked to. Both
    /// happen under one lock, so of two containers that join at once, the later one sees the earlier.
    pub fn update_member(&self, member: Member) -> Vec<Member> {
        let mut state = lock(&self.state);
        state
            .members
            .retain(|other| other.endpoint.id != member.endpoint.id);
        let peers = state.members.iter().filter(|other| {
            other.endpoint.network == member.endpoint.network && other.runner.is_some()
        });
        let peers = peers.cloned().collect();
        state.members.push(member);
        peers
    }

    /// Updates a member, and links it to each of its peers.
    pub async fn link_to_peers(self: &Arc<Self>, member: Member) {
        let link = |peer: Member| {
            let (tried, first_outcome) = oneshot::channel();
            let ends = [member.endpoint.id.clone(), peer.endpoint.id];
            tokio::spawn(self.clone().link_until_done(ends, tried));
            first_outcome.map(|outcome| outcome.unwrap_or(Ok(())))
        };
        self.tell_peers(&member, link).await;
    }

    /// Links the members that have these two endpoints, and tries again for as long as that fails and both are there.
    /// `tried` gets the outcome of the first attempt.
    async fn link_until_done(self: Arc<Self>, ends: [Id; 2], tried: oneshot::Sender<Result<()>>) {
        let find = |id: &Id| {
            lock(&self.state)
                .members
                .iter()
                .find(|member| member.endpoint.id == *id)
                .cloned()
        };
        let mut tried = Some(tried);
        let mut delay = FIRST_LINK_DELAY;
        while let [Some(member), Some(peer)] = ends.each_ref().map(find) {
            let link = async {
                let (ours, theirs) = network::link().context("create a link")?;
                member.link_to(&peer, ours).await?;
                peer.link_to(&member, theirs).await
            };
            let outcome = link.await;
            if let Some(tried) = tried.take() {
                // The start does not wait for a peer that is slow.
                let _ = tried.send(outcome.clone());
            } else if outcome.is_ok() {
                tracing::info!(
                    "containers {} and {} are linked now",
                    member.container_name,
                    peer.container_name
                );
            }
            if outcome.is_ok() {
                return;
            }
            tokio::time::sleep(delay).await;
            delay = MAX_LINK_DELAY.min(delay * 2);
        }
    }

    /// Updates a member, and tells its peers its new names. The links stay, and so do the connections on them.
    pub async fn send_names_to_peers(&self, member: Member) {
        let member = &member;
        let rename = |peer: Member| async move {
            match &peer.runner {
                Some(runner) => Ok(runner.rename_peer(peer.describe_peer(member)).await?),
                None => Ok(()),
            }
        };
        self.tell_peers(member, rename).await;
    }

    /// A failure is only logged, since it usually means that the peer is just ending.
    async fn tell_peers<F: Future<Output = Result<()>>>(
        &self,
        member: &Member,
        tell: impl Fn(Member) -> F,
    ) {
        let tell_one = |peer: Member| {
            let name = peer.container_name.clone();
            tokio::time::timeout(PEER_TIMEOUT, tell(peer)).map(move |told| {
                if let Err(error) = told.context("the runner did not answer").flatten() {
                    tracing::warn!(
                        "tell container {name} of its peer {}: {error}",
                        member.container_name
                    );
                }
            })
        };
        futures_util::stream::iter(self.update_member(member.clone()))
            .for_each_concurrent(CONCURRENT_LINKS, tell_one)
            .await;
    }

    /// Frees a container's address. Its peers need not be told: they see their links close.
    pub fn leave(&self, container: &Id, endpoint: &Endpoint) {
        let mut state = lock(&self.state);
        state
            .members
            .retain(|member| member.endpoint.id != endpoint.id);
        if let Ok(network) = state.find(endpoint.network.as_str()) {
            self.emit_event(&network, "disconnect", Some(container));
        }
    }

    /// The running containers on a network.
    pub fn members(&self, network: &Id) -> Vec<Member> {
        lock(&self.state)
            .members
            .iter()
            .filter(|member| member.endpoint.network == *network)
            .cloned()
            .collect()
    }
}
