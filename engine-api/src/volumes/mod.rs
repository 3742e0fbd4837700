//! Volumes: directories of the data root, which any number of containers may have mounted. Options can make a volume
//! stand for another directory of the host, or for a [`tmpfs`].

mod directory;
mod name;
pub mod orphans;
mod tmpfs;
mod tmpfs_options;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use bulkhead_vmm::tmpfs::Options as TmpfsOptions;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

pub use self::name::VolumeName;
pub use self::tmpfs::TmpfsLease;
use self::tmpfs::TmpfsMounts;
pub use self::tmpfs_options::counted_size;
use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::events::{Event, Events, Subject};
use crate::filters::{Filters, Labels};
use crate::host_path::HostPath;
use crate::keyed_mutex::KeyedMutex;
use crate::lock;
use crate::store::{Store, Table, Write};

pub const DRIVER: &str = "local";
/// The directory, within a volume's own, that holds its files.
const DATA: &str = "_data";
const ANONYMOUS_LABEL: &str = "com.docker.volume.anonymous";
/// A removed volume's directory is renamed to start with this until it has been deleted. No volume's name can.
const DISCARDED_PREFIX: &str = ".discarded-";

/// The body of `POST /volumes/create`, or its like from a mount.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct VolumeRequest {
    /// Empty for an anonymous volume.
    pub name: String,
    pub driver: String,
    pub driver_opts: BTreeMap<String, String>,
    pub labels: Labels,
}

/// A volume, as it is stored. Its serialized names must never change.
#[derive(Serialize, Deserialize)]
pub struct Volume {
    pub name: VolumeName,
    pub created: SystemTime,
    pub labels: Labels,
    /// The driver's options, as they were given.
    pub options: BTreeMap<String, String>,
    /// The host's directory that it stands for, if its options name one.
    pub device: Option<HostPath>,
}

struct Entry {
    volume: Arc<Volume>,
    /// The ids of the containers that have it mounted, whether or not they run.
    users: BTreeSet<String>,
}

/// All volumes.
pub struct Volumes {
    store: Arc<Store>,
    events: Arc<Events>,
    directory: PathBuf,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Held for a name while that volume is created or removed, so that `entries` is not locked while the disk works.
    changing: KeyedMutex<String>,
    /// Held for a volume while a container copies its image's files into it.
    pub filling: KeyedMutex<VolumeName>,
    /// The tmpfs volumes that containers use now.
    pub tmpfs: TmpfsMounts,
}

impl Volume {
    /// The options of the tmpfs that this volume stands for, if it does.
    pub fn tmpfs_options(&self) -> Result<Option<TmpfsOptions>> {
        read_tmpfs_options(&self.options)
    }
}

/// Whether the driver's options ask for a tmpfs. With the flag `bind`, Linux ignores the type.
fn is_tmpfs(options: &BTreeMap<String, String>) -> bool {
    let mut flags = options
        .get("o")
        .into_iter()
        .flat_map(|flags| flags.split(','));
    options.get("type").is_some_and(|kind| kind == "tmpfs")
        && !flags.any(|flag| ["bind", "rbind"].contains(&flag))
}

/// Parses the driver's options, if they ask for a tmpfs. Its `device` is required, as on Docker, and means nothing.
fn read_tmpfs_options(options: &BTreeMap<String, String>) -> Result<Option<TmpfsOptions>> {
    if !is_tmpfs(options) {
        return Ok(None);
    }
    if !options.contains_key("device") {
        return Err(Error::invalid("missing required option: \"device\""));
    }
    let text = options.get("o").map_or("", String::as_str);
    tmpfs_options::parse(text, rustix::system::sysinfo().totalram).map(Some)
}

impl Entry {
    fn unused(volume: Arc<Volume>) -> Self {
        Self {
            volume,
            users: BTreeSet::new(),
        }
    }
}

fn no_such_volume(name: &str) -> Error {
    Error::NotFound(format!("get {name}: no such volume"))
}

impl VolumeRequest {
    /// Checks the driver and its options, and returns the host's directory if they ask for one.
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
        if read_tmpfs_options(&self.driver_opts)?.is_some() {
            return Ok(None);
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
                "Bulkhead does not support volume options type={},o={}: mounting needs root. It has type=none,o=bind,device=PATH and type=tmpfs,device=tmpfs",
                option("type"),
                option("o")
            ))),
        }
    }
}

impl Volumes {
    /// Loads the volumes' records, and finishes what a daemon that was killed left half done.
    pub fn load(store: Arc<Store>, events: Arc<Events>) -> Result<Self> {
        let mut entries: BTreeMap<_, _> = store
            .load(Table::Volumes)?
            .into_iter()
            .map(|(name, volume)| (name, Entry::unused(volume)))
            .collect();
        let directory = store.directory("volumes")?;
        block_in_place(|| finish_interrupted_changes(&store, &directory, &mut entries))?;
        Ok(Self {
            store,
            events,
            directory,
            entries: Mutex::new(entries),
            changing: KeyedMutex::default(),
            filling: KeyedMutex::default(),
            tmpfs: TmpfsMounts::default(),
        })
    }

    /// The directory that holds a volume's files.
    pub fn path(&self, name: &VolumeName) -> PathBuf {
        self.directory.join(name.as_str()).join(DATA)
    }

    /// Opens the top directory of a volume that has no `device`. It fails for a tmpfs that is not mounted. This blocks.
    pub fn open(&self, name: &VolumeName) -> std::io::Result<fs::File> {
        match self.tmpfs.find(name) {
            Some(tmpfs) => tmpfs.open(),
            None if self
                .find(name.as_str())
                .is_ok_and(|volume| is_tmpfs(&volume.options)) =>
            {
                Err(std::io::Error::other("its tmpfs is not mounted"))
            }
            None => fs::File::open(self.path(name)),
        }
    }

    pub fn find(&self, name: &str) -> Result<Arc<Volume>> {
        lock(&self.entries)
            .get(name)
            .map(|entry| entry.volume.clone())
            .ok_or_else(|| no_such_volume(name))
    }

    /// Creates a volume, or returns the one that already has the name. `user` is a container that is about to mount it,
    /// which keeps it from being removed.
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
        let _changing = self.changing.blocking_lock(&name.to_string());
        if self.find(name.as_str()).is_err() {
            block_in_place(|| self.make_directory(&name, request))
                .context(format_args!("create volume {name}"))?;
            let volume = Arc::new(Volume {
                name: name.clone(),
                created: SystemTime::now(),
                labels,
                options: request.driver_opts.clone(),
                device,
            });
            let mut writes = vec![Write::put(Table::Volumes, &name, &volume)?];
            if request.name.is_empty() && user.is_some() {
                writes.push(orphans::mark(&name)?);
            }
            self.store.commit(writes)?;
            lock(&self.entries).insert(name.to_string(), Entry::unused(volume));
            self.emit_event(name.as_str(), "create", []);
        }
        if let Some(user) = user {
            self.add_user(&name, user)?;
        }
        self.find(name.as_str())
    }

    /// The directories above the volume's are synced, since what a guest syncs in it is durable only if they are.
    fn make_directory(&self, name: &VolumeName, request: &VolumeRequest) -> std::io::Result<()> {
        // A release from before tmpfs volumes would keep this one's files in `_data`, on disk. Without that directory
        // it refuses to start the container.
        if is_tmpfs(&request.driver_opts) {
            return fs::create_dir_all(self.directory.join(name.as_str()));
        }
        let path = self.path(name);
        fs::create_dir_all(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        path.ancestors()
            .skip(1)
            .take(2)
            .try_for_each(|directory| fs::File::open(directory)?.sync_all())
    }

    /// Notes that a container has the volume mounted, which keeps it from being removed.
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
        if let Some(entry) = lock(&self.entries).get_mut(name.as_str()) {
            entry.users.remove(user.as_str());
        }
    }

    /// How many containers have the volume mounted.
    pub fn user_count(&self, volume: &Volume) -> usize {
        lock(&self.entries)
            .get(volume.name.as_str())
            .map_or(0, |entry| entry.users.len())
    }

    /// The bytes of the volume's files.
    pub fn size(&self, volume: &Volume) -> u64 {
        block_in_place(|| directory::size(&self.path(&volume.name)))
    }

    /// Removes a volume that no container has, and deletes its files.
    pub fn remove(&self, name: &str) -> Result<()> {
        let changing = self.changing.blocking_lock(&name.to_owned());
        let volume = self.take_if_unused(name)?;
        let discarded = block_in_place(|| self.discard(&volume.name)).inspect_err(|_| {
            lock(&self.entries).insert(name.to_owned(), Entry::unused(volume.clone()));
        })?;
        drop(changing);
        block_in_place(|| delete(&discarded));
        self.emit_event(name, "destroy", []);
        Ok(())
    }

    /// Takes a volume out of the list, so that no container can begin to use it.
    fn take_if_unused(&self, name: &str) -> Result<Arc<Volume>> {
        let mut entries = lock(&self.entries);
        let Entry { volume, users } = entries.get(name).ok_or_else(|| no_such_volume(name))?;
        if !users.is_empty() {
            let users: Vec<_> = users.iter().map(String::as_str).collect();
            return Err(Error::Conflict(format!(
                "remove {name}: volume is in use - [{}]",
                users.join(", ")
            )));
        }
        let volume = volume.clone();
        entries.remove(name);
        Ok(volume)
    }

    /// Moves a volume's directory aside and deletes its record, and returns where the directory now is. It is moved
    /// first, so that a later volume of this name is empty even if the daemon is killed in between.
    fn discard(&self, name: &VolumeName) -> Result<PathBuf> {
        let place = self.directory.join(name.as_str());
        let discarded = self
            .directory
            .join(format!("{DISCARDED_PREFIX}{}", Id::random()));
        match fs::rename(&place, &discarded) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            moved => moved.context(format_args!("remove {name}"))?,
        }
        let deleted = self
            .store
            .commit([Write::delete(Table::Volumes, name), orphans::unmark(name)]);
        if deleted.is_err()
            && let Err(error) = fs::rename(&discarded, &place)
        {
            tracing::warn!("put back volume {name}, which could not be removed: {error}");
        }
        deleted.map(|()| discarded)
    }

    /// The volumes that pass the filters of `docker volume ls`.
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

    /// Removes the unused anonymous volumes, or with the filter `all` every unused one. Returns their names and the bytes
    /// that they held.
    pub fn prune(&self, filters: &Filters) -> Result<(Vec<VolumeName>, u64)> {
        filters.allow_only(&["all", "label", "label!"])?;
        self.store.damaged.check_none_in(&[Table::Containers])?;
        let all = filters.flag("all")? == Some(true);
        let mut removed = Vec::new();
        let mut reclaimed = 0;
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
        self.emit_event("", "prune", [("reclaimed", reclaimed.to_string())]);
        Ok((removed, reclaimed))
    }

    pub fn emit_event<const N: usize>(
        &self,
        name: &str,
        action: &str,
        details: [(&str, String); N],
    ) {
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

/// Cleans up after creations and removals that were cut short.
fn finish_interrupted_changes(
    store: &Store,
    directory: &Path,
    entries: &mut BTreeMap<String, Entry>,
) -> Result<()> {
    let mut discarded = Vec::new();
    for found in fs::read_dir(directory)
        .context("list the volumes")?
        .flatten()
    {
        let name = found.file_name().to_string_lossy().into_owned();
        if name.starts_with(DISCARDED_PREFIX) {
            discarded.push(found.path());
        } else if !entries.contains_key(&name) && !store.damaged.has(Table::Volumes, &name) {
            // A creation made this directory and no record. These calls fail, as they should, if it holds files.
            let _ = fs::remove_dir(found.path().join(DATA));
            let _ = fs::remove_dir(found.path());
        }
    }
    // A removal moved the directory aside, and did not get to delete the record.
    let moved = entries.extract_if(.., |name, _| {
        !discarded.is_empty() && !directory.join(name).exists()
    });
    store.commit(moved.map(|(name, _)| Write::delete(Table::Volumes, name)))?;
    std::thread::spawn(move || discarded.iter().for_each(|path| delete(path)));
    Ok(())
}

/// Deletes a discarded volume's files. After a failure, the next daemon tries again.
fn delete(path: &Path) {
    if let Err(error) = directory::delete(path) {
        tracing::warn!("delete {}: {error}", path.display());
    }
}
