//! Networks. One is only a subnet and a list of members: the traffic goes from runner to runner, without the daemon.

mod addresses;
pub mod host;
mod members;
mod ports;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ipnet::Ipv4Net;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

pub use self::addresses::{AddressRequest, Addresses};
pub use self::members::{Attachment, Member, Seat};
pub use self::ports::{PortBindings, Published, parse_ports, publications};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::events::{Event, Events, Subject};
use crate::filters::{Filters, Labels};
use crate::lock;
use crate::store::{Store, Table, Write};

pub const BRIDGE: &str = "bridge";
pub const HOST: &str = "host";
pub const NONE: &str = "none";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub name: String,
    pub internal: bool,
    pub attachable: bool,
    pub labels: Labels,
    pub options: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Network {
    pub id: Id,
    pub created: SystemTime,
    pub spec: NetworkSpec,
    /// `host` and `none` have none.
    pub addresses: Option<Addresses>,
}

impl Network {
    pub fn is_predefined(&self) -> bool {
        [BRIDGE, HOST, NONE].contains(&self.spec.name.as_str())
    }

    pub fn driver(&self) -> &'static str {
        match self.spec.name.as_str() {
            HOST => "host",
            NONE => "null",
            _ => "bridge",
        }
    }
}

#[derive(Default)]
struct State {
    networks: Vec<Arc<Network>>,
    members: Vec<Member>,
}

impl State {
    /// By full id, then by name, then by the start of an id.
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
            .ok_or_else(|| Error::NotFound(format!("network {name} not found")))
    }

    fn is_used(&self, network: &Network) -> bool {
        self.members
            .iter()
            .any(|member| member.seat.network == network.id)
    }

    fn subnets(&self) -> Vec<Ipv4Net> {
        self.networks
            .iter()
            .filter_map(|network| Some(network.addresses.as_ref()?.subnet))
            .collect()
    }
}

pub struct Networks {
    store: Arc<Store>,
    events: Arc<Events>,
    state: Mutex<State>,
}

impl Networks {
    pub fn load(store: Arc<Store>, events: Arc<Events>) -> Result<Self> {
        let networks = store
            .load(Table::Networks)?
            .into_iter()
            .map(|(_, network)| network)
            .collect();
        let loaded = Self {
            store,
            events,
            state: Mutex::new(State {
                networks,
                members: Vec::new(),
            }),
        };
        for name in [BRIDGE, HOST, NONE] {
            if loaded.find(name).is_err() {
                loaded.add(
                    NetworkSpec {
                        name: name.to_owned(),
                        ..NetworkSpec::default()
                    },
                    (name == BRIDGE).then(AddressRequest::default),
                )?;
            }
        }
        Ok(loaded)
    }

    pub fn find(&self, name: &str) -> Result<Arc<Network>> {
        lock(&self.state).find(if name == "default" { BRIDGE } else { name })
    }

    pub fn subnets(&self) -> Vec<Ipv4Net> {
        lock(&self.state).subnets()
    }

    pub fn create(&self, spec: NetworkSpec, addresses: AddressRequest) -> Result<Arc<Network>> {
        if [BRIDGE, HOST, NONE, "default"].contains(&spec.name.as_str()) {
            return Err(Error::Forbidden(format!(
                "operation is not permitted on predefined {} network",
                spec.name
            )));
        }
        if spec.name.trim().is_empty() {
            return Err(Error::invalid("invalid name: a network needs one"));
        }
        self.add(spec, Some(addresses))
            .inspect(|network| self.announce(network, "create", None))
    }

    fn add(&self, spec: NetworkSpec, addresses: Option<AddressRequest>) -> Result<Arc<Network>> {
        let mut state = lock(&self.state);
        if state
            .networks
            .iter()
            .any(|other| other.spec.name == spec.name)
        {
            return Err(Error::Conflict(format!(
                "network with name {} already exists",
                spec.name
            )));
        }
        let addresses = addresses
            .map(|request| Addresses::new(request, &state.subnets(), &host::routes()))
            .transpose()?;
        let network = Arc::new(Network {
            id: Id::random(),
            created: SystemTime::now(),
            spec,
            addresses,
        });
        self.store
            .commit([Write::put(Table::Networks, &network.id, &network)?])?;
        state.networks.push(network.clone());
        Ok(network)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let mut state = lock(&self.state);
        let network = state.find(name)?;
        let (id, name) = (&network.id, &network.spec.name);
        if network.is_predefined() {
            return Err(Error::Forbidden(format!(
                "{name} is a pre-defined network and cannot be removed"
            )));
        }
        if state.is_used(&network) {
            return Err(Error::Forbidden(format!(
                "error while removing network: network {name} id {id} has active endpoints"
            )));
        }
        self.store.commit([Write::delete(Table::Networks, id)])?;
        state.networks.retain(|other| other.id != *id);
        self.announce(&network, "destroy", None);
        Ok(())
    }

    pub fn list(&self, filters: &Filters) -> Result<Vec<Arc<Network>>> {
        filters.allow_only(&["dangling", "driver", "id", "label", "name", "scope", "type"])?;
        let kinds = filters.parsed("type", |kind| {
            ["custom", "builtin"]
                .iter()
                .position(|known| *known == kind)
        })?;
        let (dangling, state) = (filters.flag("dangling")?, lock(&self.state));
        let fits = |key, text: &str| {
            filters.any(key, |pattern| {
                pattern == text || Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text))
            })
        };
        let is_wanted = |network: &&Arc<Network>| {
            crate::filters::any_of(&kinds, |kind| *kind == usize::from(network.is_predefined()))
                && dangling.is_none_or(|dangling| {
                    dangling == (!network.is_predefined() && !state.is_used(network))
                })
                && filters.any("driver", |driver| driver == network.driver())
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
        let (until, mut networks) = (filters.time("until")?, lock(&self.state).networks.clone());
        networks.retain(|network| {
            until.is_none_or(|until| network.created < until)
                && filters.match_labels(&network.spec.labels)
                && self.remove(network.id.as_str()).is_ok()
        });
        Ok(networks
            .iter()
            .map(|network| network.spec.name.clone())
            .collect())
    }

    fn announce(&self, network: &Network, action: &str, container: Option<&Id>) {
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
