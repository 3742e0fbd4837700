//! `docker images`, and its filters.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::SystemTime;

use super::catalog::Catalog;
use super::{Description, Image, Images};
use crate::digest::Digest;
use crate::error::Result;
use crate::filters::Filters;
use crate::lock;
use crate::reference::Reference;

const FILTERS: [&str; 7] = [
    "before",
    "dangling",
    "label",
    "label!",
    "reference",
    "since",
    "until",
];

/// Matches a shell pattern, in which `*` and `?` stop at a slash.
fn matches_glob(pattern: &str, name: &str) -> bool {
    pattern.split('/').count() == name.split('/').count()
        && pattern
            .split('/')
            .zip(name.split('/'))
            .all(|(pattern, component)| bulkhead_tar::matches(pattern, component))
}

/// Matches the `reference` filter, which may give the short or the full name, with or without the tag.
fn matches_reference(pattern: &str, reference: &Reference) -> bool {
    let spellings = [
        reference.familiar(),
        reference.repository.familiar(),
        reference.to_string(),
        reference.repository.to_string(),
    ];
    spellings.iter().any(|name| matches_glob(pattern, name))
}

/// The filters on an image's time of creation. An image without one counts as older than any other.
struct TimeFilter {
    before: Vec<Option<SystemTime>>,
    since: Vec<Option<SystemTime>>,
    until: Option<SystemTime>,
}

impl TimeFilter {
    fn new(filters: &Filters, catalog: &Catalog) -> Result<Self> {
        // The values of `before` and `since` are names of images.
        let creation_times = |key| -> Result<Vec<_>> {
            let names = filters.values(key).iter();
            names
                .map(|name| Ok(catalog.find(name)?.image.created()))
                .collect()
        };
        Ok(Self {
            until: filters.time("until")?,
            before: creation_times("before")?,
            since: creation_times("since")?,
        })
    }

    fn matches(&self, image: &Image) -> bool {
        self.before.iter().all(|time| image.created() < *time)
            && self.since.iter().all(|time| image.created() > *time)
            && (self.until.is_none() || image.created() < self.until)
    }
}

impl Images {
    /// Lists the images that match `filters`, newest first. A build's intermediate images are left out unless `all`.
    pub fn list(&self, filters: &Filters, all: bool) -> Result<Vec<Description>> {
        filters.allow_only(&FILTERS)?;
        let patterns = filters.values("reference");
        let dangling = filters.flag("dangling")?;
        let catalog = lock(&self.catalog);
        let times = TimeFilter::new(filters, &catalog)?;
        let parents = catalog.parents();

        let mut listed = Vec::new();
        for image in catalog.images.values() {
            let mut description = self.description(&catalog, image.clone());
            let references = &mut description.references;
            let is_tagged = references.iter().any(Reference::is_tag);
            // The build cache needs its steps as a child needs its parent.
            let is_parent = parents.contains(&image.id) || image.is_cached_step();
            let is_intermediate = is_parent && references.is_empty();
            let matches_dangling = match dangling {
                Some(true) => !is_tagged && !is_parent,
                Some(false) => is_tagged,
                None => true,
            };
            if !patterns.is_empty() {
                references.retain(|name| patterns.iter().any(|glob| matches_reference(glob, name)));
                if references.is_empty() {
                    continue;
                }
            }
            if (all || !is_intermediate)
                && matches_dangling
                && times.matches(image)
                && filters.match_labels(&image.config.config.labels)
            {
                listed.push(description);
            }
        }
        listed.sort_by_key(|description| Reverse(description.image.created()));
        Ok(listed)
    }

    /// Counts how many images use each layer, by diff id. Intermediate images do not count.
    pub fn layer_uses(&self) -> HashMap<Digest, usize> {
        let mut uses = HashMap::new();
        // Only a filter can make the listing fail.
        for Description { image, .. } in self.list(&Filters::default(), false).unwrap_or_default() {
            for diff_id in image.diff_ids() {
                *uses.entry(diff_id.clone()).or_default() += 1;
            }
        }
        uses
    }
}
