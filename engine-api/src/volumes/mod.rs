//! Volumes: directories of the data root, which any number of containers may have mounted.

mod directory;
mod name;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

pub use self::name::VolumeName;
use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::events::{Event, Events, Subject};
use crate::filters::{Filters, Labels};
use crate::lock;
use crate::mounts::HostPath;
use crate::store::{Store, Table, Write};

pub const DRIVER: &str = "local";
const DATA: &str = "_data";
const ANONYMOUS_LABEL: &str = "com.docker.volume.anonymous";
/// No volume's name starts so.
const DISCARDED_PREFIX: &str = ".discarded-";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct VolumeRequest {
    /// Empty for an anonymous volume.
    pub name: String,
    pub driver: String,
    pub driver_opts: BTreeMap<String, String>,
    pub labels: Labels,
}

#[derive(Serialize, Deserialize)]
pub struct Volume {
    pub name: VolumeName,
    pub created: SystemTime,
    pub labels: Labels,
    pub options: BTreeMap<String, String>,
    /// The host's directory that it stands for, if its options name one.
    pub device: Option<HostPath>,
    /// Held while it is filled from an image.
    #[serde(skip)]
    pub filling: Arc<tokio::sync::Mutex<()>>,
}

struct Entry {
    volume: Arc<Volume>,
    users: BTreeSet<String>,
}

pub struct Volumes {
    store: Arc<Store>,
    events: Arc<Events>,
    directory: PathBuf,
    entries: Mutex<BTreeMap<String, Entry>>,
}

fn no_such_volume(name: &str) -> Error {
    Error::NotFound(format!("get {name}: no such volume"))
}

impl VolumeRequest {
    /// The host's directory that the options ask for.
    pub fn device(&self) -> Result<Option<HostPath>> {
        if !["", DRIVER].contains(&self.driver.as_str()) {
            return Err(Error::NotFound(format!(
                "plugin {:?} not found: Bulkhead has the local volume driver only",
                self.driver
            )));
        }
        if let Some(key) = self
            .driver_opts
            .keys()
            .find(|key| !["type", "o", "device"].contains(&key.as_str()))
        {
            return Err(Error::Invalid(format!("invalid option: {key:?}")));
        }
        let option = |key| self.driver_opts.get(key).map_or("", String::as_str);
        let flags: Vec<_> = option("o")
            .split(',')
            .filter(|flag| *flag != "rw")
            .collect();
        match flags[..] {
            _ if self.driver_opts.is_empty() => Ok(None),
            ["bind" | "rbind"] => HostPath::new(option("device")).map(Some),
            _ => Err(Error::Invalid(format!(
                "Bulkhead does not support volume options type={},o={}: mounting needs root. It has type=none,o=bind,device=PATH",
                option("type"),
                option("o")
            ))),
        }
    }
}

impl Volumes {
    pub fn load(store: Arc<Store>, events: Arc<Events>) -> Result<Self> {
        let entry = |(name, volume)| {
            (
                name,
                Entry {
                    volume,
                    users: BTreeSet::new(),
                },
            )
        };
        let mut entries: BTreeMap<_, _> =
            store.load(Table::Volumes)?.into_iter().map(entry).collect();
        let directory = store.directory("volumes")?;
        let mut discarded = Vec::new();
        for found in fs::read_dir(&directory)
            .context("list the volumes")?
            .flatten()
        {
            let name = found.file_name().to_string_lossy().into_owned();
            if name.starts_with(DISCARDED_PREFIX) {
                discarded.push(found.path());
            } else if !entries.contains_key(&name) {
                // What a creation that was cut short has left. One that holds files stays.
                let _ = fs::remove_dir(found.path().join(DATA));
                let _ = fs::remove_dir(found.path());
            }
        }
        // A removal that was cut short is finished.
        let moved = entries.extract_if(.., |name, _| {
            !discarded.is_empty() && !directory.join(name).exists()
        });
        store.commit(moved.map(|(name, _)| Write::delete(Table::Volumes, name)))?;
        std::thread::spawn(move || discarded.iter().for_each(|path| delete(path)));
        let entries = Mutex::new(entries);
        Ok(Self {
            store,
            events,
            directory,
            entries,
        })
    }

    pub fn path(&self, name: &VolumeName) -> PathBuf {
        self.directory.join(name.as_str()).join(DATA)
    }

    pub fn find(&self, name: &str) -> Result<Arc<Volume>> {
        lock(&self.entries)
            .get(name)
            .map(|entry| entry.volume.clone())
            .ok_or_else(|| no_such_volume(name))
    }

    /// A volume of that name is returned as it is, if there is one. `user` keeps it from being removed.
    pub fn create(
        &self,
        request: &VolumeRequest,
        device: Option<HostPath>,
        user: Option<&Id>,
    ) -> Result<Arc<Volume>> {
        let mut labels = request.labels.clone();
        let name = if request.name.is_empty() {
            labels.insert(ANONYMOUS_LABEL.to_owned(), String::new());
            VolumeName::random()
        } else {
            request.name.parse()?
        };
        let mut entries = lock(&self.entries);
        if !entries.contains_key(name.as_str()) {
            self.make_directory(&name)
                .context(format_args!("create volume {name}"))?;
            let (options, filling) = (request.driver_opts.clone(), Arc::default());
            let volume = Arc::new(Volume {
                name: name.clone(),
                created: SystemTime::now(),
                labels,
                options,
                device,
                filling,
            });
            self.store
                .commit([Write::put(Table::Volumes, &name, &volume)?])?;
            entries.insert(
                name.to_string(),
                Entry {
                    volume,
                    users: BTreeSet::new(),
                },
            );
            self.announce(name.as_str(), "create", []);
        }
        let entry = entries
            .get_mut(name.as_str())
            .ok_or_else(|| no_such_volume(name.as_str()))?;
        entry.users.extend(user.map(Id::to_string));
        Ok(entry.volume.clone())
    }

    /// What a guest syncs in it is on disk only if the directories above are.
    fn make_directory(&self, name: &VolumeName) -> std::io::Result<()> {
        let path = self.path(name);
        fs::create_dir_all(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        block_in_place(|| {
            path.ancestors()
                .skip(1)
                .take(2)
                .try_for_each(|directory| fs::File::open(directory)?.sync_all())
        })
    }

    pub fn add_user(&self, name: &VolumeName, user: &Id) -> Result<()> {
        let mut entries = lock(&self.entries);
        entries
            .get_mut(name.as_str())
            .ok_or_else(|| no_such_volume(name.as_str()))?
            .users
            .insert(user.to_string());
        Ok(())
    }

    pub fn remove_user(&self, name: &VolumeName, user: &Id) {
        lock(&self.entries)
            .get_mut(name.as_str())
            .map(|entry| entry.users.remove(user.as_str()));
    }

    pub fn user_count(&self, volume: &Volume) -> usize {
        lock(&self.entries)
            .get(volume.name.as_str())
            .map_or(0, |entry| entry.users.len())
    }

    pub fn size(&self, volume: &Volume) -> u64 {
        block_in_place(|| directory::size(&self.path(&volume.name)))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let mut entries = lock(&self.entries);
        let Entry { volume, users } = entries.get(name).ok_or_else(|| no_such_volume(name))?;
        if !users.is_empty() {
            let users: Vec<_> = users.iter().map(String::as_str).collect();
            return Err(Error::Conflict(format!(
                "remove {name}: volume is in use - [{}]",
                users.join(", ")
            )));
        }
        // Moved aside first, so that a later volume of this name is empty whatever happens to us.
        let discarded = self
            .directory
            .join(format!("{DISCARDED_PREFIX}{}", Id::random()));
        let place = self.directory.join(volume.name.as_str());
        match fs::rename(&place, &discarded) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            moved => moved.context(format_args!("remove {name}"))?,
        }
        self.store
            .commit([Write::delete(Table::Volumes, name)])
            .inspect_err(|_| drop(fs::rename(&discarded, &place)))?;
        entries.remove(name);
        drop(entries);
        block_in_place(|| delete(&discarded));
        self.announce(name, "destroy", []);
        Ok(())
    }

    pub fn list(&self, filters: &Filters) -> Result<Vec<Arc<Volume>>> {
        filters.allow_only(&["dangling", "driver", "label", "name"])?;
        let dangling = filters.flag("dangling")?;
        let is_wanted = |Entry { volume, users }: &&Entry| {
            dangling.is_none_or(|dangling| dangling == users.is_empty())
                && filters.any("driver", |driver| driver == DRIVER)
                && filters.any("name", |pattern| {
                    Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(volume.name.as_str()))
                })
                && filters.match_labels(&volume.labels)
        };
        Ok(lock(&self.entries)
            .values()
            .filter(is_wanted)
            .map(|entry| entry.volume.clone())
            .collect())
    }

    /// Removes unused volumes, the anonymous ones unless asked for all. Returns their names and the bytes that they held.
    pub fn prune(&self, filters: &Filters) -> Result<(Vec<VolumeName>, u64)> {
        filters.allow_only(&["all", "label", "label!"])?;
        let (all, mut removed, mut reclaimed) = (filters.flag("all")? == Some(true), Vec::new(), 0);
        for volume in self.list(&Filters::default())? {
            let is_wanted = (all || volume.labels.contains_key(ANONYMOUS_LABEL))
                && filters.match_labels(&volume.labels);
            // As on Docker, one with options is never pruned: its files are not ours.
            if is_wanted && volume.options.is_empty() && self.user_count(&volume) == 0 {
                let size = self.size(&volume);
                if self.remove(volume.name.as_str()).is_ok() {
                    removed.push(volume.name.clone());
                    reclaimed += size;
                }
            }
        }
        self.announce("", "prune", [("reclaimed", reclaimed.to_string())]);
        Ok((removed, reclaimed))
    }

    pub fn announce<const N: usize>(&self, name: &str, action: &str, details: [(&str, String); N]) {
        let attributes = details.into_iter().chain([("driver", DRIVER.to_owned())]);
        self.events.publish(Event {
            subject: Subject::Volume,
            action: action.to_owned(),
            id: name.to_owned(),
            attributes: attributes
                .map(|(key, value)| (key.to_owned(), value))
                .collect(),
            time: SystemTime::now(),
        });
    }
}

fn delete(path: &Path) {
    if let Err(error) = directory::delete(path) {
        tracing::warn!("delete {}: {error}", path.display());
    }
}
