//! `docker rmi` and `docker image prune`, with Docker's rules on names and use.

use std::sync::Arc;
use std::time::SystemTime;

use super::catalog::Catalog;
use super::{Image, Images, Reference};
use crate::digest::{Digest, Id};
use crate::error::{Error, Result};
use crate::events::{Event, Subject};
use crate::filters::Filters;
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

/// What still needs an image, from the strongest claim down.
enum Claim<'a> {
    Children,
    Running(&'a Id),
    Stopped(&'a Id),
}

fn user_of<'a>(image: &Image, users: &'a [User]) -> Option<&'a User> {
    users
        .iter()
        .filter(|user| user.image == image.id)
        .max_by_key(|user| user.running)
}

fn claim_on<'a>(catalog: &Catalog, image: &Image, users: &'a [User]) -> Option<Claim<'a>> {
    if catalog
        .images
        .values()
        .any(|other| other.parent() == Some(&image.id))
    {
        return Some(Claim::Children);
    }
    user_of(image, users).map(|user| match user.running {
        true => Claim::Running(&user.container),
        false => Claim::Stopped(&user.container),
    })
}

/// Why an image cannot be removed by its id.
fn obstacle(claim: Option<&Claim>, names: &[Reference], force: bool) -> Option<String> {
    let has_one_name = names
        .iter()
        .any(|name| names_removed_with(name, names).len() == names.len());
    Some(match claim {
        Some(Claim::Children) => "(cannot be forced) - image has dependent child images".to_owned(),
        Some(Claim::Running(user)) => {
            format!(
                "(cannot be forced) - image is being used by running container {}",
                user.short()
            )
        }
        _ if force => return None,
        _ if names.len() > 1 && !has_one_name => {
            "(must be forced) - image is referenced in multiple repositories".to_owned()
        }
        Some(Claim::Stopped(user)) => {
            format!(
                "(must be forced) - image is being used by stopped container {}",
                user.short()
            )
        }
        None => return None,
    })
}

impl Images {
    /// With `parents`, those that have no name and no other use go too.
    pub fn remove(
        &self,
        name: &str,
        force: bool,
        parents: bool,
        users: &[User],
    ) -> Result<Vec<Removal>> {
        let mut catalog = lock(&self.catalog);
        let (image, named) = catalog.find(name)?;
        let (all, short) = (catalog.references_to(&image.id), image.id.id().short());
        let untagged = named
            .as_ref()
            .map_or_else(|| all.clone(), |named| names_removed_with(named, &all));
        let (is_last, claim) = (
            untagged.len() == all.len(),
            claim_on(&catalog, &image, users),
        );
        let conflict = match named {
            Some(_) => user_of(&image, users)
                .filter(|_| is_last && !force)
                .map(|user| {
                    format!(
                        "remove repository reference {name:?} (must force) - \
                     container {} is using its referenced image {short}",
                        user.container.short()
                    )
                }),
            None => {
                obstacle(claim.as_ref(), &all, force).map(|why| format!("delete {short} {why}"))
            }
        };
        if let Some(conflict) = conflict {
            return Err(Error::Conflict(format!("conflict: unable to {conflict}")));
        }

        let delete = is_last && matches!(claim, None | Some(Claim::Stopped(_)));
        let mut removals = self.strike(&mut catalog, &image, untagged, delete)?;
        if delete {
            if parents {
                removals.extend(self.strike_ancestors(&mut catalog, image, users)?);
            }
            drop(catalog);
            removals.extend(
                self.collect_garbage()
                    .into_iter()
                    .map(|(layer, _)| Removal::Deleted(layer)),
            );
        }
        Ok(removals)
    }

    /// Also returns the size of the layers that went.
    pub fn prune(&self, filters: &Filters, users: &[User]) -> Result<(Vec<Removal>, u64)> {
        filters.allow_only(&["dangling", "label", "label!", "until"])?;
        let only_dangling = filters.flag("dangling")?.unwrap_or(true);
        let mut filters = filters.clone();
        filters.0.remove("dangling");
        let mut removals = Vec::new();
        for candidate in self.list(&filters, false)? {
            // It may have been tagged or removed since it was listed.
            let mut catalog = lock(&self.catalog);
            let Some(image) = catalog.images.get(&candidate.image.id).cloned() else {
                continue;
            };
            let (names, claim) = (
                catalog.references_to(&image.id),
                claim_on(&catalog, &image, users),
            );
            let is_dangling = claim.is_none() && !names.iter().any(Reference::is_tag);
            if user_of(&image, users).is_some() || only_dangling && !is_dangling {
                continue;
            }
            removals.extend(self.strike(&mut catalog, &image, names, claim.is_none())?);
            if claim.is_none() {
                removals.extend(self.strike_ancestors(&mut catalog, image, users)?);
            }
        }
        let layers = self.collect_garbage();
        let reclaimed: u64 = layers.iter().map(|(_, size)| size).sum();
        removals.extend(layers.into_iter().map(|(layer, _)| Removal::Deleted(layer)));
        self.events.publish(Event {
            subject: Subject::Image,
            action: "prune".to_owned(),
            id: String::new(),
            attributes: [("reclaimed".to_owned(), reclaimed.to_string())].into(),
            time: SystemTime::now(),
        });
        Ok((removals, reclaimed))
    }

    /// Takes these names, and the image itself if `delete`, out of the records.
    fn strike(
        &self,
        catalog: &mut Catalog,
        image: &Image,
        names: Vec<Reference>,
        delete: bool,
    ) -> Result<Vec<Removal>> {
        let writes = names
            .iter()
            .map(|name| Write::delete(Table::References, name));
        self.store
            .commit(writes.chain(delete.then(|| Write::delete(Table::Images, &image.id))))?;
        let mut removals = Vec::new();
        for name in names {
            catalog.references.remove(&name);
            self.announce(image, "untag", &image.id, image.id.to_string());
            removals.push(Removal::Untagged(name));
        }
        if delete {
            catalog.images.remove(&image.id);
            self.announce(image, "delete", &image.id, image.id.to_string());
            removals.push(Removal::Deleted(image.id.clone()));
        }
        Ok(removals)
    }

    fn strike_ancestors(
        &self,
        catalog: &mut Catalog,
        mut image: Arc<Image>,
        users: &[User],
    ) -> Result<Vec<Removal>> {
        let mut removals = Vec::new();
        while let Some(parent) = image
            .parent()
            .and_then(|id| catalog.images.get(id))
            .cloned()
            && catalog.references_to(&parent.id).is_empty()
            && claim_on(catalog, &parent, users).is_none()
        {
            removals.extend(self.strike(catalog, &parent, Vec::new(), true)?);
            image = parent;
        }
        Ok(removals)
    }
}
