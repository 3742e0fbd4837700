//! The only way to change images and names, in the database and in the catalog alike.
//!
//! A change has three steps, and the catalog is not locked during the slow one:
//!
//! 1. Under the lock, the caller plans its edits, and the images and names that they touch are reserved. If another
//!    change holds any of those, this one waits for it and plans again.
//! 2. The edits are committed to the database. Readers see the catalog as it was.
//! 3. Under the lock, the edits are made in the catalog.
//!
//! So two changes to one image or name reach the disk in the order in which they reach the catalog.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::Image;
use super::catalog::Catalog;
use super::records::ReferenceRecord;
use super::reservations::{Reservation, Reservations};
use crate::digest::Digest;
use crate::error::Result;
use crate::lock;
use crate::reference::Reference;
use crate::store::{Store, Table, Write};

/// One write to the catalog.
pub enum Edit {
    /// Adds an image, or replaces its record.
    PutImage(Arc<Image>),
    /// Points a name at an image, taking it from any other.
    PutName(Reference, Arc<Image>),
    /// Takes a name from the image that has it.
    DeleteName(Reference, Arc<Image>),
    DeleteImage(Arc<Image>),
}

/// Something that only one change at a time may touch.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Image(Digest),
    Name(Reference),
}

impl Edit {
    /// Returns the edits that record `image` and point `names` at it.
    pub fn put(image: &Arc<Image>, names: &[Reference]) -> Vec<Self> {
        let mut edits = vec![Self::PutImage(image.clone())];
        for name in names {
            edits.push(Self::PutName(name.clone(), image.clone()));
        }
        edits
    }

    fn keys(&self, catalog: &Catalog) -> Vec<Key> {
        let key_of = |image: &Arc<Image>| Key::Image(image.id.clone());
        match self {
            Self::PutName(name, image) | Self::DeleteName(name, image) => {
                vec![Key::Name(name.clone()), key_of(image)]
            }
            // The ancestors are included because whether an image may be deleted depends on its children, and whether
            // it may be a parent depends on its own ancestors.
            Self::PutImage(image) | Self::DeleteImage(image) => {
                let mut keys = vec![key_of(image)];
                if let Some(parent) = image.parent() {
                    keys.extend(catalog.lineage(parent).map(key_of));
                }
                keys
            }
        }
    }

    fn to_write(&self) -> Result<Write> {
        match self {
            Self::PutImage(image) => Write::put(Table::Images, &image.id, &image.record),
            Self::PutName(name, image) => {
                let image_id = image.id.clone();
                Write::put(Table::References, name, &ReferenceRecord { image_id })
            }
            Self::DeleteName(name, _) => Ok(Write::delete(Table::References, name)),
            Self::DeleteImage(image) => Ok(Write::delete(Table::Images, &image.id)),
        }
    }

    fn apply_to(&self, catalog: &mut Catalog) {
        match self {
            Self::PutImage(image) => {
                catalog.images.insert(image.id.clone(), image.clone());
            }
            Self::PutName(name, image) => {
                catalog.references.insert(name.clone(), image.id.clone());
            }
            Self::DeleteName(name, _) => {
                catalog.references.remove(name);
            }
            Self::DeleteImage(image) => {
                catalog.images.remove(&image.id);
            }
        }
    }
}

/// A change's edits, and its hold on the images and names that they touch.
///
/// A caller publishes its events before it drops this, so that they come in the order of the changes.
pub struct Change<'a> {
    pub edits: Vec<Edit>,
    _reservation: Reservation<'a, Key>,
}

/// Keeps the catalog and the database in step.
pub struct CatalogWriter {
    catalog: Arc<Mutex<Catalog>>,
    store: Arc<Store>,
    in_progress: Reservations<Key>,
}

impl CatalogWriter {
    pub fn new(catalog: Arc<Mutex<Catalog>>, store: Arc<Store>) -> Self {
        Self {
            catalog,
            store,
            in_progress: Reservations::default(),
        }
    }

    /// Makes all the edits that `plan` returns, or none, and returns once they are on disk.
    ///
    /// `plan` runs under the catalog's lock, so it must do no I/O. It may run several times, and the last run counts.
    pub fn apply(&self, plan: impl FnMut(&Catalog) -> Result<Vec<Edit>>) -> Result<Change<'_>> {
        let change = self.reserve(plan)?;
        self.commit(&change.edits)?;
        Ok(change)
    }

    fn reserve(&self, mut plan: impl FnMut(&Catalog) -> Result<Vec<Edit>>) -> Result<Change<'_>> {
        loop {
            let catalog = lock(&self.catalog);
            let edits = plan(&catalog)?;
            let keys: BTreeSet<_> = edits.iter().flat_map(|edit| edit.keys(&catalog)).collect();
            if let Some(_reservation) = self.in_progress.try_reserve_all(&keys) {
                return Ok(Change {
                    edits,
                    _reservation,
                });
            }
            drop(catalog);
            self.in_progress.wait_until_free(&keys);
        }
    }

    fn commit(&self, edits: &[Edit]) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        let writes: Vec<_> = edits.iter().map(Edit::to_write).collect::<Result<_>>()?;
        self.store.commit(writes)?;
        let mut catalog = lock(&self.catalog);
        for edit in edits {
            edit.apply_to(&mut catalog);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use tempfile::TempDir;

    use super::*;
    use crate::images::records::ImageRecord;

    fn writer() -> (CatalogWriter, TempDir) {
        let root = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::open(root.path()).unwrap());
        (CatalogWriter::new(Arc::default(), store), root)
    }

    fn image(author: &str, parent: Option<&Image>) -> Arc<Image> {
        Image::from_record(ImageRecord {
            is_cached_step: false,
            config: format!(r#"{{"author":"{author}"}}"#),
            tagged: None,
            parent: parent.map(|parent| parent.id.clone()),
        })
        .unwrap()
    }

    fn put(image: &Arc<Image>, name: &str) -> Result<Vec<Edit>> {
        Ok(Edit::put(image, &[name.parse()?]))
    }

    /// Has `second` planned while `first` is on its way to the disk, and lets both finish.
    fn overlap(
        writer: &CatalogWriter,
        first: impl FnMut(&Catalog) -> Result<Vec<Edit>>,
        second: impl Fn(&Catalog) -> Result<Vec<Edit>> + Sync,
    ) {
        let first = writer.reserve(first).unwrap();
        let (planned, has_planned) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                let plan = |catalog: &Catalog| {
                    planned.send(()).unwrap();
                    second(catalog)
                };
                writer.apply(plan).unwrap();
            });
            has_planned.recv().unwrap();
            writer.commit(&first.edits).unwrap();
            drop(first);
        });
    }

    #[test]
    fn a_change_in_progress_holds_up_neither_readers_nor_other_images() {
        let (writer, _root) = writer();
        let _slow = writer.reserve(|_| put(&image("a", None), "a")).unwrap();
        writer.apply(|_| put(&image("b", None), "b")).unwrap();
        let catalog = writer.catalog.try_lock().unwrap();
        assert!(catalog.find("a:latest").is_err());
        assert!(catalog.find("b:latest").is_ok());
    }

    #[test]
    fn the_later_writer_of_a_name_wins_on_disk_and_in_memory() {
        let (writer, _root) = writer();
        let later = image("later", None);
        overlap(
            &writer,
            |_| put(&image("earlier", None), "app"),
            |_| put(&later, "app"),
        );
        let on_disk = Catalog::load(&writer.store).unwrap();
        assert_eq!(on_disk.find("app").unwrap().image.id, later.id);
        assert_eq!(on_disk.references, lock(&writer.catalog).references);
    }

    #[test]
    fn a_removal_sees_the_child_that_was_being_recorded() {
        let (writer, _root) = writer();
        let parent = image("parent", None);
        writer.apply(|_| Ok(Edit::put(&parent, &[]))).unwrap();
        overlap(
            &writer,
            |_| put(&image("child", Some(&parent)), "child"),
            |catalog| match catalog.children(&parent.id).next() {
                Some(_) => Ok(Vec::new()),
                None => Ok(vec![Edit::DeleteImage(parent.clone())]),
            },
        );
        assert_eq!(Catalog::load(&writer.store).unwrap().images.len(), 2);
    }
}
