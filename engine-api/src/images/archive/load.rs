//! `docker load`.

use std::io::Read;
use std::sync::Arc;

use super::members::Members;
use super::{DOCKER_INDEX, Listing, layout};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::{Image, Images, Reference};
use crate::{go_json, lock};

pub enum LoadProgress {
    Unpacking {
        diff_id: Digest,
        done: u64,
        total: u64,
    },
    /// The name has been taken from this image.
    Renamed(Reference, Digest),
    Named(Reference),
    Unnamed(Digest),
}

type Report<'a> = &'a (dyn Fn(LoadProgress) + Sync);

/// An image that the archive offers.
struct Offer {
    image: Arc<Image>,
    /// The digests of the layers' files, where the archive has them.
    blobs: Vec<Option<Digest>>,
    names: Vec<Reference>,
    parent: Option<Digest>,
}

impl Offer {
    fn new(
        config: Option<Vec<u8>>,
        blobs: Vec<Option<Digest>>,
        names: Vec<Reference>,
        parent: Option<Digest>,
    ) -> Result<Self> {
        let config = config.ok_or_else(|| {
            Error::invalid("an image's configuration is missing from the archive, or damaged")
        })?;
        let image =
            Image::parse(String::from_utf8(config).context("read the image's configuration")?)?;
        match image.objection(blobs.len()) {
            Some(objection) => Err(Error::Invalid(format!("image {} {objection}", image.id))),
            None => Ok(Self {
                image,
                blobs,
                names,
                parent,
            }),
        }
    }

    fn listed(members: &Members, listing: Listing) -> Result<Self> {
        let tag = |text: &String| {
            let name = text
                .parse()
                .and_then(|name: Reference| name.require_tag().map(|()| name));
            name.map_err(|error| error.prefixed(format_args!("the name {text:?}")))
        };
        let blobs = listing
            .layers
            .iter()
            .map(|path| members.digest_at(path).cloned())
            .collect();
        let names = listing.repo_tags.iter().map(tag).collect::<Result<_>>()?;
        Self::new(
            members.document_at(&listing.config)?,
            blobs,
            names,
            listing.parent,
        )
    }

    fn all(members: &Members) -> Result<Vec<Self>> {
        let offers: Vec<_> = if let Some(index) = members.document_at(DOCKER_INDEX)? {
            let listings: Option<Vec<Listing>> = go_json::from_slice(&index)
                .map_err(|error| Error::Invalid(format!("invalid {DOCKER_INDEX}: {error}")))?;
            listings
                .into_iter()
                .flatten()
                .map(|listing| Self::listed(members, listing))
                .collect::<Result<_>>()?
        } else if let Some(index) = members.document_at(layout::INDEX)? {
            let offer = |(name, manifest): (Option<Reference>, layout::Manifest)| {
                let blobs = manifest
                    .layers
                    .into_iter()
                    .map(|layer| Some(layer.digest))
                    .collect();
                Self::new(
                    members.document(&manifest.config.digest)?,
                    blobs,
                    Vec::from_iter(name),
                    None,
                )
            };
            layout::images(&index, |digest| members.document(digest))?
                .into_iter()
                .map(offer)
                .collect::<Result<_>>()?
        } else {
            return Err(Error::Invalid(format!(
                "the archive has neither {DOCKER_INDEX} nor {}; for a tar of files, use docker import",
                layout::INDEX
            )));
        };
        Some(offers)
            .filter(|offers| !offers.is_empty())
            .ok_or_else(|| Error::invalid("the archive lists no image for Linux"))
    }
}

impl Images {
    /// An image is recorded once its layers are verified and its disk is built. Those before a bad one stay.
    pub async fn load_archive(
        &self,
        source: impl Read + Send + 'static,
        report: Report<'_>,
    ) -> Result<()> {
        let directory = self.store.partial()?;
        let spool = move || {
            let members = Members::spool(source, &directory)?;
            Offer::all(&members).map(|offers| (members, offers))
        };
        let (mut members, offers) = tokio::task::spawn_blocking(spool)
            .await
            .context("read the archive")??;
        offers
            .iter()
            .try_for_each(|offer| self.check_arrival(&offer.names))?;
        // All from the start: a layer that two images share is taken out of the archive once.
        let pins: Vec<_> = offers
            .iter()
            .map(|offer| self.pin(&offer.image.config.rootfs.diff_ids))
            .collect();
        for offer in &offers {
            if let Err(error) = self.load_one(&mut members, offer, report).await {
                drop(pins);
                self.collect_garbage();
                return Err(error);
            }
        }
        // Last, because a parent may be listed after its child.
        for Offer { image, parent, .. } in offers.iter().filter(|offer| offer.parent.is_some()) {
            self.register(image.raw_config().to_owned(), parent.as_ref())?;
        }
        Ok(())
    }

    async fn load_one(
        &self,
        members: &mut Members,
        offer: &Offer,
        report: Report<'_>,
    ) -> Result<()> {
        let Offer {
            image,
            blobs,
            names,
            ..
        } = offer;
        let diff_ids = &image.config.rootfs.diff_ids;
        for (diff_id, blob) in diff_ids.iter().zip(blobs) {
            if !self.layers.has(diff_id) {
                let file = blob
                    .as_ref()
                    .and_then(|blob| Some((members.take(blob)?, blob.clone())));
                let missing = || {
                    Error::Invalid(format!(
                        "layer {diff_id} is missing from the archive, or damaged"
                    ))
                };
                let (file, blob) = file.ok_or_else(missing)?;
                self.layers.add(file, blob, diff_id).await?;
            }
        }
        let mut stack = self.roots.stack(&self.layers).await?;
        for diff_id in diff_ids {
            let total = self.size_of([diff_id]);
            stack
                .push(diff_id, |done| {
                    report(LoadProgress::Unpacking {
                        diff_id: diff_id.clone(),
                        done,
                        total,
                    })
                })
                .await?;
        }
        stack.finish().await?;

        let mut catalog = lock(&self.catalog);
        let former: Vec<_> = names
            .iter()
            .map(|name| catalog.references.get(name).cloned())
            .collect();
        self.record(&mut catalog, image, names, |_| ())?;
        for (name, former) in names.iter().zip(former) {
            if let Some(former) = former.filter(|former| *former != image.id) {
                report(LoadProgress::Renamed(name.clone(), former));
            }
            report(LoadProgress::Named(name.clone()));
        }
        if names.is_empty() {
            report(LoadProgress::Unnamed(image.id.clone()));
        }
        self.announce(image, "load", &image.id, image.id.to_string());
        Ok(())
    }
}
