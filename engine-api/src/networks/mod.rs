//! Networks. A network is only a subnet and a list of members: the traffic goes from runner to runner, and never
//! through the daemon.

mod addresses;
pub mod host;
mod members;
mod ports;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ipnet::IpNet;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

pub use self::addresses::{AddressRequest, Addresses};
pub use self::members::{Attachment, Endpoint, Member};
pub use self::ports::{PortBinding, PortBindings, Published, parse_ports, publications};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::events::{Event, Events, Subject};
use crate::filters::{Filters, Labels, any_of};
use crate::keyed_mutex::KeyedMutex;
use crate::lock;
use crate::store::{Store, Table, Write};

pub const BRIDGE: &str = "bridge";
pub const HOST: &str = "host";
pub const NONE: &str = "none";

/// What the user chose for a network. It is stored as part of [`Network`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub name: String,
    /// Whether its containers have no way out through it.
    pub internal: bool,
    pub attachable: bool,
    pub labels: Labels,
    pub options: BTreeMap<String, String>,
}

/// A network, as it is stored. Its serialized names must never change.
#[derive(Serialize, Deserialize)]
pub struct Network {
    pub id: Id,
    pub created: SystemTime,
    pub spec: NetworkSpec,
    /// The IPv4 subnet, which the networks `host` and `none` do not have.
    pub addresses: Option<Addresses>,
    /// The IPv6 subnet, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Addresses>,
    /// An IPv6 subnet that was given without `EnableIPv6`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unused_subnet: Option<IpNet>,
}

/// The subnets that a new network is to have.
#[derive(Default)]
pub struct SubnetRequest {
    pub ipv4: Option<AddressRequest>,
    pub ipv6: Option<AddressRequest>,
    /// An IPv6 subnet that was given without `EnableIPv6`.
    pub unused: Option<IpNet>,
}

impl Network {
    /// Returns the IPv6 address that `attachment` chooses. As on Docker, one in an unused subnet has no effect.
    pub fn chosen_ipv6(&self, attachment: &Attachment) -> Option<IpAddr> {
        let address = IpAddr::V6(attachment.ipv6_address?);
        let is_unused = (self.unused_subnet).is_some_and(|subnet| subnet.contains(&address));
        (!is_unused).then_some(address)
    }

    pub fn is_predefined(&self) -> bool {
        [BRIDGE, HOST, NONE].contains(&self.spec.name.as_str())
    }

    /// Its addresses of each family that it has.
    pub fn all_addresses(&self) -> impl Iterator<Item = &Addresses> {
        self.addresses.iter().chain(&self.ipv6)
    }

    pub fn driver(&self) -> &'static str {
        match self.spec.name.as_str() {
            HOST => "host",
            NONE => "null",
            _ => "bridge",
        }
    }
}

fn no_such_network(name: &str) -> Error {
    Error::NotFound(format!("network {name} not found"))
}

#[derive(Default)]
struct State {
    networks: Vec<Arc<Network>>,
    /// The networks whose record is being written or deleted. No container can join them, and no other network can
    /// take their subnet.
    changing: Vec<Arc<Network>>,
    members: Vec<Member>,
}

impl State {
    /// Finds a network by its full id, then by its name, then by the start of its id.
    fn find(&self, name: &str) -> Result<Arc<Network>> {
        let only = |fits: &dyn Fn(&Network) -> bool| match self
            .networks
            .iter()
            .filter(|network| fits(network))
            .collect::<Vec<_>>()[..]
        {
            [network] => Some(network.clone()),
            _ => None,
        };
        only(&|network| network.id.as_str() == name)
            .or_else(|| only(&|network| network.spec.name == name))
            .or_else(|| only(&|network| network.id.as_str().starts_with(name)))
            .ok_or_else(|| no_such_network(name))
    }

    /// Makes a network and reserves its subnet. It cannot be found until [`end_change`](Self::end_change).
    fn begin_creation(
        &mut self,
        spec: NetworkSpec,
        subnets: SubnetRequest,
        host_routes: &[IpNet],
    ) -> Result<Arc<Network>> {
        if self
            .networks
            .iter()
            .any(|other| other.spec.name == spec.name)
        {
            return Err(Error::Conflict(format!(
                "network with name {} already exists",
                spec.name
            )));
        }
        let (id, taken) = (Id::random(), self.subnets());
        let ipv4 = subnets
            .ipv4
            .map(|request| Addresses::new_ipv4(request, &taken, host_routes));
        let ipv6 = subnets
            .ipv6
            .map(|request| Addresses::new_ipv6(request, &taken, &id));
        let network = Arc::new(Network {
            id,
            created: SystemTime::now(),
            spec,
            addresses: ipv4.transpose()?,
            ipv6: ipv6.transpose()?,
            unused_subnet: subnets.unused,
        });
        self.changing.push(network.clone());
        Ok(network)
    }

    /// Hides a network that may be removed, so that no container joins it meanwhile.
    fn begin_removal(&mut self, network: &Arc<Network>) -> Result<()> {
        let (id, name) = (&network.id, &network.spec.name);
        // Another request may have removed it since it was found.
        if !self.networks.iter().any(|other| other.id == *id) {
            return Err(no_such_network(name));
        }
        if network.is_predefined() {
            return Err(Error::Forbidden(format!(
                "{name} is a pre-defined network and cannot be removed"
            )));
        }
        if self.is_used(network) {
            return Err(Error::Forbidden(format!(
                "error while removing network: network {name} id {id} has active endpoints"
            )));
        }
        self.networks.retain(|other| other.id != *id);
        self.changing.push(network.clone());
        Ok(())
    }

    /// Ends a creation or a removal. The network is listed afterwards if the database has its record.
    fn end_change(&mut self, network: &Arc<Network>, is_stored: bool) {
        self.changing.retain(|other| other.id != network.id);
        if is_stored {
            self.networks.push(network.clone());
        }
    }

    fn is_used(&self, network: &Network) -> bool {
        self.members
            .iter()
            .any(|member| member.endpoint.network == network.id)
    }

    fn subnets(&self) -> Vec<IpNet> {
        self.networks
            .iter()
            .chain(&self.changing)
            .flat_map(|network| network.all_addresses().map(|addresses| addresses.subnet))
            .collect()
    }
}

/// All networks, and the running containers that are on them.
pub struct Networks {
    store: Arc<Store>,
    events: Arc<Events>,
    state: Mutex<State>,
    /// Held for a name while that network is created or removed, so that `state` is not locked while the disk works.
    names: KeyedMutex<String>,
}

impl Networks {
    /// Loads the networks' records, and creates the predefined networks in a new data root.
    pub fn load(store: Arc<Store>, events: Arc<Events>) -> Result<Self> {
        let stored = store.load(Table::Networks)?;
        let state = State {
            networks: stored.into_iter().map(|(_, network)| network).collect(),
            ..State::default()
        };
        let loaded = Self {
            store,
            events,
            state: Mutex::new(state),
            names: KeyedMutex::default(),
        };
        for name in [BRIDGE, HOST, NONE] {
            if loaded.find(name).is_err() {
                let spec = NetworkSpec {
                    name: name.to_owned(),
                    ..NetworkSpec::default()
                };
                let subnets = SubnetRequest {
                    ipv4: (name == BRIDGE).then(AddressRequest::default),
                    ..SubnetRequest::default()
                };
                loaded.add(spec, subnets)?;
            }
        }
        Ok(loaded)
    }

    pub fn find(&self, name: &str) -> Result<Arc<Network>> {
        lock(&self.state).find(if name == "default" { BRIDGE } else { name })
    }

    pub fn subnets(&self) -> Vec<IpNet> {
        lock(&self.state).subnets()
    }

    pub fn create(&self, spec: NetworkSpec, subnets: SubnetRequest) -> Result<Arc<Network>> {
        if [BRIDGE, HOST, NONE, "default"].contains(&spec.name.as_str()) {
            return Err(Error::Forbidden(format!(
                "operation is not permitted on predefined {} network",
                spec.name
            )));
        }
        if spec.name.trim().is_empty() {
            return Err(Error::invalid("invalid name: a network needs one"));
        }
        self.add(spec, subnets)
            .inspect(|network| self.emit_event(network, "create", None))
    }

    fn add(&self, spec: NetworkSpec, subnets: SubnetRequest) -> Result<Arc<Network>> {
        let _name = self.names.blocking_lock(&spec.name);
        let routes = host::routes();
        let network = lock(&self.state).begin_creation(spec, subnets, &routes)?;
        let stored = Write::put(Table::Networks, &network.id, &network)
            .and_then(|write| self.store.commit([write]));
        lock(&self.state).end_change(&network, stored.is_ok());
        stored.map(|()| network)
    }

    /// Removes a network that no running container is on.
    pub fn remove(&self, name: &str) -> Result<()> {
        let network = lock(&self.state).find(name)?;
        let _name = self.names.blocking_lock(&network.spec.name);
        lock(&self.state).begin_removal(&network)?;
        let deleted = self
            .store
            .commit([Write::delete(Table::Networks, &network.id)]);
        lock(&self.state).end_change(&network, deleted.is_err());
        deleted?;
        self.emit_event(&network, "destroy", None);
        Ok(())
    }

    /// The networks that pass the filters of `docker network ls`.
    pub fn list(&self, filters: &Filters) -> Result<Vec<Arc<Network>>> {
        filters.allow_only(&["dangling", "driver", "id", "label", "name", "scope", "type"])?;
        let wants_predefined = filters.parsed("type", |kind| match kind {
            "builtin" => Some(true),
            "custom" => Some(false),
            _ => None,
        })?;
        let dangling = filters.flag("dangling")?;
        let state = lock(&self.state);
        let fits = |key, text: &str| {
            filters.any(key, |pattern| {
                pattern == text || Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text))
            })
        };
        let is_wanted = |network: &&Arc<Network>| {
            any_of(&wants_predefined, |wanted| {
                *wanted == network.is_predefined()
            }) && dangling.is_none_or(|dangling| {
                dangling == (!network.is_predefined() && !state.is_used(network))
            }) && filters.any("driver", |driver| driver == network.driver())
                && filters.any("scope", |scope| scope == "local")
                && fits("id", network.id.as_str())
                && fits("name", &network.spec.name)
                && filters.match_labels(&network.spec.labels)
        };
        Ok(state.networks.iter().filter(is_wanted).cloned().collect())
    }

    /// Removes the networks that no running container is on, and returns their names.
    pub fn prune(&self, filters: &Filters) -> Result<Vec<String>> {
        filters.allow_only(&["label", "label!", "until"])?;
        let until = filters.time("until")?;
        let networks = lock(&self.state).networks.clone();
        let mut removed = Vec::new();
        for network in networks {
            let is_wanted = until.is_none_or(|until| network.created < until)
                && filters.match_labels(&network.spec.labels);
            // The removal refuses those that are predefined or in use.
            if is_wanted && self.remove(network.id.as_str()).is_ok() {
                removed.push(network.spec.name.clone());
            }
        }
        Ok(removed)
    }

    fn emit_event(&self, network: &Network, action: &str, container: Option<&Id>) {
        let known = [
            ("name", network.spec.name.as_str()),
            ("type", network.driver()),
        ]
        .into_iter()
        .chain(container.map(|id| ("container", id.as_str())));
        let attributes = known
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect();
        let (action, id) = (action.to_owned(), network.id.to_string());
        self.events.publish(Event {
            subject: Subject::Network,
            action,
            id,
            attributes,
            time: SystemTime::now(),
        });
    }
}
