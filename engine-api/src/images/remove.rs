//! `docker rmi` and `docker image prune`, with Docker's rules on names and use.

use std::sync::Arc;
use std::time::SystemTime;

use super::catalog::{Catalog, Found};
use super::catalog_writer::Edit;
use super::{Image, Images};
use crate::digest::{Digest, Id};
use crate::error::{Error, Result};
use crate::events::{Event, Subject};
use crate::filters::Filters;
use crate::reference::Reference;
use crate::store::Table;

/// One line of the answer to a removal.
pub enum Removal {
    Untagged(Reference),
    /// An image's id, or a layer's diff id.
    Deleted(Digest),
}

/// A container's use of an image. The caller lists these, since this module knows no containers.
pub struct ImageUser {
    pub container: Id,
    pub image: Digest,
    pub running: bool,
}

/// The options of `docker rmi`.
#[derive(Clone, Copy, Default)]
pub struct RemoveOptions {
    /// Whether to go ahead although the image has several names or a stopped container.
    pub force: bool,
    /// Whether to delete its ancestors too, as far as they have no name and no other use.
    pub prune_parents: bool,
}

/// The strongest reason why an image is still needed.
enum Dependent<'a> {
    ChildImage,
    RunningContainer(&'a Id),
    StoppedContainer(&'a Id),
}

/// Returns a container that uses `image`, and a running one if there is any.
fn user_of<'a>(image: &Image, users: &'a [ImageUser]) -> Option<&'a ImageUser> {
    users
        .iter()
        .filter(|user| user.image == image.id)
        .max_by_key(|user| user.running)
}

fn dependent_of<'a>(
    catalog: &Catalog,
    image: &Image,
    users: &'a [ImageUser],
) -> Option<Dependent<'a>> {
    if catalog.children(&image.id).next().is_some() {
        return Some(Dependent::ChildImage);
    }
    let user = user_of(image, users)?;
    Some(if user.running {
        Dependent::RunningContainer(&user.container)
    } else {
        Dependent::StoppedContainer(&user.container)
    })
}

/// Returns those of an image's names that go when `name` does: a repository's digests go with its last tag.
fn names_removed_with(name: &Reference, all_names: &[Reference]) -> Vec<Reference> {
    let siblings = all_names
        .iter()
        .filter(|other| *other != name && other.repository == name.repository);
    let is_last_tag = name.is_tag() && !siblings.clone().any(Reference::is_tag);
    let mut removed = vec![name.clone()];
    if is_last_tag {
        removed.extend(siblings.cloned());
    }
    removed
}

/// Returns Docker's words for why an image cannot be removed by its id, if it cannot.
fn conflict_by_id(
    dependent: Option<&Dependent>,
    names: &[Reference],
    options: RemoveOptions,
) -> Option<String> {
    // A tag and its repository's digests count as one name.
    let has_one_name = names
        .iter()
        .any(|name| names_removed_with(name, names).len() == names.len());
    match dependent {
        Some(Dependent::ChildImage) => {
            Some("(cannot be forced) - image has dependent child images".to_owned())
        }
        Some(Dependent::RunningContainer(container)) => Some(format!(
            "(cannot be forced) - image is being used by running container {}",
            container.short()
        )),
        _ if options.force => None,
        _ if names.len() > 1 && !has_one_name => {
            Some("(must be forced) - image is referenced in multiple repositories".to_owned())
        }
        Some(Dependent::StoppedContainer(container)) => Some(format!(
            "(must be forced) - image is being used by stopped container {}",
            container.short()
        )),
        None => None,
    }
}

fn untag(image: &Arc<Image>, names: Vec<Reference>) -> Vec<Edit> {
    names
        .into_iter()
        .map(|name| Edit::DeleteName(name, image.clone()))
        .collect()
}

/// Returns the edits that delete the ancestors for which the deletion of `image` leaves no name and no use.
fn delete_unused_ancestors(catalog: &Catalog, image: &Image, users: &[ImageUser]) -> Vec<Edit> {
    // Each ancestor's one child is the image that is deleted before it.
    let is_unused = |ancestor: &&Arc<Image>| {
        !ancestor.is_cached_step()
            && catalog.children(&ancestor.id).count() == 1
            && catalog.references_to(&ancestor.id).is_empty()
            && user_of(ancestor, users).is_none()
    };
    let ancestors = catalog.lineage(&image.id).skip(1);
    ancestors
        .take_while(is_unused)
        .map(|ancestor| Edit::DeleteImage(ancestor.clone()))
        .collect()
}

/// Decides what `docker rmi NAME` does.
fn plan_removal(
    catalog: &Catalog,
    name: &str,
    options: RemoveOptions,
    users: &[ImageUser],
) -> Result<Vec<Edit>> {
    let Found { image, reference } = catalog.find(name)?;
    let short_id = image.id.id().short();
    let all_names = catalog.references_to(&image.id);
    let removed_names = match &reference {
        Some(reference) => names_removed_with(reference, &all_names),
        None => all_names.clone(),
    };
    let leaves_no_name = removed_names.len() == all_names.len();
    let dependent = dependent_of(catalog, &image, users);

    if reference.is_none() {
        if let Some(conflict) = conflict_by_id(dependent.as_ref(), &all_names, options) {
            return Err(Error::Conflict(format!(
                "conflict: unable to delete {short_id} {conflict}"
            )));
        }
    } else if leaves_no_name
        && !options.force
        && let Some(user) = user_of(&image, users)
    {
        return Err(Error::Conflict(format!(
            "conflict: unable to remove repository reference {name:?} (must force) - \
             container {} is using its referenced image {short_id}",
            user.container.short()
        )));
    }

    let mut edits = untag(&image, removed_names);
    if leaves_no_name && matches!(dependent, None | Some(Dependent::StoppedContainer(_))) {
        edits.push(Edit::DeleteImage(image.clone()));
        if options.prune_parents {
            edits.extend(delete_unused_ancestors(catalog, &image, users));
        }
    }
    Ok(edits)
}

/// Which images a prune takes, of those that no container uses.
#[derive(Clone, Copy, PartialEq)]
enum PruneScope {
    /// Those with no tag and no children.
    Dangling,
    All,
}

/// Decides what a prune does to one image, which may have been tagged or removed since it was listed.
fn plan_prune(catalog: &Catalog, id: &Digest, scope: PruneScope, users: &[ImageUser]) -> Vec<Edit> {
    let Some(image) = catalog.images.get(id) else {
        return Vec::new();
    };
    let names = catalog.references_to(id);
    let has_children = catalog.children(id).next().is_some();
    let is_dangling = !has_children && !names.iter().any(Reference::is_tag);
    if user_of(image, users).is_some() || (scope == PruneScope::Dangling && !is_dangling) {
        return Vec::new();
    }
    let mut edits = untag(image, names);
    if !has_children {
        edits.push(Edit::DeleteImage(image.clone()));
        edits.extend(delete_unused_ancestors(catalog, image, users));
    }
    edits
}

impl Images {
    /// Removes a name, or an image by its id. An image that is left with no name and no use goes with its layers.
    pub fn remove_image(
        &self,
        name: &str,
        options: RemoveOptions,
        users: &[ImageUser],
    ) -> Result<Vec<Removal>> {
        let mut removals =
            self.apply_removal(|catalog| plan_removal(catalog, name, options, users))?;
        if matches!(removals.last(), Some(Removal::Deleted(_))) {
            for layer in self.collect_garbage() {
                removals.push(Removal::Deleted(layer.diff_id));
            }
        }
        Ok(removals)
    }

    /// Removes the unused images that match `filters`. Returns what went, and the total size of the deleted layers.
    pub fn prune(&self, filters: &Filters, users: &[ImageUser]) -> Result<(Vec<Removal>, u64)> {
        filters.allow_only(&["dangling", "label", "label!", "until"])?;
        self.store
            .damaged
            .check_none_in(&[Table::Containers, Table::References])?;
        let scope = match filters.flag("dangling")? {
            Some(false) => PruneScope::All,
            Some(true) | None => PruneScope::Dangling,
        };
        // To a listing, `dangling=false` would mean only the tagged images.
        let mut filters = filters.clone();
        filters.0.remove("dangling");

        let mut removals = Vec::new();
        for candidate in self.list(&filters, false)? {
            let id = &candidate.image.id;
            removals
                .extend(self.apply_removal(|catalog| Ok(plan_prune(catalog, id, scope, users)))?);
        }
        let mut reclaimed = 0;
        for layer in self.collect_garbage() {
            reclaimed += layer.size;
            removals.push(Removal::Deleted(layer.diff_id));
        }
        self.events.publish(Event {
            subject: Subject::Image,
            action: "prune".to_owned(),
            id: String::new(),
            attributes: [("reclaimed".to_owned(), reclaimed.to_string())].into(),
            time: SystemTime::now(),
        });
        Ok((removals, reclaimed))
    }

    /// Makes the edits that `plan` returns, and publishes an event for each.
    fn apply_removal(&self, plan: impl Fn(&Catalog) -> Result<Vec<Edit>>) -> Result<Vec<Removal>> {
        let change = self.catalog_writer.apply(plan)?;
        let mut removals = Vec::new();
        for edit in &change.edits {
            match edit {
                Edit::DeleteName(name, image) => {
                    self.publish_event(image, "untag");
                    removals.push(Removal::Untagged(name.clone()));
                }
                Edit::DeleteImage(image) => {
                    self.publish_event(image, "delete");
                    removals.push(Removal::Deleted(image.id.clone()));
                }
                Edit::PutImage(_) | Edit::PutName(..) => {}
            }
        }
        Ok(removals)
    }
}
