//! `docker rmi`, with Docker's rules on names and use.

use super::{Images, Reference};
use crate::digest::{Digest, Id};
use crate::error::{Error, Result};
use crate::lock;
use crate::store::{Table, Write};

pub enum Removal {
    Untagged(Reference),
    Deleted(Digest),
}

/// A container, as far as images care.
pub struct User {
    pub container: Id,
    pub image: Digest,
    pub running: bool,
}

/// The names that go when `named` does: a repository's digests go with its last tag.
fn names_removed_with(named: &Reference, all: &[Reference]) -> Vec<Reference> {
    let siblings = all
        .iter()
        .filter(|other| *other != named && other.repository == named.repository);
    let alone = !named.is_tag() || siblings.clone().any(Reference::is_tag);
    std::iter::once(named)
        .chain(siblings.filter(|_| !alone))
        .cloned()
        .collect()
}

impl Images {
    pub fn remove(&self, name: &str, force: bool, users: &[User]) -> Result<Vec<Removal>> {
        let mut catalog = lock(&self.catalog);
        let (image, named) = catalog.find(name)?;
        let (all, short) = (catalog.references_to(&image.id), image.id.id().short());
        let user = users
            .iter()
            .filter(|user| user.image == image.id)
            .max_by_key(|user| user.running);
        let untagged = named
            .as_ref()
            .map_or_else(|| all.clone(), |named| names_removed_with(named, &all));
        let is_last = untagged.len() == all.len();
        let has_one_name = all
            .first()
            .is_none_or(|first| names_removed_with(first, &all).len() == all.len());

        let conflict = match (
            &named,
            user.map(|user| (user.container.short(), user.running)),
        ) {
            (Some(_), Some((user, _))) if is_last && !force => Some(format!(
                "remove repository reference {name:?} (must force) - \
                 container {user} is using its referenced image {short}"
            )),
            (None, Some((user, true))) => Some(format!(
                "delete {short} (cannot be forced) - image is being used by running container {user}"
            )),
            (None, Some((user, false))) if !force => Some(format!(
                "delete {short} (must be forced) - image is being used by stopped container {user}"
            )),
            (None, None) if !force && !has_one_name => Some(format!(
                "delete {short} (must be forced) - image is referenced in multiple repositories"
            )),
            _ => None,
        };
        if let Some(conflict) = conflict {
            return Err(Error::Conflict(format!("conflict: unable to {conflict}")));
        }

        let deleted = is_last && !user.is_some_and(|user| user.running);
        let names = untagged
            .iter()
            .map(|reference| Write::delete(Table::References, reference));
        self.store
            .commit(names.chain(deleted.then(|| Write::delete(Table::Images, &image.id))))?;
        catalog
            .references
            .retain(|reference, _| !untagged.contains(reference));
        untagged
            .iter()
            .for_each(|_| self.announce(&image, "untag", &image.id, image.id.to_string()));
        let mut removals: Vec<_> = untagged.into_iter().map(Removal::Untagged).collect();
        if deleted {
            catalog.images.remove(&image.id);
            drop(catalog);
            self.announce(&image, "delete", &image.id, image.id.to_string());
            removals.extend(
                [image.id.clone()]
                    .into_iter()
                    .chain(self.collect_garbage())
                    .map(Removal::Deleted),
            );
        }
        Ok(removals)
    }
}
