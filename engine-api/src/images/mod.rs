//! Images: their names, their layers, and the disks built from them.
//!
//! [`Images`] is the entry point. Each Docker command has a file of its own (`pull.rs`, `remove.rs` and so on), which
//! works on three stores: the catalog of images and names (`catalog.rs`), the layers' files (`layers.rs`), and the
//! disks that containers boot from (`roots.rs`).
//!
//! No mutex here is held during disk I/O, so a lookup never waits for the disk. `catalog_writer.rs` explains how
//! writers are kept in order, and `gc.rs` how a deletion is kept from racing with a new use.

mod allowed;
pub mod archive;
mod builder;
mod catalog;
mod catalog_writer;
mod config;
pub mod derive;
mod gc;
mod growing_file;
mod history;
pub mod http_client;
mod image;
mod import;
mod layer_reader;
mod layer_writer;
mod layers;
mod list;
mod media_types;
mod platform;
mod pull;
mod push;
mod records;
mod register;
mod registry;
mod remove;
mod reservations;
mod roots;
mod swept_directory;

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

pub use self::builder::{BuilderVm, BuilderVms};
use self::catalog::Catalog;
pub use self::catalog::LayerLease;
use self::catalog_writer::CatalogWriter;
pub use self::config::{EmptyObject, Healthcheck, HistoryStep, RunConfig, string_or_list};
pub use self::image::Image;
pub use self::import::ImportRequest;
use self::layers::Layers;
pub use self::platform::Platform;
pub use self::pull::{LayerStep, PullProgress, PullRequest};
pub use self::push::{PushProgress, PushRequest, PushStep};
pub use self::register::LeasedLayer;
pub use self::registry::{Credentials, Keyring, Registries, UploadOutcome};
pub use self::remove::{ImageUser, Removal, RemoveOptions};
use self::roots::Roots;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::events::{Event, Events, Subject};
use crate::host::Host;
use crate::keyed_mutex::KeyedMutex;
use crate::lock;
use crate::reference::Reference;
use crate::settings::ImagePattern;
use crate::store::Store;

/// An image, with its names and size at one moment.
pub struct Description {
    pub image: Arc<Image>,
    pub references: Vec<Reference>,
    /// The total length of its layers' uncompressed tars.
    pub size: u64,
}

/// All the images of one daemon.
pub struct Images {
    pub registries: Registries,
    /// The operator's `allowed-images`. With `None`, every image is allowed.
    allowed: Option<Vec<ImagePattern>>,
    /// The most that guests can run, which is what a pull looks for unless it names a platform.
    pub best_platform: Platform,
    store: Arc<Store>,
    events: Arc<Events>,
    /// Images and names are read here, and changed only through `catalog_writer`.
    catalog: Arc<Mutex<Catalog>>,
    catalog_writer: CatalogWriter,
    layers: Layers,
    roots: Roots,
    /// Locked by diff id, so that concurrent pulls download a shared layer once.
    downloads: KeyedMutex<Digest>,
    /// Locked by repository and diff id, so that a layer is sent to a repository once.
    uploads: KeyedMutex<String>,
}

impl Images {
    /// Reads the images, names and layers that `store` has recorded.
    pub fn load(
        store: Arc<Store>,
        host: Arc<Host>,
        events: Arc<Events>,
        registries: Registries,
        builders: Arc<dyn BuilderVms>,
    ) -> Result<Self> {
        let catalog = Arc::new(Mutex::new(Catalog::load(&store)?));
        Ok(Self {
            registries: registries.with_settings(&host.settings.registries)?,
            allowed: host.settings.allowed_images.clone(),
            best_platform: Platform::host_at_level(host.x86_64_level()),
            events,
            catalog_writer: CatalogWriter::new(catalog.clone(), store.clone()),
            catalog,
            layers: Layers::load(store.clone())?,
            roots: Roots::new(&store, host, builders)?,
            store,
            downloads: KeyedMutex::default(),
            uploads: KeyedMutex::default(),
        })
    }

    /// Counts all images, including a build's intermediate ones.
    pub fn count(&self) -> usize {
        lock(&self.catalog).images.len()
    }

    /// Resolves a reference, an id or the start of an id.
    pub fn id_of(&self, name: &str) -> Result<Digest> {
        Ok(lock(&self.catalog).find(name)?.image.id.clone())
    }

    /// Looks an image up by its full id.
    pub fn get(&self, id: &Digest) -> Option<Arc<Image>> {
        lock(&self.catalog).images.get(id).cloned()
    }

    /// Finds an image and leases its layers in one step, so that they stay even if the image is then removed.
    pub fn find_and_lease(&self, name: &str) -> Result<(Arc<Image>, LayerLease)> {
        let mut catalog = lock(&self.catalog);
        let image = catalog.find(name)?.image;
        let lease = catalog.lease(image.diff_ids());
        Ok((image, lease))
    }

    /// Keeps these layers from being collected. They need not be stored yet.
    pub fn lease(&self, diff_ids: &[Digest]) -> LayerLease {
        lock(&self.catalog).lease(diff_ids)
    }

    /// Fails if `wanted` is given, and the image with this name is for another platform.
    pub fn check_platform(&self, name: &str, wanted: Option<&Platform>) -> Result<()> {
        match wanted {
            Some(wanted) => lock(&self.catalog)
                .find(name)?
                .image
                .check_platform(name, wanted),
            None => Ok(()),
        }
    }

    /// Finds an image for `docker image inspect`.
    pub fn describe(&self, name: &str) -> Result<Description> {
        let catalog = lock(&self.catalog);
        Ok(self.description(&catalog, catalog.find(name)?.image))
    }

    fn description(&self, catalog: &Catalog, image: Arc<Image>) -> Description {
        Description {
            references: catalog.references_to(&image.id),
            size: self.size_of(image.diff_ids()),
            image,
        }
    }

    /// Adds up the lengths of these layers' uncompressed tars. A layer that is not stored counts as empty.
    pub fn size_of<'a>(&self, diff_ids: impl IntoIterator<Item = &'a Digest>) -> u64 {
        diff_ids
            .into_iter()
            .filter_map(|diff_id| self.layers.size(diff_id))
            .sum()
    }

    /// Opens the deltas of the disk that holds these layers, bottom first. Those that the cache lacks are built.
    pub async fn root_disk(&self, layers: &LayerLease) -> Result<Vec<File>> {
        let mut stack = self.empty_stack().await?;
        for diff_id in layers.iter() {
            stack.push(diff_id, |_| ()).await?;
        }
        stack.finish().await
    }

    /// Checks a disk that a guest could not mount, and returns whether it was damaged. If so, it has been deleted and
    /// its next use builds it again.
    pub fn drop_damaged_disk(&self, layers: &LayerLease) -> bool {
        self.roots.delete_damaged(layers)
    }

    /// Publishes an event whose actor is the image's id, as most image events have it.
    pub fn publish_event(&self, image: &Image, action: &str) {
        self.publish_named_event(image, action, image.id.to_string(), image.id.to_string());
    }

    /// Publishes an event with this actor id and `name` attribute, beside the image's labels.
    fn publish_named_event(&self, image: &Image, action: &str, id: String, name: String) {
        let mut attributes = image.config.config.labels.clone();
        attributes.insert("name".to_owned(), name);
        self.events.publish(Event {
            subject: Subject::Image,
            action: action.to_owned(),
            id,
            attributes,
            time: SystemTime::now(),
        });
    }
}

/// Encodes a document compactly, with the keys of every object in alphabetical order.
///
/// An image's id is the digest of such a document, so the bytes must not depend on the order of a struct's fields.
fn to_sorted_json(document: &impl serde::Serialize) -> Result<String> {
    let sorted = serde_json::to_value(document).context("encode a document")?;
    Ok(sorted.to_string())
}
