//! The guest's containers. The first has its slot from boot on, and others may join it, each in a slot of its own.

use std::fs::{self, File};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use bulkhead_protocol::mounts::Mount;
use bulkhead_protocol::{Failure, FailureKind, Limits, Released, Reply, Slot};
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use tokio::task::AbortHandle;

use crate::cgroup::Group;
use crate::disks::{Disks, SCRATCH};
use crate::error::Context;
use crate::network::Network;
use crate::process::{Processes, STARTS};
use crate::workspace::Workspace;
use crate::{kernel, lock, memory};

/// The directories of init's tree that hold a container's mounts. A further slot has them below [`SLOTS`].
pub const DIRECTORIES: [&str; 2] = ["/container", "/disks"];
/// Has a directory for each further slot.
const SLOTS: &str = "/slots";
/// The daemon's `/etc` files are in the guest's memory, in a directory here that is named for the container. Tracing
/// libraries and CI agents learn their container's id by looking for such a path in `/proc/self/mountinfo`.
const ETC_PARENT: &str = "/var/lib/docker/containers";

/// The containers that have been prepared, and not released.
static PRESENT: Mutex<Vec<Arc<Container>>> = Mutex::new(Vec::new());

/// Returns the directory that has the `/etc` files of the container with this id.
pub fn etc_directory(id: &str) -> String {
    format!("{ETC_PARENT}/{id}")
}

/// All that init knows of one container.
pub struct Container {
    pub slot: Slot,
    /// The id by which other containers name it. It is empty until its root is mounted, and changes in a fork.
    pub id: Mutex<String>,
    pub disks: Disks,
    /// The contents of its files in `/etc` as they were last written.
    pub etc_files: Mutex<[Option<String>; 3]>,
    /// Its mounts, parents first. This stays unset for a container that has none.
    pub mounts: OnceLock<Vec<Mount>>,
    /// Where its latest run has a tmpfs.
    pub tmpfs_paths: Mutex<Vec<String>>,
    /// What its user can write to although the root is read-only, if anything.
    pub workspace: OnceLock<Workspace>,
    pub group: Group,
    /// Its network namespace, from when it is first needed.
    network: Mutex<Option<Arc<Network>>>,
    pub processes: Processes,
    /// Whether its workload has ever started in this VM.
    pub has_run: AtomicBool,
    /// Each copy holds this for reading and `Finish` takes it for writing, so that a copy which is under way outlasts the
    /// workload's exit.
    pub copies: RwLock<()>,
    /// The same, for commits. `Finish` takes it only if the workload has run, because a commit may be waiting for a
    /// workload that then fails to start.
    pub commits: RwLock<()>,
    /// The listeners that serve it.
    tasks: Mutex<Vec<AbortHandle>>,
}

impl Container {
    /// Makes the state of an empty slot. `network` is its namespace, if one is ready.
    pub fn new(slot: Slot, network: Option<Network>) -> Reply<Arc<Self>> {
        let container = Self {
            slot,
            id: Mutex::default(),
            disks: Disks::default(),
            etc_files: Mutex::default(),
            mounts: OnceLock::new(),
            tmpfs_paths: Mutex::default(),
            workspace: OnceLock::new(),
            group: Group::new(slot),
            network: Mutex::new(network.map(Arc::new)),
            processes: Processes::default(),
            has_run: false.into(),
            copies: RwLock::default(),
            commits: RwLock::default(),
            tasks: Mutex::default(),
        };
        container.mount_directories()?;
        Ok(Arc::new(container))
    }

    /// Gives each of [`DIRECTORIES`] a new file system, so that one unmount undoes all that is below it.
    pub fn mount_directories(&self) -> Reply<()> {
        DIRECTORIES.iter().try_for_each(|directory| {
            let path = self.path(directory);
            kernel::mount("tmpfs", &path, "tmpfs", MountFlags::empty(), "mode=755")
        })
    }

    /// Returns where this container has `path`, which lies in one of [`DIRECTORIES`].
    pub fn path(&self, path: &str) -> String {
        match self.slot {
            Slot::FIRST => path.to_owned(),
            slot => format!("{SLOTS}/{slot}{path}"),
        }
    }

    /// Lets other containers find this one by `id`.
    pub fn register(self: &Arc<Self>, id: &str) {
        id.clone_into(&mut lock(&self.id));
        lock(&PRESENT).push(self.clone());
    }

    /// Returns the container with this id, if its workload is running.
    pub fn find_running(id: &str) -> Reply<Arc<Self>> {
        let present = lock(&PRESENT);
        let found = present
            .iter()
            .find(|other| *lock(&other.id) == id)
            .filter(|other| other.processes.workload_pid().is_ok());
        found.cloned().ok_or_else(|| {
            let message = format!("cannot join a namespace of a non running container: {id}");
            Failure::new(FailureKind::NotRunning, message)
        })
    }

    /// Returns its network namespace. One with only a loopback device is made if it has none yet.
    pub fn network(&self) -> Reply<Arc<Network>> {
        let mut network = lock(&self.network);
        match &*network {
            Some(network) => Ok(network.clone()),
            None => Ok(network.insert(Network::create(self.slot)?.into()).clone()),
        }
    }

    /// Returns its network namespace, unless it has none yet or has been released.
    pub fn present_network(&self) -> Option<Arc<Network>> {
        lock(&self.network).clone()
    }

    /// Makes `other`'s network namespace this one's too.
    pub fn join_network_of(&self, other: &Self) -> Reply<()> {
        let network = other.network()?;
        *lock(&self.network) = Some(network);
        Ok(())
    }

    /// Replaces its limits, and has the guest grow to make room for them.
    pub fn set_limits(&self, limits: &Limits) -> Reply<()> {
        memory::make_room_for(limits.memory)?;
        self.group.set_limits(limits)
    }

    /// Writes its files to its disk. It does not use `sync`, which through a volume or a bind would wait for all of the
    /// host's disk.
    pub fn sync_disk(&self) -> Reply<()> {
        rustix::fs::syncfs(File::open(self.path(SCRATCH))?)
            .context("write the container's files to disk")
    }

    /// Runs `task` on the runtime until the container is released.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        lock(&self.tasks).push(tokio::spawn(task).abort_handle());
    }

    /// Serves a `Release` request. After a failure, the guest may still be using the slot's windows in the drives.
    pub fn release(&self) -> Reply<Released> {
        lock(&PRESENT).retain(|other| other.slot != self.slot);
        lock(&self.tasks).drain(..).for_each(|task| task.abort());
        self.processes.close(|| self.group.kill())?;
        self.group.remove()?;
        let network = lock(&self.network).take();
        let is_gateway_in_use = match network.filter(|network| network.slot == self.slot) {
            Some(network) => network.release()?,
            None => false,
        };

        let _starts = STARTS.write();
        for directory in DIRECTORIES.map(|directory| self.path(directory)) {
            unmount(&directory, UnmountFlags::DETACH)
                .context(format_args!("unmount {directory}"))?;
        }
        let id = lock(&self.id).clone();
        if !id.is_empty() {
            fs::remove_dir_all(etc_directory(&id)).context("remove the files for /etc")?;
        }
        self.disks.release()?;
        Ok(Released { is_gateway_in_use })
    }
}
