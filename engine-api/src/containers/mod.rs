//! Containers. Each has one task, its lifecycle, that owns its state; everything else reads a view or sends a command.

mod caller;
mod checkpoints;
mod commit;
mod console;
mod container;
mod create;
mod exec;
mod files;
mod govern;
mod lifecycle;
mod lifetime;
mod linux;
mod list;
mod logs;
mod mounting;
mod name;
mod networking;
mod options;
mod record;
mod resources;
mod supply;
mod vm;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::sync::mpsc;

pub use self::caller::Caller;
pub use self::commit::CommitRequest;
pub use self::console::Output;
pub use self::container::{Container, Stop, View, WaitCondition};
pub use self::create::CreateRequest;
pub use self::exec::{Exec, ExecConfig, ExecState};
pub use self::files::Download;
use self::lifecycle::Lifecycle;
pub use self::linux::signal as parse_signal;
pub use self::logs::LogRequest;
pub use self::mounting::Relayed;
pub use self::name::Name;
pub use self::networking::transport_name;
pub use self::options::{Options, Restart};
pub use self::record::{DEFAULT_PATH, Record, overlay_environment, variable_name};
pub use self::resources::Resources;
use self::supply::Supply;
use crate::audit::{Audit, Who};
use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::events::Events;
use crate::host::Host;
use crate::images::{Images, Pin, User};
use crate::lock;
use crate::mounts::Mount;
use crate::networks::Networks;
use crate::policy::{Admission, Vault};
use crate::settings::SocketRelay;
use crate::store::{Store, Table};
use crate::volumes::Volumes;

pub struct Containers {
    store: Arc<Store>,
    host: Arc<Host>,
    events: Arc<Events>,
    images: Arc<Images>,
    networks: Arc<Networks>,
    volumes: Arc<Volumes>,
    audit: Arc<Audit>,
    admission: Admission,
    vault: Vault,
    relayed: mpsc::UnboundedSender<Relayed>,
    arrivals: tokio::sync::Mutex<mpsc::UnboundedReceiver<Relayed>>,
    directory: PathBuf,
    pub supply: Arc<Supply>,
    index: Mutex<Index>,
    execs: Mutex<HashMap<String, Arc<Exec>>>,
}

#[derive(Default)]
struct Index {
    by_id: BTreeMap<String, Arc<Container>>,
    names: HashMap<Name, Id>,
}

impl Index {
    fn check_free(&self, name: &Name) -> Result<()> {
        let Some(holder) = self.names.get(name) else {
            return Ok(());
        };
        Err(Error::Conflict(format!(
            "Conflict. The container name \"{name}\" is already in use by container \"{holder}\". \
             You have to remove (or rename) that container to be able to reuse that name."
        )))
    }
}

fn no_such_container(name: impl std::fmt::Display) -> Error {
    Error::NotFound(format!("No such container: {name}"))
}

impl Containers {
    /// Returns once every container's state is true again. Those that their policy starts are on their way.
    pub async fn load(
        store: Arc<Store>,
        host: Arc<Host>,
        events: Arc<Events>,
        images: Arc<Images>,
        networks: Arc<Networks>,
        volumes: Arc<Volumes>,
        audit: Arc<Audit>,
    ) -> Result<Arc<Self>> {
        let (directory, records) = (
            store.directory("containers")?,
            store.load::<Record>(Table::Containers)?,
        );
        let supply = Supply::new(host.clone(), &store)?;
        let (index, execs) = Default::default();
        let (relayed, arrivals) = mpsc::unbounded_channel();
        let containers = Arc::new(Self {
            admission: Admission::new(&host.settings.admission),
            vault: Vault(host.settings.secret_key_file.clone()),
            audit,
            store,
            host,
            events,
            images,
            networks,
            volumes,
            relayed,
            arrivals: arrivals.into(),
            directory,
            supply,
            index,
            execs,
        });
        let add = |(_, mut record): (String, Record)| {
            record.secrets = record.has_secrets.then(|| {
                containers
                    .vault
                    .load(&containers.directory.join(record.id.as_str()))
            });
            for name in record.mounts.iter().filter_map(Mount::volume) {
                if let Err(error) = containers.volumes.add_user(name, &record.id) {
                    tracing::warn!("container {}: {error}", record.id);
                }
            }
            let pin = containers.images.pin(&record.layers);
            containers.add(&mut lock(&containers.index), record, pin).1
        };
        let mut lifecycles: Vec<_> = records.into_iter().map(add).collect();
        // What a removal that was cut short has left.
        for entry in fs::read_dir(&containers.directory)
            .context("list the containers' directories")?
            .flatten()
        {
            if !lock(&containers.index)
                .by_id
                .contains_key(&*entry.file_name().to_string_lossy())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        join_all(lifecycles.iter_mut().map(Lifecycle::recover)).await;
        lifecycles
            .into_iter()
            .for_each(|lifecycle| drop(tokio::spawn(lifecycle.run())));
        containers
            .all()
            .iter()
            .for_each(|container| containers.watch_lifetime(container));
        for abandoned in containers
            .all()
            .iter()
            .filter(|container| container.view().is_temporary)
        {
            if let Err(error) = containers.remove_with_volumes(abandoned, true).await {
                tracing::warn!("remove the build's container {}: {error}", abandoned.id);
            }
        }
        containers.refresh_gateways();
        containers.supply.keep_pools_full();
        Ok(containers)
    }

    fn add(
        self: &Arc<Self>,
        index: &mut Index,
        record: Record,
        pin: Pin,
    ) -> (Arc<Container>, Lifecycle) {
        index.names.insert(record.name.clone(), record.id.clone());
        let (container, lifecycle) = Lifecycle::new(self.clone(), record, pin);
        index
            .by_id
            .insert(container.id.to_string(), container.clone());
        (container, lifecycle)
    }

    /// By full id, then by name, then by the start of an id.
    pub fn find(&self, name: &str) -> Result<Arc<Container>> {
        let index = lock(&self.index);
        let by_name = || {
            index
                .by_id
                .get(index.names.get(&name.parse().ok()?)?.as_str())
        };
        if let Some(container) = index.by_id.get(name).or_else(by_name) {
            return Ok(container.clone());
        }
        let mut prefixed = index
            .by_id
            .range(name.to_owned()..)
            .take_while(|(id, _)| !name.is_empty() && id.starts_with(name));
        match (prefixed.next(), prefixed.next()) {
            (Some((_, container)), None) => Ok(container.clone()),
            (Some(_), Some(_)) => Err(Error::Invalid(format!(
                "multiple IDs found with provided prefix: {name}"
            ))),
            (None, _) => Err(no_such_container(name)),
        }
    }

    /// The next connection that a container makes to the API.
    pub async fn next_relayed(&self) -> Option<Relayed> {
        self.arrivals.lock().await.recv().await
    }

    pub fn caller(&self, who: Who) -> Result<Caller> {
        let container = if let Who::Guest { container } = &who {
            Some(self.find(container.as_str())?.view())
        } else {
            None
        };
        Ok(Caller {
            who,
            container,
            is_scoped: self.host.settings.socket_relay() != SocketRelay::Full,
        })
    }

    pub fn all(&self) -> Vec<Arc<Container>> {
        lock(&self.index).by_id.values().cloned().collect()
    }

    pub fn image_users(&self) -> Vec<User> {
        let user = |view: Arc<View>| User {
            container: view.id.clone(),
            image: view.image.clone(),
            running: view.status.is_active(),
        };
        self.all()
            .iter()
            .map(|container| user(container.view()))
            .collect()
    }

    /// Has every running container's gateway told of the host's resolvers and the engine's subnets as they are now.
    pub fn refresh_gateways(&self) {
        self.all().iter().for_each(|container| {
            drop(container.commands.send(lifecycle::Command::RefreshGateway))
        });
    }

    /// Stops every container as Docker does when it shuts down: restart policies apply when the daemon is back.
    pub async fn suspend_all(&self) {
        join_all(self.all().iter().map(|container| container.suspend())).await;
    }
}
