//! Images: their names, their layers, and the disks built from them.

mod config;
pub mod derive;
mod layers;
mod list;
mod pull;
mod reference;
mod registry;
mod remove;
mod roots;
mod turns;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use self::config::{Healthcheck, ImageConfig, Platform, RunConfig, word_or_words};
use self::layers::Layers;
pub use self::pull::{LayerStep, Progress, PullRequest};
pub use self::reference::{Reference, Version, split as split_reference};
pub use self::registry::{Credentials, Registries};
pub use self::remove::{Removal, User};
use self::roots::Roots;
use self::turns::Turns;
use crate::digest::{Digest, is_hexadecimal};
use crate::error::{Context, Error, Result};
use crate::events::{Event, Events, Subject};
use crate::host::Host;
use crate::store::{Store, Table, Write};
use crate::{go_json, lock};

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    /// Byte for byte, since the image's id is its digest.
    config: String,
    tagged: Option<SystemTime>,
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

    pub fn created(&self) -> Option<SystemTime> {
        self.config
            .created
            .parse::<jiff::Timestamp>()
            .ok()?
            .try_into()
            .ok()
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

#[derive(Default)]
struct Catalog {
    images: BTreeMap<Digest, Arc<Image>>,
    references: BTreeMap<Reference, Digest>,
    pins: Vec<Weak<[Digest]>>,
}

impl Catalog {
    /// The image, and the reference if `name` is one and not an id.
    fn find(&self, name: &str) -> Result<(Arc<Image>, Option<Reference>)> {
        let reference = name.parse::<Reference>();
        if let Some(image) = reference
            .as_ref()
            .ok()
            .and_then(|reference| self.images.get(self.references.get(reference)?))
        {
            return Ok((image.clone(), reference.ok()));
        }
        let prefix = name.strip_prefix("sha256:").unwrap_or(name);
        let mut found = self
            .images
            .values()
            .filter(|image| is_hexadecimal(prefix) && image.id.id().as_str().starts_with(prefix));
        match (found.next(), found.next()) {
            (Some(image), None) => Ok((image.clone(), None)),
            _ if prefix.len() == 64 && is_hexadecimal(prefix) => {
                Err(Error::NotFound(format!("No such image: sha256:{prefix}")))
            }
            _ => Err(Error::NotFound(format!(
                "No such image: {}",
                reference?.familiar()
            ))),
        }
    }

    fn references_to(&self, id: &Digest) -> Vec<Reference> {
        self.references
            .iter()
            .filter(|(_, target)| *target == id)
            .map(|(reference, _)| reference.clone())
            .collect()
    }

    fn pin(&mut self, diff_ids: &[Digest]) -> Pin {
        let pin = Pin::from(diff_ids);
        if self.pins.len() == self.pins.capacity() {
            self.pins.retain(|pin| pin.strong_count() > 0);
        }
        self.pins.push(Arc::downgrade(&pin));
        pin
    }
}

pub struct Images {
    pub registries: Registries,
    store: Arc<Store>,
    events: Arc<Events>,
    catalog: Mutex<Catalog>,
    layers: Layers,
    roots: Roots,
    downloads: Turns,
}

impl Images {
    pub fn load(
        store: Arc<Store>,
        host: Arc<Host>,
        events: Arc<Events>,
        registries: Registries,
    ) -> Result<Self> {
        let mut catalog = Catalog::default();
        for (_, record) in store.load(Table::Images)? {
            let image = Image::new(record)?;
            catalog.images.insert(image.id.clone(), image);
        }
        for (reference, id) in store.load(Table::References)? {
            catalog.references.insert(reference.parse()?, id);
        }
        let (layers, roots) = (Layers::load(store.clone())?, Roots::new(&store, host)?);
        Ok(Self {
            registries,
            store,
            events,
            catalog: Mutex::new(catalog),
            layers,
            roots,
            downloads: Turns::default(),
        })
    }

    pub fn count(&self) -> usize {
        lock(&self.catalog).images.len()
    }

    pub fn id_of(&self, name: &str) -> Result<Digest> {
        Ok(lock(&self.catalog).find(name)?.0.id.clone())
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

    pub fn tag(&self, name: &str, reference: &Reference) -> Result<()> {
        if !reference.is_tag() {
            return Err(Error::invalid(
                "refusing to create a tag with a digest reference",
            ));
        }
        let mut catalog = lock(&self.catalog);
        let image = Image::new(Record {
            tagged: Some(SystemTime::now()),
            ..catalog.find(name)?.0.record.clone()
        })?;
        self.save(&mut catalog, &image, std::slice::from_ref(reference))?;
        self.announce(&image, "tag", &image.id, reference.familiar());
        Ok(())
    }

    /// Records an image, and points these names at it.
    fn save(
        &self,
        catalog: &mut Catalog,
        image: &Arc<Image>,
        references: &[Reference],
    ) -> Result<()> {
        let names = references
            .iter()
            .map(|reference| Write::put(Table::References, reference, &image.id));
        self.store.commit(
            names
                .chain([Write::put(Table::Images, &image.id, &image.record)])
                .collect::<Result<Vec<_>>>()?,
        )?;
        catalog.references.extend(
            references
                .iter()
                .map(|reference| (reference.clone(), image.id.clone())),
        );
        catalog.images.insert(image.id.clone(), image.clone());
        Ok(())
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

    /// Deletes the layers and disks that no image, container or pull needs, and returns the layers' diff ids.
    pub fn collect_garbage(&self) -> Vec<Digest> {
        // Held throughout, so that nothing can be pinned between the marking and the sweep.
        let catalog = lock(&self.catalog);
        let pins: Vec<Pin> = catalog.pins.iter().filter_map(Weak::upgrade).collect();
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
