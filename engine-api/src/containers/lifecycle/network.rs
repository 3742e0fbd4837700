//! A container's joining and leaving of networks. It has addresses and ports only while it runs.

use std::sync::Arc;

use bulkhead_protocol::{Interfaces, Request};
use bulkhead_vmm::client::Runner;

use super::Lifecycle;
use crate::containers::networking::check_attachment;
use crate::error::{Error, Result};
use crate::networks::{Attachment, Member, publications};

impl Lifecycle {
    /// The runner, if it has the task and a network device.
    fn networked_runner(&self) -> Option<Arc<Runner>> {
        let is_up = self.record.runner.is_some()
            && self.record.status.is_active()
            && self.record.has_network_device();
        self.vm
            .as_ref()
            .filter(|_| is_up)
            .map(|vm| vm.runner.clone())
    }

    fn members(&self, runner: &Arc<Runner>) -> Vec<Member> {
        let member = |(attachment, seat): (&Attachment, &crate::networks::Seat)| Member {
            container: self.record.id.clone(),
            container_name: self.record.name.as_str().to_owned(),
            seat: seat.clone(),
            names: self.record.names_on(attachment),
            runner: Some(runner.clone()),
        };
        self.record.seats().into_iter().map(member).collect()
    }

    /// Before the workload starts: its addresses, its ports and its links to the others.
    pub(super) async fn join_networks(&mut self, runner: &Arc<Runner>) -> Result<()> {
        if !self.record.has_network_device() {
            return Ok(());
        }
        self.record.linked = self.containers.resolve_links(&self.record)?;
        self.take_seats(runner).await?;
        if self
            .record
            .seats()
            .iter()
            .all(|(_, seat)| seat.interface.internal)
        {
            return Ok(());
        }
        let all = self
            .record
            .exposed_ports()
            .filter(|_| self.record.options.publish_all_ports);
        let bound = publications(&self.record.options.port_bindings, all)?
            .iter()
            .map(|wanted| wanted.bind())
            .collect::<Result<Vec<_>>>();
        let bound = bound.map_err(|error| {
            error.prefixed(format_args!(
                "driver failed programming external connectivity on endpoint {}",
                self.record.name.as_str()
            ))
        })?;
        self.record.published = bound
            .iter()
            .flatten()
            .map(|(published, _)| *published)
            .collect();
        Ok(runner
            .publish(
                bound
                    .into_iter()
                    .flatten()
                    .map(|(published, socket)| (published.port, socket))
                    .collect(),
            )
            .await?)
    }

    /// Joins the networks on which it has no seat yet.
    async fn take_seats(&mut self, runner: &Arc<Runner>) -> Result<()> {
        let mut new = Vec::new();
        while let Some(index) = self
            .record
            .attachments
            .iter()
            .position(|attachment| attachment.seat.is_none())
        {
            let is_free = |vlan: &u16| {
                self.record
                    .seats()
                    .iter()
                    .all(|(_, seat)| seat.interface.vlan != *vlan)
            };
            let vlan = (1..4095)
                .find(is_free)
                .ok_or_else(|| Error::invalid("a container can be on at most 4094 networks"))?;
            let seat = self.containers.networks.reserve(
                &self.record.id,
                &self.record.attachments[index],
                vlan,
            )?;
            new.push(seat.id.clone());
            self.record.attachments[index].seat = Some(seat);
        }
        self.configure(runner).await?;
        for member in self
            .members(runner)
            .into_iter()
            .filter(|member| new.contains(&member.seat.id))
        {
            self.containers.networks.introduce(member).await;
        }
        Ok(())
    }

    async fn configure(&self, runner: &Runner) -> Result<()> {
        let settings = self.record.gateway_settings(&self.containers.networks);
        let interfaces = settings
            .endpoints
            .iter()
            .map(|endpoint| endpoint.interface.clone())
            .collect();
        runner.set_network(settings).await?;
        let request = Request::SetNetwork(Interfaces {
            interfaces,
            files: self.record.etc_files(&self.containers.networks),
        });
        Ok(runner.ask::<()>(&request).await.map(drop)?)
    }

    /// After the host's resolvers or the engine's subnets have changed.
    pub(super) async fn refresh_gateway(&self) {
        if let Some(runner) = self.networked_runner() {
            let _ = runner
                .set_network(self.record.gateway_settings(&self.containers.networks))
                .await;
        }
    }

    /// The runner's links are still there; only the daemon has forgotten.
    pub(super) fn resume_membership(&self) {
        for member in self.vm.iter().flat_map(|vm| self.members(&vm.runner)) {
            self.containers.networks.record(member);
        }
    }

    pub(super) async fn spread_new_name(&self) {
        self.refresh_gateway().await;
        for member in self
            .networked_runner()
            .iter()
            .flat_map(|runner| self.members(runner))
        {
            self.containers.networks.spread_names(member).await;
        }
    }

    pub(super) fn leave_networks(&mut self) {
        self.record.published.clear();
        for seat in self
            .record
            .attachments
            .iter_mut()
            .filter_map(|attachment| attachment.seat.take())
        {
            self.containers.networks.leave(&self.record.id, &seat);
        }
    }

    pub(super) async fn connect(&mut self, mut attachment: Attachment) -> Result<()> {
        check_attachment(&self.containers.networks, &mut attachment)?;
        let (name, before) = (attachment.network.clone(), self.record.attachments.clone());
        if before
            .iter()
            .any(|other| other.network == name && other.seat.is_some())
        {
            return Err(Error::Forbidden(format!(
                "endpoint with name {} already exists in network {name}",
                self.record.name.as_str()
            )));
        }
        let runner = self.networked_runner();
        match self
            .record
            .attachments
            .iter_mut()
            .find(|other| other.network == name)
        {
            Some(earlier) => *earlier = attachment,
            None => self.record.attachments.push(attachment),
        }
        let joined = match (self.record.check_networking(), &runner) {
            (Ok(()), Some(runner)) => self.take_seats(runner).await,
            (checked, _) => checked,
        };
        if joined.is_err() {
            let _ = self.drop_attachment(&name).await;
            self.record.attachments = before;
        }
        joined.and(self.keep_attachments().await)
    }

    pub(super) async fn disconnect(&mut self, network: &str) -> Result<()> {
        self.drop_attachment(network)
            .await
            .and(self.keep_attachments().await)
    }

    async fn drop_attachment(&mut self, network: &str) -> Result<()> {
        let index = self
            .record
            .attachments
            .iter()
            .position(|attachment| attachment.network == network);
        let index = index.ok_or_else(|| {
            Error::Internal(format!(
                "container {} is not connected to network {network}",
                self.record.id
            ))
        })?;
        let Some((seat, runner)) = self
            .record
            .attachments
            .remove(index)
            .seat
            .zip(self.networked_runner())
        else {
            return Ok(());
        };
        // The address is given up only once the gateway has dropped its links.
        let configured = self.configure(&runner).await;
        self.containers.networks.leave(&self.record.id, &seat);
        configured
    }

    /// A VM that waits for the start may have been booted without a network device.
    async fn keep_attachments(&mut self) -> Result<()> {
        if self.leases == 0 {
            self.end_idle_vm().await;
        }
        self.publish();
        self.store(&self.record)
    }
}
