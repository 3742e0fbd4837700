//! `docker images`.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{Description, Images, Reference};
use crate::digest::Digest;
use crate::error::Result;
use crate::filters::Filters;
use crate::lock;

/// In a shell pattern, `*` and `?` stop at a slash.
fn fits(pattern: &str, name: &str) -> bool {
    let (parts, names) = (pattern.split('/'), name.split('/'));
    parts.clone().count() == names.clone().count()
        && parts
            .zip(names)
            .all(|(part, name)| bulkhead_tar::matches(part, name))
}

impl Images {
    /// Newest first. A build's intermediate images are left out, unless `all` are wanted.
    pub fn list(&self, filters: &Filters, all: bool) -> Result<Vec<Description>> {
        filters.allow_only(&[
            "before",
            "dangling",
            "label",
            "label!",
            "reference",
            "since",
            "until",
        ])?;
        let (patterns, dangling, until) = (
            filters.values("reference"),
            filters.flag("dangling")?,
            filters.time("until")?,
        );
        let catalog = lock(&self.catalog);
        let creation_times = |key| {
            filters
                .values(key)
                .iter()
                .map(|name| Ok(catalog.find(name)?.0.created()))
                .collect::<Result<Vec<_>>>()
        };
        let (before, since) = (creation_times("before")?, creation_times("since")?);
        let is_wanted = |reference: &Reference| {
            let names = [
                reference.familiar(),
                reference.repository.familiar(),
                reference.to_string(),
                reference.repository.to_string(),
            ];
            patterns
                .iter()
                .any(|pattern| names.iter().any(|name| fits(pattern, name)))
        };

        let parents = catalog.parents();
        let mut found: Vec<_> = catalog
            .images
            .values()
            .map(|image| self.description(&catalog, image.clone()))
            .collect();
        found.retain_mut(
            |Description {
                 image, references, ..
             }| {
                let (is_tagged, is_parent) = (
                    references.iter().any(Reference::is_tag),
                    parents.contains(&image.id),
                );
                let is_hidden = references.is_empty() && is_parent && !all;
                references.retain(|reference| patterns.is_empty() || is_wanted(reference));
                (patterns.is_empty() || !references.is_empty())
                    && !is_hidden
                    && dangling.is_none_or(|dangling| {
                        if dangling {
                            !is_tagged && !is_parent
                        } else {
                            is_tagged
                        }
                    })
                    && before.iter().all(|time| image.created() < *time)
                    && since.iter().all(|time| image.created() > *time)
                    && (until.is_none() || image.created() < until)
                    && filters.match_labels(&image.config.config.labels)
            },
        );
        found.sort_by_key(|description| Reverse(description.image.created()));
        Ok(found)
    }

    /// How many images use each layer, not counting intermediate ones.
    pub fn layer_uses(&self) -> HashMap<Digest, usize> {
        let mut uses = HashMap::new();
        for Description { image, .. } in self.list(&Filters::default(), false).unwrap_or_default() {
            image
                .config
                .rootfs
                .diff_ids
                .iter()
                .for_each(|diff_id| *uses.entry(diff_id.clone()).or_default() += 1);
        }
        uses
    }
}
