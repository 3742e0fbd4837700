//! The volumes with `type=tmpfs` that are mounted now.
//!
//! Each container that uses one holds a [`TmpfsLease`]. When the last has been dropped the volume is no longer mounted,
//! and its next user gets a new, empty tmpfs.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use bulkhead_vmm::descriptor_path;
use bulkhead_vmm::tmpfs::{self, Options};

use super::VolumeName;
use crate::error::{Error, Result};
use crate::keyed_mutex::KeyedMutex;
use crate::lock;

/// The tmpfs of one volume.
struct Mounted {
    name: VolumeName,
    /// It is `None` only during the drop.
    root: Option<File>,
}

impl Drop for Mounted {
    /// Whoever closes a tmpfs last has to wait while its files are freed, so that is left to another thread.
    fn drop(&mut self) {
        let root = self.root.take();
        // If no thread can be started, the root is closed here.
        let _ = std::thread::Builder::new().spawn(move || drop(root));
    }
}

/// Keeps a tmpfs volume mounted.
pub struct TmpfsLease(Arc<Mounted>);

impl TmpfsLease {
    /// Opens the volume's top directory. It is in memory, so this does not block.
    pub fn open(&self) -> io::Result<File> {
        File::open(descriptor_path(
            self.0.root.as_ref().ok_or(io::ErrorKind::NotFound)?,
        ))
    }
}

/// Finds the tmpfs of a volume by its name.
#[derive(Default)]
pub struct TmpfsMounts {
    /// After a restart of the daemon, one tmpfs is here once for each container that was found using it.
    mounted: Mutex<Vec<Weak<Mounted>>>,
    /// Held while a volume is being mounted, so that containers which start together get the same tmpfs.
    mounting: KeyedMutex<VolumeName>,
}

impl TmpfsMounts {
    /// Returns a lease on the volume, if it is mounted.
    pub fn find(&self, name: &VolumeName) -> Option<TmpfsLease> {
        let mounted = lock(&self.mounted);
        let mut live = mounted.iter().filter_map(Weak::upgrade);
        live.find(|tmpfs| tmpfs.name == *name).map(TmpfsLease)
    }

    /// Returns a lease on the volume, which is mounted if need be.
    pub async fn mount(&self, name: &VolumeName, options: Options) -> Result<TmpfsLease> {
        let _mounting = self.mounting.lock(name).await;
        if let Some(lease) = self.find(name) {
            return Ok(lease);
        }
        match tmpfs::make(name.as_str(), options).await {
            Ok(root) => Ok(self.insert(name.clone(), root)),
            Err(failure) => Err(Error::from(failure).prefixed(format_args!("mount volume {name}"))),
        }
    }

    /// Takes `root` as the volume's tmpfs. It may be one that an earlier daemon mounted.
    pub fn insert(&self, name: VolumeName, root: File) -> TmpfsLease {
        let tmpfs = Arc::new(Mounted {
            name,
            root: Some(root),
        });
        let mut mounted = lock(&self.mounted);
        mounted.retain(|other| other.strong_count() > 0);
        mounted.push(Arc::downgrade(&tmpfs));
        TmpfsLease(tmpfs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_mounted_until_its_last_lease_is_dropped() {
        let mounts = TmpfsMounts::default();
        let name = VolumeName::random();
        let first = mounts.insert(name.clone(), File::open("/").unwrap());
        let second = mounts.find(&name).unwrap();
        assert!(mounts.find(&VolumeName::random()).is_none());
        drop(first);
        assert!(mounts.find(&name).is_some());
        drop(second);
        assert!(mounts.find(&name).is_none());
    }
}
