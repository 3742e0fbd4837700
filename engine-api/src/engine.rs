//! The daemon's parts, put together.

use std::path::Path;
use std::sync::Arc;

use crate::audit::Audit;
use crate::containers::Containers;
use crate::digest::Id;
use crate::error::{Context, Result};
use crate::events::Events;
use crate::host::Host;
use crate::images::{Images, Registries};
use crate::networks::Networks;
use crate::networks::host::watch_resolver;
use crate::sandboxes::Builders;
use crate::store::{Store, Table, Write};
use crate::volumes::Volumes;

pub struct Engine {
    /// Stays the same for as long as the data root does.
    pub id: Id,
    pub host: Arc<Host>,
    pub store: Arc<Store>,
    pub events: Arc<Events>,
    pub audit: Arc<Audit>,
    pub builders: Arc<Builders>,
    pub images: Arc<Images>,
    pub networks: Arc<Networks>,
    pub volumes: Arc<Volumes>,
    pub containers: Arc<Containers>,
}

impl Engine {
    /// Loads the data root, and takes over the containers that an earlier daemon left running.
    pub async fn open(data_root: &Path, host: Host, registries: Registries) -> Result<Self> {
        let (host, store, events) = (
            Arc::new(host),
            Arc::new(Store::open(data_root)?),
            Arc::new(Events::default()),
        );
        let audit = host
            .settings
            .audit_log
            .clone()
            .unwrap_or_else(|| store.root().join("audit.log"));
        let audit = Arc::new(Audit::open(audit)?);
        let builders = Arc::new(Builders::new(&host, &store)?);
        let images = Arc::new(Images::load(
            store.clone(),
            host.clone(),
            events.clone(),
            registries,
            builders.clone(),
        )?);
        let networks = Arc::new(Networks::load(store.clone(), events.clone())?);
        let volumes = Arc::new(Volumes::load(store.clone(), events.clone())?);
        let containers = Containers::load(
            store.clone(),
            host.clone(),
            events.clone(),
            images.clone(),
            networks.clone(),
            volumes.clone(),
            audit.clone(),
        )
        .await?;
        let watched = containers.clone();
        std::thread::spawn(move || {
            if let Err(error) = watch_resolver(|| watched.refresh_gateways()) {
                tracing::warn!(
                    "running containers will not follow changes to /etc/resolv.conf: {error}"
                );
            }
        });
        // Only now is it known which layers containers still need.
        images.collect_garbage();
        Ok(Self {
            id: identity(&store)?,
            host,
            store,
            events,
            audit,
            builders,
            images,
            networks,
            volumes,
            containers,
        })
    }

    /// Returns the parts that a build uses.
    pub fn build_services(self: &Arc<Self>) -> crate::build::Services {
        crate::build::Services {
            store: self.store.clone(),
            images: self.images.clone(),
            containers: self.containers.clone(),
            builders: self.builders.clone(),
            audit: self.audit.clone(),
            engine: self.clone(), // ALIAS
        }
    }
}

fn identity(store: &Store) -> Result<Id> {
    if let Some((_, id)) = store
        .load(Table::Settings)?
        .into_iter()
        .find(|(key, _)| key == "id")
    {
        return serde_json::from_value(id).context("read the engine's id");
    }
    let id = Id::random();
    store
        .commit([Write::put(Table::Settings, "id", &id)?])
        .map(|()| id)
}
