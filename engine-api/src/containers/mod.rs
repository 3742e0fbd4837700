//! Containers.
//!
//! Each container has one task, its [`lifecycle`], which owns its state. Everything else holds a [`Container`], through
//! which it reads a [`View`] or sends that task a command. [`Containers`] puts the parts together.

mod caller;
mod checkpoints;
mod commit;
mod console;
mod container;
mod create;
mod devices;
mod environment;
mod exec;
mod files;
mod forks;
mod index;
mod launcher;
mod lifecycle;
mod links;
mod linux;
mod list;
mod log_config;
mod logs;
mod mounting;
mod name;
mod namespaces;
mod networking;
mod options;
mod policy;
mod policy_changes;
mod record;
mod records;
mod resources;
mod secrets;
mod sharing;
mod signals;
mod step_mounts;
mod stored;
mod suspension;
mod task;
mod timeouts;

use std::sync::Arc;

use futures_util::future::join_all;

pub use self::caller::Caller;
pub use self::checkpoints::CheckpointRequest;
pub use self::commit::{CommitRequest, commit};
pub use self::console::Output;
pub use self::container::{Container, View, WaitCondition};
use self::create::RecordFactory;
pub use self::create::{CreateRequest, Purpose};
pub use self::environment::{DEFAULT_PATH, overlay_environment, variable_name};
pub use self::exec::{ExecConfig, ExecState, Execs, StartOptions as ExecStartOptions};
pub use self::files::{Download, WriteOptions};
use self::index::Index;
use self::launcher::Launcher;
pub use self::launcher::usual_machine;
use self::lifecycle::Lifecycle;
pub use self::linux::signal as parse_signal;
pub use self::list::{ListRequest, STATE_NAMES};
pub use self::logs::LogRequest;
use self::mounting::Mounter;
pub use self::mounting::RelayedConnections;
pub use self::name::Name;
pub use self::networking::transport_name;
pub use self::options::{Options, Restart, Ulimit};
pub use self::policy_changes::PolicyChange;
pub use self::record::Record;
use self::records::Records;
pub use self::resources::Resources;
pub use self::sharing::owner_in;
pub use self::signals::Stop;
pub use self::step_mounts::StepGuest;
use crate::audit::{Action, Audit, Who};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::filters::Filters;
use crate::host::Host;
use crate::images::{ImageUser, Images, LayerLease};
use crate::metrics::Metrics;
use crate::networks::Networks;
use crate::policy::Policy;
use crate::sandboxes::Sandboxes;
use crate::settings::SocketRelay;
use crate::store::Store;
use crate::volumes::Volumes;

/// The lower layers of the daemon that containers use.
pub struct Services {
    pub host: Arc<Host>,
    pub store: Arc<Store>,
    pub events: Arc<Events>,
    pub audit: Arc<Audit>,
    pub images: Arc<Images>,
    pub networks: Arc<Networks>,
    pub volumes: Arc<Volumes>,
    pub sandboxes: Arc<Sandboxes>,
    pub metrics: Arc<Metrics>,
}

/// All containers.
pub struct Containers {
    services: Services,
    /// Finds a container by its name or id.
    index: Arc<Index>,
    /// Keeps the containers' records on disk.
    records: Records,
    /// Turns a create request into a record.
    factory: RecordFactory,
    /// Gives containers their volumes, binds and sockets.
    mounter: Arc<Mounter>,
    /// Admits a container's start, and boots its sandbox.
    launcher: Launcher,
    /// The processes of `docker exec`.
    pub execs: Arc<Execs>,
}

/// Whether a running container may be removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Force {
    No,
    /// A running container is killed first.
    Yes,
}

/// What becomes of a removed container's anonymous volumes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AnonymousVolumes {
    /// They stay, unless the container has `--rm`.
    Keep,
    /// Those that no other container has are removed.
    Remove,
}

fn no_such_container(name: impl std::fmt::Display) -> Error {
    Error::NotFound(format!("No such container: {name}"))
}

impl Containers {
    /// Loads the stored containers, and takes over those that an earlier daemon left running. When this returns, every
    /// container's state is true again, and those that their restart policy starts are on their way.
    ///
    /// It also returns the connections that containers make to their relayed API socket, for the caller to serve.
    pub async fn load(services: Services) -> Result<(Arc<Self>, RelayedConnections)> {
        let index = Arc::new(Index::default());
        let (mounter, relayed) = Mounter::new(&services, index.clone());
        let mounter = Arc::new(mounter);
        let containers = Arc::new(Self {
            records: Records::new(&services)?,
            factory: RecordFactory::new(&services, index.clone(), mounter.clone())?,
            launcher: Launcher::new(&services, index.clone(), mounter.clone()),
            execs: Arc::new(Execs::new(services.audit.clone())),
            index,
            mounter,
            services,
        });
        containers.recover().await?;
        containers.remove_build_leftovers().await;
        containers.remove_unfinished_forks().await?;
        containers.refresh_gateways();
        Ok((containers, relayed))
    }

    async fn recover(self: &Arc<Self>) -> Result<()> {
        let mut recoveries = Vec::new();
        for (record, runner_pid) in self.records.load()? {
            self.mounter.reclaim_volumes(&record);
            let layers = self.services.images.lease(&record.layers);
            let (container, mut lifecycle) = Lifecycle::new(self.clone(), record, layers);
            self.index.insert(container);
            recoveries.push(async move {
                lifecycle.recover(runner_pid).await;
                lifecycle
            });
        }
        // None runs before all have recovered: a restart must not take an address that a running container still has.
        join_all(recoveries)
            .await
            .into_iter()
            .for_each(Lifecycle::spawn);
        Ok(())
    }

    /// Removes the containers of build steps whose build ended with the last daemon.
    async fn remove_build_leftovers(&self) {
        for container in self.all() {
            if container.view().is_temporary
                && let Err(error) = container.remove(Force::Yes, AnonymousVolumes::Remove).await
            {
                tracing::warn!("remove the build's container {}: {error}", container.id);
            }
        }
    }

    /// Creates a container, and returns it with the warnings for the user.
    pub fn create(
        self: &Arc<Self>,
        request: CreateRequest,
    ) -> Result<(Arc<Container>, Vec<String>)> {
        let who = request.caller.who.clone();
        let name = request.name.clone();
        let mut new = self.factory.make_record(request)?;
        let stored = links::check(&self.index, &new.record)
            .and_then(|()| self.name_and_store(&mut new.record, name));
        if let Err(error) = stored {
            self.mounter.undo(&new.record);
            return Err(error);
        }
        Ok((self.activate(new.record, new.layers, &who), new.warnings))
    }

    /// The name is reserved first, so that the index is not locked while the record is written.
    fn name_and_store(&self, record: &mut Record, name: Option<Name>) -> Result<()> {
        match name {
            Some(name) => self.index.reserve_name(&name, &record.id)?,
            None => record.name = self.index.reserve_random_name(&record.id),
        }
        self.records
            .create(record)
            .inspect_err(|_| self.index.release_name(&record.name))
    }

    fn activate(self: &Arc<Self>, record: Record, layers: LayerLease, who: &Who) -> Arc<Container> {
        let (container, lifecycle) = Lifecycle::new(self.clone(), record, layers);
        self.index.insert(container.clone());
        container.emit_event("create", []);
        lifecycle.spawn();
        let view = container.view();
        let action = Action::Create {
            container: &view.id,
            name: view.name.as_str(),
            image: &view.config.image,
        };
        self.services.audit.record(who, action);
        container
    }

    /// Finds a container by its full id, then by its name, then by the start of its id.
    pub fn find(&self, name: &str) -> Result<Arc<Container>> {
        self.index.find(name)
    }

    pub fn all(&self) -> Vec<Arc<Container>> {
        self.index.all()
    }

    /// The containers that `docker ps` shows, newest first, each with the view by which it was chosen.
    pub fn list(&self, request: &ListRequest) -> Result<Vec<(Arc<Container>, Arc<View>)>> {
        list::list(&self.index, &self.services, request)
    }

    /// Removes the containers that are not running, and returns their ids and the bytes that they held.
    pub async fn prune(&self, filters: &Filters) -> Result<(Vec<Id>, u64)> {
        list::prune(&self.index, filters).await
    }

    /// Looks up what the maker of a request may reach.
    pub fn caller(&self, who: Who) -> Result<Caller> {
        let container = match &who {
            Who::Guest { container } => Some(self.find(container.as_str())?.view()),
            Who::Client { .. } | Who::Remote { .. } => None,
        };
        Ok(Caller {
            who,
            container,
            is_scoped: self.services.host.settings.socket_relay() != SocketRelay::Full,
            index: self.index.clone(),
        })
    }

    /// The policy that a container created by `caller` gets, before its own labels tighten it.
    pub fn policy_for(&self, caller: &Caller) -> Policy {
        self.factory.policy_for(caller)
    }

    /// Which image each container uses, for the removal of images.
    pub fn image_users(&self) -> Vec<ImageUser> {
        let user = |container: &Arc<Container>| {
            let view = container.view();
            ImageUser {
                container: view.id.clone(),
                image: view.image.clone(),
                running: view.status.is_active(),
            }
        };
        self.all().iter().map(user).collect()
    }

    /// Sends every running container's gateway the host's resolvers and the engine's subnets as they are now.
    pub fn refresh_gateways(&self) {
        self.all()
            .iter()
            .for_each(|container| container.refresh_gateway());
    }

    /// Stops every container as Docker does when it shuts down: restart policies still apply when the daemon is back.
    pub async fn shut_down_all(&self) {
        join_all(self.all().iter().map(|container| container.shut_down())).await;
    }
}
