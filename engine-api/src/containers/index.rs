//! The containers that exist, by id and by name.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::{Container, Name, no_such_container};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::lock;

/// A name is reserved here before the record that has it is written, and released if that fails. So the lock is never
/// held while the disk works.
#[derive(Default)]
pub struct Index(Mutex<Maps>);

#[derive(Default)]
struct Maps {
    /// Sorted, so that the ids with one prefix are neighbours.
    by_id: BTreeMap<String, Arc<Container>>,
    names: HashMap<Name, Id>,
}

impl Index {
    /// Takes a name for the container `id`, and fails if another has it.
    pub fn reserve_name(&self, name: &Name, id: &Id) -> Result<()> {
        match lock(&self.0).names.entry(name.clone()) {
            Entry::Vacant(entry) => {
                entry.insert(id.clone());
                Ok(())
            }
            Entry::Occupied(entry) => Err(Error::Conflict(format!(
                "Conflict. The container name \"{name}\" is already in use by container \"{}\". \
                 You have to remove (or rename) that container to be able to reuse that name.",
                entry.get()
            ))),
        }
    }

    /// Takes a free name for the container `id`, which was given none.
    pub fn reserve_random_name(&self, id: &Id) -> Name {
        let mut name = Name::random();
        while self.reserve_name(&name, id).is_err() {
            name = Name::random_numbered();
        }
        name
    }

    pub fn release_name(&self, name: &Name) {
        lock(&self.0).names.remove(name);
    }

    /// Makes a container known by its id and its name.
    pub fn insert(&self, container: Arc<Container>) {
        let mut maps = lock(&self.0);
        maps.names
            .insert(container.view().name.clone(), container.id.clone());
        maps.by_id.insert(container.id.to_string(), container);
    }

    pub fn remove(&self, id: &Id, name: &Name) {
        let mut maps = lock(&self.0);
        maps.by_id.remove(id.as_str());
        maps.names.remove(name);
    }

    /// Finds a container by its full id, then by its name, then by the start of its id.
    pub fn find(&self, name: &str) -> Result<Arc<Container>> {
        let maps = lock(&self.0);
        let by_name = || {
            let id = maps.names.get(&name.parse().ok()?)?;
            maps.by_id.get(id.as_str())
        };
        if let Some(container) = maps.by_id.get(name).or_else(by_name) {
            return Ok(container.clone());
        }
        let mut prefixed = maps
            .by_id
            .range(name.to_owned()..)
            .take_while(|(id, _)| !name.is_empty() && id.starts_with(name));
        match (prefixed.next(), prefixed.next()) {
            (Some((_, container)), None) => Ok(container.clone()),
            (Some(_), Some(_)) => Err(Error::Invalid(format!(
                "multiple IDs found with provided prefix: {name}"
            ))),
            (None, _) => Err(no_such_container(name)),
        }
    }

    pub fn all(&self) -> Vec<Arc<Container>> {
        lock(&self.0).by_id.values().cloned().collect()
    }

    /// Lists the containers that run in the same VM as `container`, which is one of them if it runs.
    pub fn in_vm_of(&self, container: &Container) -> Vec<Arc<Container>> {
        let runner_pid = container.view().runner_pid();
        runner_pid.map_or_else(Vec::new, |pid| self.under_runner(pid))
    }

    /// Lists the containers that run in the VM of the runner with this pid.
    pub fn under_runner(&self, pid: u32) -> Vec<Arc<Container>> {
        let mut sharers = self.all();
        sharers.retain(|other| other.view().runner_pid() == Some(pid));
        sharers
    }
}
