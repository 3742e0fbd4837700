//! `docker images`.

use std::cmp::Reverse;
use std::collections::HashMap;

use regex_lite::Regex;

use super::{Description, Images, Reference};
use crate::digest::Digest;
use crate::error::Result;
use crate::filters::Filters;
use crate::lock;

/// A shell pattern, in which `*` and `?` stop at a slash.
fn glob(pattern: &str) -> Option<Regex> {
    let mut in_class = false;
    let translate = |letter: char| {
        in_class = (in_class || letter == '[') && letter != ']';
        match letter {
            '*' if !in_class => "[^/]*".to_owned(),
            '?' if !in_class => "[^/]".to_owned(),
            '[' | ']' | '-' | '^' if in_class || letter == ']' => letter.to_string(),
            _ => regex_lite::escape(&letter.to_string()),
        }
    };
    Regex::new(&format!(
        "^{}$",
        pattern.chars().map(translate).collect::<String>()
    ))
    .ok()
}

impl Images {
    /// Newest first.
    pub fn list(&self, filters: &Filters) -> Result<Vec<Description>> {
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
            filters.parsed("reference", glob)?,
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
                .any(|pattern| names.iter().any(|name| pattern.is_match(name)))
        };

        let mut found: Vec<_> = catalog
            .images
            .values()
            .map(|image| self.description(&catalog, image.clone()))
            .collect();
        found.retain_mut(
            |Description {
                 image, references, ..
             }| {
                let is_dangling = !references.iter().any(Reference::is_tag);
                references.retain(|reference| patterns.is_empty() || is_wanted(reference));
                (patterns.is_empty() || !references.is_empty())
                    && dangling.is_none_or(|dangling| dangling == is_dangling)
                    && before.iter().all(|time| image.created() < *time)
                    && since.iter().all(|time| image.created() > *time)
                    && (until.is_none() || image.created() < until)
                    && filters.match_labels(&image.config.config.labels)
            },
        );
        found.sort_by_key(|description| Reverse(description.image.created()));
        Ok(found)
    }

    /// How many images use each layer.
    pub fn layer_uses(&self) -> HashMap<Digest, usize> {
        let mut uses = HashMap::new();
        for image in lock(&self.catalog).images.values() {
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
