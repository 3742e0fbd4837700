//! The daemon's parts, put together from the bottom up.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use crate::audit::Audit;
use crate::containers::{self, Containers, RelayedConnections, STATE_NAMES};
use crate::digest::Id;
use crate::error::{Context, Result};
use crate::events::Events;
use crate::host::Host;
use crate::images::{Images, Registries};
use crate::metrics::{Gauges, Metrics};
use crate::networks::Networks;
use crate::networks::host::watch_resolver;
use crate::sandboxes::{Builders, Sandboxes, VmFactory};
use crate::store::{Store, Table, Write};
use crate::volumes::Volumes;
use crate::{build, procfs};

/// The key of the engine's id in the table of settings.
const ID_KEY: &str = "id";

/// Everything that the API's handlers can call.
pub struct Engine {
    /// The id that `docker info` shows. It stays the same for as long as the data root does.
    pub id: Id,
    pub host: Arc<Host>,
    pub store: Arc<Store>,
    pub events: Arc<Events>,
    pub audit: Arc<Audit>,
    metrics: Arc<Metrics>,
    pub images: Arc<Images>,
    pub networks: Arc<Networks>,
    pub volumes: Arc<Volumes>,
    builders: Arc<Builders>,
    pub sandboxes: Arc<Sandboxes>,
    pub containers: Arc<Containers>,
    build_cache: Arc<build::Cache>,
}

impl Engine {
    /// Loads the data root, and takes over the containers that an earlier daemon left running. It also returns the
    /// connections that containers make to the API, for the caller to serve.
    pub async fn open(
        data_root: &Path,
        host: Host,
        registries: Registries,
    ) -> Result<(Self, RelayedConnections)> {
        let host = Arc::new(host);
        let store = Arc::new(Store::open(data_root)?);
        let events = Arc::new(Events::default());
        let metrics = Arc::new(Metrics::default());
        let audit_log = host.settings.audit_log.clone();
        let audit_log = audit_log.unwrap_or_else(|| store.root().join("audit.log"));
        let audit = Arc::new(Audit::open(audit_log, metrics.clone())?);

        let vms = Arc::new(VmFactory::new(&host, &store)?);
        let builders = Arc::new(Builders::new(&host, vms.clone()));
        let images = Arc::new(Images::load(
            store.clone(),
            host.clone(),
            events.clone(),
            registries,
            builders.clone(),
        )?);
        let networks = Arc::new(Networks::load(store.clone(), events.clone())?);
        let volumes = Arc::new(Volumes::load(store.clone(), events.clone())?);
        let sandboxes = Arc::new(Sandboxes::new(
            &host,
            vms,
            images.clone(),
            metrics.clone(),
            &containers::usual_machine(&host),
        ));
        let (containers, relayed) = Containers::load(containers::Services {
            host: host.clone(),
            store: store.clone(),
            events: events.clone(),
            audit: audit.clone(),
            images: images.clone(),
            networks: networks.clone(),
            volumes: volumes.clone(),
            sandboxes: sandboxes.clone(),
            metrics: metrics.clone(),
        })
        .await?;

        sandboxes.fill_pool();
        follow_host_resolver(containers.clone());
        // Only now is it known which layers the containers still need.
        images.collect_garbage();
        volumes.remove_orphans()?;
        let engine = Self {
            id: load_or_create_id(&store)?,
            build_cache: Arc::new(build::Cache::load(&store, &host.settings)?),
            host,
            store,
            events,
            audit,
            metrics,
            images,
            networks,
            volumes,
            builders,
            sandboxes,
            containers,
        };
        Ok((engine, relayed))
    }

    /// What the operator should know about the host and the data root.
    pub fn warnings(&self) -> Vec<String> {
        let constant = self
            .host
            .warnings()
            .into_iter()
            .chain(self.store.missing_features.iter().copied());
        constant.map(str::to_owned).collect()
    }

    /// Returns the parts that a build uses.
    pub fn build_services(&self) -> build::Services {
        build::Services {
            store: self.store.clone(),
            images: self.images.clone(),
            containers: self.containers.clone(),
            builders: self.builders.clone(),
            audit: self.audit.clone(),
            sandboxes: self.sandboxes.clone(),
            cache: self.build_cache.clone(),
        }
    }

    /// Measures the current gauges, and renders all metrics in the OpenMetrics text format.
    pub fn render_metrics(&self) -> Result<String> {
        let views: Vec<_> = self
            .containers
            .all()
            .iter()
            .map(|container| container.view())
            .collect();
        let count = |state| {
            (
                state,
                views
                    .iter()
                    .filter(|view| view.state_name() == state)
                    .count(),
            )
        };
        // Containers that share a VM have one runner.
        let runners: BTreeSet<_> = views
            .iter()
            .filter_map(|view| Some(view.runner.as_ref()?.pid()))
            .collect();
        self.metrics.render(&Gauges {
            suspended_containers: views
                .iter()
                .map(|view| u64::from(view.status.is_suspended))
                .sum(),
            containers: STATE_NAMES.map(count).into(),
            container_memory: procfs::memory_of_process_trees(runners),
            host_available_memory: procfs::available_memory(),
        })
    }
}

/// Starts a thread that updates the running containers' gateways whenever the host's `/etc/resolv.conf` changes.
fn follow_host_resolver(containers: Arc<Containers>) {
    std::thread::spawn(move || {
        if let Err(error) = watch_resolver(|| containers.refresh_gateways()) {
            tracing::warn!(
                "running containers will not follow changes to /etc/resolv.conf: {error}"
            );
        }
    });
}

fn load_or_create_id(store: &Store) -> Result<Id> {
    let settings = store.load_with(Table::Settings, |key, value: serde_json::Value| {
        (key == ID_KEY)
            .then(|| serde_json::from_value(value).context("read the engine's id"))
            .transpose()
    })?;
    if let Some(id) = settings.into_iter().flatten().next() {
        return Ok(id);
    }
    let id = Id::random();
    store.commit([Write::put(Table::Settings, ID_KEY, &id)?])?;
    Ok(id)
}
