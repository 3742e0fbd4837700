//! Which running containers are on a network, and the links between their runners.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::Interface;
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::network::{self, Peer, mac_for};
use futures_util::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};

use super::Networks;
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::lock;

/// One stuck runner must not keep others from starting.
const LINK_PATIENCE: Duration = Duration::from_secs(10);
const CONCURRENT_LINKS: usize = 16;

/// A container's wish to be on a network.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attachment {
    /// By name, so that it still holds if the network is made again.
    pub network: String,
    pub aliases: Vec<String>,
    /// Each is `container:alias`.
    pub links: Vec<String>,
    pub address: Option<Ipv4Addr>,
    pub mac: Option<[u8; 6]>,
    /// Options that mean nothing to the bridge driver, and are only kept.
    pub options: BTreeMap<String, String>,
    /// While the container runs.
    pub seat: Option<Seat>,
}

/// What a running container has on a network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub id: Id,
    pub network: Id,
    pub interface: Interface,
}

#[derive(Clone)]
pub struct Member {
    pub container: Id,
    pub container_name: String,
    pub seat: Seat,
    /// What it can be looked up by.
    pub names: Vec<String>,
    /// Once its gateway knows the network, and so can be given links.
    pub runner: Option<Arc<Runner>>,
}

impl Member {
    fn sees(&self, other: &Self) -> Peer {
        let Interface { address, mac, .. } = other.seat.interface;
        Peer {
            vlan: self.seat.interface.vlan,
            address,
            mac,
            names: other.names.clone(),
        }
    }

    async fn link_to(&self, other: &Self, end: OwnedFd) -> Option<()> {
        self.runner.as_ref()?.link(self.sees(other), end).await.ok()
    }
}

impl Networks {
    /// Gives a container an address, which it keeps until it leaves.
    pub fn reserve(&self, container: &Id, attachment: &Attachment, vlan: u16) -> Result<Seat> {
        let mut state = lock(&self.state);
        let network = state.find(&attachment.network)?;
        let addresses = network.addresses.as_ref().ok_or_else(|| {
            Error::Invalid(format!("network {} has no addresses", network.spec.name))
        })?;
        let in_use = |address| {
            state
                .members
                .iter()
                .any(|member| member.seat.interface.address == address)
        };
        let address = addresses.allocate(attachment.address, in_use)?;
        let interface = Interface {
            vlan,
            mac: attachment.mac.unwrap_or(mac_for(address)),
            address,
            prefix: addresses.subnet.prefix_len(),
            gateway: addresses.gateway,
            internal: network.spec.internal,
        };
        let seat = Seat {
            id: Id::random(),
            network: network.id.clone(),
            interface,
        };
        let (container_name, names, runner) = Default::default();
        state.members.push(Member {
            container: container.clone(),
            container_name,
            seat: seat.clone(),
            names,
            runner,
        });
        self.announce(&network, "connect", Some(container));
        Ok(seat)
    }

    /// Records a member as it now is, and returns the others that it can be linked to. Of two that join at once, the
    /// later sees the earlier.
    pub fn record(&self, member: Member) -> Vec<Member> {
        let mut state = lock(&self.state);
        state
            .members
            .retain(|other| other.seat.id != member.seat.id);
        let peers = state
            .members
            .iter()
            .filter(|other| other.seat.network == member.seat.network && other.runner.is_some());
        let peers = peers.cloned().collect();
        state.members.push(member);
        peers
    }

    /// Records a member and links it to the others.
    pub async fn introduce(&self, member: Member) {
        let member = &member;
        self.with_each_peer(member, |peer| async move {
            let (ours, theirs) = network::link().ok()?;
            member.link_to(&peer, ours).await?;
            peer.link_to(member, theirs).await
        })
        .await;
    }

    /// Records a member and tells the others its names. The links stay, and so do the connections on them.
    pub async fn spread_names(&self, member: Member) {
        let member = &member;
        let tell = |peer: Member| async move {
            let renamed = peer.sees(member);
            peer.runner?.rename_peer(renamed).await.ok()
        };
        self.with_each_peer(member, tell).await;
    }

    /// A peer that fails is on its way out.
    async fn with_each_peer<F: Future>(&self, member: &Member, tell: impl Fn(Member) -> F) {
        let patiently = |peer| tokio::time::timeout(LINK_PATIENCE, tell(peer)).map(drop);
        futures_util::stream::iter(self.record(member.clone()))
            .for_each_concurrent(CONCURRENT_LINKS, patiently)
            .await;
    }

    /// The peers need not be told: they see their links close.
    pub fn leave(&self, container: &Id, seat: &Seat) {
        let mut state = lock(&self.state);
        state.members.retain(|member| member.seat.id != seat.id);
        if let Ok(network) = state.find(seat.network.as_str()) {
            self.announce(&network, "disconnect", Some(container));
        }
    }

    pub fn members(&self, network: &Id) -> Vec<Member> {
        lock(&self.state)
            .members
            .iter()
            .filter(|member| member.seat.network == *network)
            .cloned()
            .collect()
    }
}
