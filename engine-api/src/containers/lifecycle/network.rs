//! A container's joining and leaving of networks. It has addresses and published ports only while it runs.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bulkhead_protocol::{Interfaces, Request};
use bulkhead_vmm::client::Runner;

use super::Lifecycle;
use crate::containers::networking::check_attachment;
use crate::containers::{links, no_such_container};
use crate::error::{Error, Result};
use crate::networks::{Attachment, Endpoint, HOST, Member, Networks, publications};

/// The tags that IEEE 802.1Q allows. A VM has one network device, on which each of its networks has a tag.
const VLAN_IDS: RangeInclusive<u16> = 1..=4094;

/// Whether a container is on the host's network is settled when it is created, where policy is checked.
fn check_not_host(network: &str) -> Result<()> {
    match network {
        HOST => Err(Error::invalid(
            "container cannot be disconnected from host network or connected to host network",
        )),
        _ => Ok(()),
    }
}

impl Lifecycle {
    fn networks(&self) -> &Arc<Networks> {
        &self.containers.services.networks
    }

    /// The runner, if the container is active and has a network device.
    fn networked_runner(&self) -> Option<Arc<Runner>> {
        let sandbox = self.state.active_sandbox()?;
        self.record
            .has_network_device()
            .then(|| sandbox.runner.clone())
    }

    /// Describes the container for each network on which it has an address.
    fn memberships(&self, runner: &Arc<Runner>) -> Vec<Member> {
        let member = |(attachment, endpoint): (&Attachment, &Endpoint)| Member {
            container: self.record.id.clone(),
            container_name: self.record.name.as_str().to_owned(),
            endpoint: endpoint.clone(),
            names: self.record.names_on(attachment),
            runner: (attachment.network != HOST).then(|| runner.clone()),
        };
        self.record.endpoints().into_iter().map(member).collect()
    }

    /// Gives a container that is about to start its addresses, its links to its peers, and its published ports.
    pub(super) async fn join_networks(&mut self, runner: &Arc<Runner>) -> Result<()> {
        if !self.record.has_network_device() {
            return Ok(());
        }
        self.record.start_secret_proxy(runner).await?;
        if self.record.is_on_host_network() {
            runner.attach_binder().await?;
            return self.add_missing_endpoints(runner).await;
        }
        self.record.links = links::resolve(&self.containers.index, &self.record)?;
        self.add_missing_endpoints(runner).await?;
        let endpoints = self.record.endpoints();
        // As on Docker, a container that is on internal networks only publishes nothing.
        if endpoints
            .iter()
            .all(|(_, endpoint)| endpoint.interface.internal)
        {
            return Ok(());
        }
        self.publish_ports(runner).await
    }

    async fn publish_ports(&mut self, runner: &Runner) -> Result<()> {
        let options = &self.record.options;
        let exposed = self
            .record
            .exposed_ports()
            .filter(|_| options.publish_all_ports);
        let mut bound = Vec::new();
        for publication in publications(&options.port_bindings, exposed)? {
            bound.extend(publication.bind().map_err(|error| {
                error.prefixed(format_args!(
                    "driver failed programming external connectivity on endpoint {}",
                    self.record.name.as_str()
                ))
            })?);
        }
        self.record.published = bound.iter().map(|(published, _)| *published).collect();
        let sockets = bound
            .into_iter()
            .map(|(published, socket)| (published.port, socket));
        Ok(runner.publish(sockets.collect()).await?)
    }

    /// Takes an address on each of the container's networks on which it has none, and links it to its peers there.
    async fn add_missing_endpoints(&mut self, runner: &Arc<Runner>) -> Result<()> {
        let mut added = Vec::new();
        for index in 0..self.record.attachments.len() {
            let attachment = &self.record.attachments[index];
            if attachment.endpoint.is_none() {
                let endpoint =
                    self.networks()
                        .reserve(&self.record.id, attachment, self.free_vlan()?)?;
                added.push(endpoint.id.clone());
                self.record.attachments[index].endpoint = Some(endpoint);
            }
        }
        self.configure_network(runner).await?;
        for member in self.memberships(runner) {
            if added.contains(&member.endpoint.id) {
                self.networks().link_to_peers(member).await;
            }
        }
        Ok(())
    }

    fn free_vlan(&self) -> Result<u16> {
        let endpoints = self.record.endpoints();
        let is_free = |vlan: &u16| {
            endpoints
                .iter()
                .all(|(_, endpoint)| endpoint.interface.vlan != *vlan)
        };
        VLAN_IDS
            .into_iter()
            .find(is_free)
            .ok_or_else(|| Error::invalid("a container can be on at most 4094 networks"))
    }

    /// Tells the gateway, and then the guest, of the container's endpoints as they are now.
    async fn configure_network(&self, runner: &Runner) -> Result<()> {
        let settings = self.record.gateway_settings(self.networks());
        let interfaces = settings
            .endpoints
            .iter()
            .map(|endpoint| endpoint.interface.clone())
            .collect();
        runner.set_network(settings).await?;
        let request = Request::SetNetwork(Interfaces {
            interfaces,
            files: self.record.etc_files(self.networks()),
        });
        runner.call_init::<()>(&request).await?;
        Ok(())
    }

    /// Sends the gateway its settings anew, after the host's resolvers, the engine's subnets or a name have changed.
    pub(super) async fn refresh_gateway(&self) {
        if let Err(error) = self.send_gateway_settings().await {
            tracing::warn!(
                "update the gateway of container {}: {error}",
                self.record.id
            );
        }
    }

    pub(super) async fn send_gateway_settings(&self) -> Result<()> {
        if let Some(runner) = self.networked_runner() {
            runner
                .set_network(self.record.gateway_settings(self.networks()))
                .await?;
        }
        Ok(())
    }

    /// Notes the addresses of a container that is taken over from an earlier daemon. Its runner still has its links.
    pub(super) fn rejoin_networks(&self, runner: &Arc<Runner>) {
        for member in self.memberships(runner) {
            self.networks().update_member(member);
        }
    }

    /// Tells the container's own gateway and its peers' of its new name.
    pub(super) async fn send_names_to_networks(&self) {
        self.refresh_gateway().await;
        if let Some(runner) = self.networked_runner() {
            for member in self.memberships(&runner) {
                self.networks().send_names_to_peers(member).await;
            }
        }
    }

    /// Frees the addresses of a container that no longer runs.
    pub(super) fn leave_networks(&mut self) {
        self.record.published.clear();
        for attachment in &mut self.record.attachments {
            if let Some(endpoint) = attachment.endpoint.take() {
                self.containers
                    .services
                    .networks
                    .leave(&self.record.id, &endpoint);
            }
        }
    }

    /// `docker network connect`. For a container that does not run, it replaces any earlier attachment to that network.
    pub(super) async fn connect(&mut self, mut attachment: Attachment) -> Result<()> {
        check_attachment(self.networks(), &mut attachment)?;
        let network = attachment.network.clone();
        check_not_host(&network)?;
        let before = self.record.attachments.clone();
        match self
            .record
            .attachments
            .iter_mut()
            .find(|other| other.network == network)
        {
            Some(earlier) if earlier.endpoint.is_some() => {
                return Err(Error::Forbidden(format!(
                    "endpoint with name {} already exists in network {network}",
                    self.record.name.as_str()
                )));
            }
            Some(earlier) => *earlier = attachment,
            None => self.record.attachments.push(attachment),
        }
        let mut joined = self.record.check_networking();
        if joined.is_ok()
            && let Some(runner) = self.networked_runner()
        {
            joined = self.add_missing_endpoints(&runner).await;
        }
        if joined.is_err() {
            if let Err(error) = self.remove_attachment(&network).await {
                tracing::warn!(
                    "undo connecting container {} to {network}: {error}",
                    self.record.id
                );
            }
            self.record.attachments = before;
        }
        let saved = self.save_attachments();
        joined.and(saved)
    }

    /// `docker network disconnect`.
    pub(super) async fn disconnect(&mut self, network: &str) -> Result<()> {
        check_not_host(network)?;
        let removed = self.remove_attachment(network).await;
        let saved = self.save_attachments();
        removed.and(saved)
    }

    async fn remove_attachment(&mut self, network: &str) -> Result<()> {
        let attachments = &mut self.record.attachments;
        let Some(index) = attachments
            .iter()
            .position(|attachment| attachment.network == network)
        else {
            return Err(Error::Internal(format!(
                "container {} is not connected to network {network}",
                self.record.id
            )));
        };
        let endpoint = attachments.remove(index).endpoint;
        let Some((endpoint, runner)) = endpoint.zip(self.networked_runner()) else {
            return Ok(());
        };
        // The address is freed only once the gateway has dropped its links on that network.
        let configured = self.configure_network(&runner).await;
        self.networks().leave(&self.record.id, &endpoint);
        configured
    }

    /// `docker rm --link`.
    pub(super) fn remove_link(&mut self, alias: &str) -> Result<()> {
        if !self.record.remove_link(alias) {
            return Err(no_such_container(format_args!(
                "{}/{alias}",
                self.record.name
            )));
        }
        self.save_attachments()
    }

    fn save_attachments(&self) -> Result<()> {
        self.publish();
        self.save(&self.record)
    }
}
