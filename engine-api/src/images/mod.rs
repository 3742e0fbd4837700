//! Images: their names, their layers, and the disks built from them.

mod allowed;
pub mod archive;
mod builder;
mod catalog;
mod config;
pub mod derive;
mod history;
pub mod http_client;
mod import;
mod layers;
mod list;
mod media_types;
mod pull;
mod push;
mod registry;
mod remove;
mod roots;

use std::collections::HashSet;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use self::builder::{BuilderVm, BuilderVms};
use self::catalog::Catalog;
pub use self::config::{
    Healthcheck, ImageConfig, Platform, Present, RunConfig, Step, word_or_words,
};
pub use self::import::ImportRequest;
pub use self::layers::LayerWriter;
use self::layers::Layers;
pub use self::pull::{LayerStep, Progress, PullRequest};
pub use self::push::{PushProgress, PushRequest, PushStep};
use self::registry::MAX_DOCUMENT;
pub use self::registry::{Credentials, Delivery, Keyring, Registries};
pub use self::remove::{Removal, User};
use self::roots::Roots;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::events::{Event, Events, Subject};
use crate::host::Host;
use crate::keyed_mutex::KeyedMutex;
pub use crate::reference::{Reference, Repository, Version, split as split_reference};
use crate::settings::ImagePattern;
use crate::store::{Store, Table, Write};
use crate::{go_json, lock};

/// Docker's overlay driver stops just short of this.
const MAX_LAYERS: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    /// Byte for byte, since the image's id is its digest.
    config: String,
    tagged: Option<SystemTime>,
    /// The image that this one was built or committed from, on this engine.
    parent: Option<Digest>,
}

pub struct Image {
    pub id: Digest,
    pub config: ImageConfig,
    record: Record,
}

impl Image {
    fn new(record: Record) -> Result<Arc<Self>> {
        let config = go_json::from_slice(record.config.as_bytes())
            .context("read the image's configuration")?;
        Ok(Arc::new(Self {
            id: Digest::of(record.config.as_bytes()),
            config,
            record,
        }))
    }

    fn parse(config: String) -> Result<Arc<Self>> {
        Self::new(Record {
            config,
            tagged: None,
            parent: None,
        })
    }

    pub fn raw_config(&self) -> &str {
        &self.record.config
    }

    pub fn parent(&self) -> Option<&Digest> {
        self.record.parent.as_ref()
    }

    /// Why the image cannot be used, if it cannot. `layers` is how many came with it.
    fn objection(&self, layers: usize) -> Option<String> {
        let (platform, diff_ids) = (self.config.platform(), self.config.rootfs.diff_ids.len());
        if !["", "linux"].contains(&platform.os.as_str()) {
            Some(format!(
                "is for {platform}, which cannot be used on this platform"
            ))
        } else if self.raw_config().len() > MAX_DOCUMENT {
            Some(format!(
                "has a configuration over the limit of {MAX_DOCUMENT} bytes"
            ))
        } else if layers != diff_ids {
            Some(format!(
                "has {layers} layers in its manifest, and {diff_ids} in its configuration"
            ))
        } else {
            (layers > MAX_LAYERS)
                .then(|| format!("has {layers} layers, over the limit of {MAX_LAYERS}"))
        }
    }

    pub fn created(&self) -> Option<SystemTime> {
        config::parse_time(&self.config.created)
    }

    pub fn tagged(&self) -> Option<SystemTime> {
        self.record.tagged
    }
}

/// An image, with its names and size at one moment.
pub struct Description {
    pub image: Arc<Image>,
    pub references: Vec<Reference>,
    pub size: u64,
}

/// Keeps a list of layers, and the disk built from them, from being collected.
pub type Pin = Arc<[Digest]>;

/// A stored layer that no image may have yet. It is not collected while this lives.
pub struct HeldLayer {
    pub diff_id: Digest,
    _pin: Pin,
}

pub struct Images {
    pub registries: Registries,
    allowed: Option<Vec<ImagePattern>>,
    store: Arc<Store>,
    events: Arc<Events>,
    catalog: Mutex<Catalog>,
    layers: Layers,
    roots: Roots,
    downloads: KeyedMutex<Digest>,
    uploads: KeyedMutex<Digest>,
}

impl Images {
    pub fn load(
        store: Arc<Store>,
        host: Arc<Host>,
        events: Arc<Events>,
        registries: Registries,
        builders: Arc<dyn BuilderVms>,
    ) -> Result<Self> {
        let mut catalog = Catalog::default();
        for (_, record) in store.load(Table::Images)? {
            let image = Image::new(record)?;
            catalog.images.insert(image.id.clone(), image);
        }
        for (reference, id) in store.load(Table::References)? {
            catalog.references.insert(reference.parse()?, id);
        }
        let registries = registries.with_settings(&host.settings.registries)?;
        let allowed = host.settings.allowed_images.clone();
        let (layers, roots) = (
            Layers::load(store.clone())?,
            Roots::new(&store, host, builders)?,
        );
        Ok(Self {
            registries,
            allowed,
            store,
            events,
            catalog: Mutex::new(catalog),
            layers,
            roots,
            downloads: KeyedMutex::default(),
            uploads: KeyedMutex::default(),
        })
    }

    pub fn count(&self) -> usize {
        lock(&self.catalog).images.len()
    }

    pub fn id_of(&self, name: &str) -> Result<Digest> {
        Ok(lock(&self.catalog).find(name)?.0.id.clone())
    }

    pub fn get(&self, id: &Digest) -> Option<Arc<Image>> {
        lock(&self.catalog).images.get(id).cloned()
    }

    /// Finds an image for a container, which keeps its layers even if the image is removed.
    pub fn find_and_pin(&self, name: &str) -> Result<(Arc<Image>, Pin)> {
        let mut catalog = lock(&self.catalog);
        let (image, _) = catalog.find(name)?;
        let pin = catalog.pin(&image.config.rootfs.diff_ids);
        Ok((image, pin))
    }

    pub fn pin(&self, diff_ids: &[Digest]) -> Pin {
        lock(&self.catalog).pin(diff_ids)
    }

    pub fn describe(&self, name: &str) -> Result<Description> {
        let catalog = lock(&self.catalog);
        Ok(self.description(&catalog, catalog.find(name)?.0))
    }

    fn description(&self, catalog: &Catalog, image: Arc<Image>) -> Description {
        Description {
            references: catalog.references_to(&image.id),
            size: self.size_of(&image.config.rootfs.diff_ids),
            image,
        }
    }

    pub fn size_of<'a>(&self, diff_ids: impl IntoIterator<Item = &'a Digest>) -> u64 {
        diff_ids
            .into_iter()
            .filter_map(|diff_id| self.layers.get(diff_id))
            .map(|layer| layer.size)
            .sum()
    }

    pub fn layer_writer(&self) -> Result<LayerWriter> {
        self.layers.writer()
    }

    pub fn keep_layer(&self, writer: LayerWriter) -> Result<HeldLayer> {
        let (file, diff_id, size) = writer.finish()?;
        let _pin = self.pin(std::slice::from_ref(&diff_id));
        self.layers.add_plain(file, &diff_id, size)?;
        Ok(HeldLayer { diff_id, _pin })
    }

    /// Records an image without a name. The caller has stored its layers, and holds them.
    pub fn register(&self, config: String, parent: Option<&Digest>) -> Result<Arc<Image>> {
        let image = Image::parse(config)?;
        let diff_ids = &image.config.rootfs.diff_ids;
        if let Some(objection) = image.objection(diff_ids.len()) {
            return Err(Error::Invalid(format!("the image {objection}")));
        }
        let mut catalog = lock(&self.catalog);
        if let Some(missing) = diff_ids
            .iter()
            .find(|diff_id| self.layers.get(diff_id).is_none())
        {
            return Err(Error::Internal(format!("layer {missing} is missing")));
        }
        // Taking a descendant for a parent would make a loop.
        let parent = parent.filter(|parent| {
            catalog.images.contains_key(parent)
                && catalog
                    .lineage(parent)
                    .all(|ancestor| ancestor.id != image.id)
        });
        self.record(&mut catalog, &image, &[], |record| {
            record.parent = parent.cloned().or(record.parent.take());
        })
    }

    pub fn tag(&self, name: &str, reference: &Reference) -> Result<()> {
        self.check_new_name(name, reference)?;
        self.give_name(name, reference)
    }

    fn give_name(&self, name: &str, reference: &Reference) -> Result<()> {
        reference.require_tag()?;
        let mut catalog = lock(&self.catalog);
        let (image, _) = catalog.find(name)?;
        self.record(
            &mut catalog,
            &image,
            std::slice::from_ref(reference),
            |record| {
                record.tagged = Some(SystemTime::now());
            },
        )?;
        self.announce(&image, "tag", &image.id, reference.familiar());
        Ok(())
    }

    /// Records an image, or amends its record, and points these names at it. No image gets a name in any other way.
    fn record(
        &self,
        catalog: &mut Catalog,
        image: &Arc<Image>,
        names: &[Reference],
        amend: impl FnOnce(&mut Record),
    ) -> Result<Arc<Image>> {
        let mut record = catalog
            .images
            .get(&image.id)
            .unwrap_or(image)
            .record
            .clone();
        amend(&mut record);
        let image = Image::new(record)?;
        let writes = names
            .iter()
            .map(|name| Write::put(Table::References, name, &image.id));
        self.store.commit(
            writes
                .chain([Write::put(Table::Images, &image.id, &image.record)])
                .collect::<Result<Vec<_>>>()?,
        )?;
        catalog
            .references
            .extend(names.iter().map(|name| (name.clone(), image.id.clone())));
        catalog.images.insert(image.id.clone(), image.clone());
        Ok(image)
    }

    fn announce(&self, image: &Image, action: &str, id: impl ToString, name: String) {
        let mut attributes = image.config.config.labels.clone();
        attributes.insert("name".to_owned(), name);
        let (action, id) = (action.to_owned(), id.to_string());
        self.events.publish(Event {
            subject: Subject::Image,
            action,
            id,
            attributes,
            time: SystemTime::now(),
        });
    }

    /// The deltas of the disk that holds these layers. What the cache lacks is built first.
    pub async fn root_disk(&self, layers: &Pin) -> Result<Vec<File>> {
        let mut stack = self.roots.stack(&self.layers).await?;
        for diff_id in layers.iter() {
            stack.push(diff_id, |_| ()).await?;
        }
        stack.finish().await
    }

    /// For a disk that a guest could not mount. Says whether it was damaged; the next use then builds it again.
    pub fn drop_damaged_disk(&self, layers: &Pin) -> bool {
        self.roots.drop_damaged(layers)
    }

    /// Deletes the layers and disks that no image has and nobody has pinned. Returns the layers, with their sizes.
    pub fn collect_garbage(&self) -> Vec<(Digest, u64)> {
        // Held throughout, so that nothing can be pinned between the marking and the sweep.
        let catalog = lock(&self.catalog);
        let pins = catalog.pins();
        let of_images = catalog
            .images
            .values()
            .map(|image| &image.config.rootfs.diff_ids[..]);
        let wanted: HashSet<&[Digest]> = of_images.chain(pins.iter().map(|pin| &pin[..])).collect();
        let collected = self.roots.keep_only(wanted.iter().copied());
        let collected = collected.and_then(|()| {
            self.layers
                .keep_only(&wanted.into_iter().flatten().cloned().collect())
        });
        collected
            .inspect_err(|error| tracing::warn!("collect unused layers: {error}"))
            .unwrap_or_default()
    }

    /// Lets go of a container's layers, which may be the last use of a removed image.
    pub fn release(&self, image: &Digest, pin: Pin) {
        drop(pin);
        if !lock(&self.catalog).images.contains_key(image) {
            self.collect_garbage();
        }
    }
}
