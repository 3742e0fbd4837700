//! The directories that the user of a container with a read-only root can write to: its home, and its working directory if
//! the image lacks that. Both lie on the container's own disk, and are bound onto themselves before the root is made
//! read-only.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use bulkhead_protocol::{Reply, WorkspaceRequest};
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use crate::chroot;
use crate::error::Context;
use crate::users::{Database, Identity, Owner};

/// The home of a user to whom the image gives none of its own.
const FALLBACK_HOME: &str = "/home/sandbox";
/// The home that Debian gives to users who must have none.
const NO_HOME: &str = "/nonexistent";
/// The most entries that a home in the image may have. Each needs a mount, to stay read-only.
const MAX_IMAGE_ENTRIES: usize = 256;

/// One container's writable directories.
pub struct Workspace {
    pub owner: Owner,
    /// `HOME`, for the owner's processes that are given none.
    pub home: String,
    /// Parents come first.
    directories: Vec<Directory>,
}

struct Directory {
    /// The path, with the image's symbolic links resolved.
    path: PathBuf,
    /// What the image has in it.
    image_entries: Vec<PathBuf>,
}

impl Directory {
    /// Describes `path` if the image has nothing there. The thread's root must be the image's.
    fn if_absent(path: &str) -> Option<Self> {
        let path = chroot::resolve(path.as_ref()).ok()?;
        let is_absent =
            fs::metadata(&path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        (is_absent && path.is_absolute()).then_some(Self {
            path,
            image_entries: Vec::new(),
        })
    }

    /// Describes `path` if it can be the home of `user`. The thread's root must be the image's.
    fn if_fit_for_home(path: &str, user: &Identity) -> Option<Self> {
        Self::if_absent(path).or_else(|| {
            let path = fs::canonicalize(path)
                .ok()
                .filter(|path| path.parent().is_some())?;
            fs::metadata(&path)
                .ok()
                .filter(|found| found.uid() == user.uid)?;
            let entries = fs::read_dir(&path).ok()?.flatten();
            // A link cannot be mounted on. What it leads to is read-only anyway.
            let image_entries: Vec<_> = entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()))
                .map(|entry| entry.path())
                .take(MAX_IMAGE_ENTRIES + 1)
                .collect();
            (image_entries.len() <= MAX_IMAGE_ENTRIES).then_some(Self {
                path,
                image_entries,
            })
        })
    }
}

/// Chooses the directories. The thread's root must be the image's, which the workload cannot have changed.
pub fn choose(request: &WorkspaceRequest) -> Option<Workspace> {
    // An unknown user is no error here: the start of the workload reports it.
    let user = Database::load().resolve(&request.user, &[]).ok()?;
    let candidates = match &request.home {
        Some(given) => vec![given.as_str()],
        None => vec![&user.home, FALLBACK_HOME],
    };
    let found = (candidates.into_iter().filter(|path| *path != NO_HOME))
        .find_map(|path| Some((path, Directory::if_fit_for_home(path, &user)?)));
    let (name, home) = found.unzip();
    let mut directories: Vec<_> = (home.into_iter())
        .chain(Directory::if_absent(&request.working_directory))
        .collect();
    directories.sort_by(|one, other| one.path.cmp(&other.path));
    Some(Workspace {
        owner: user.owner(),
        home: name.unwrap_or(&user.home).to_owned(),
        directories,
    })
}

impl Workspace {
    /// Creates the directories, and forgets one that lies in the other: the user may replace that, so it is never mounted on.
    pub fn create(&mut self) -> Reply<()> {
        let mut outer: Vec<Directory> = Vec::new();
        for directory in std::mem::take(&mut self.directories) {
            let path = &directory.path;
            let is_inner = outer.iter().any(|other| path.starts_with(&other.path));
            if is_inner {
                // What the user has put in its way is the user's own business.
                let _ = self.make_directory(path);
                continue;
            }
            // A mount below it may have had it made already.
            fs::create_dir_all(path)
                .and_then(|()| self.give(path))
                .context(format_args!("create {}", path.display()))?;
            outer.push(directory);
        }
        self.directories = outer;
        Ok(())
    }

    fn give(&self, path: &Path) -> io::Result<()> {
        // Even a `chown` that changes nothing would copy the image's directory up.
        if fs::symlink_metadata(path)?.uid() == self.owner.uid {
            return Ok(());
        }
        lchown(path, Some(self.owner.uid), Some(self.owner.gid))
    }

    /// Creates what is missing of `path`, for the owner.
    pub fn make_directory(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
        fs::create_dir_all(path)?;
        missing.into_iter().try_for_each(|path| self.give(path))
    }

    /// Makes each directory a mount of its own. The thread's root must be the container's, in a new mount namespace.
    pub fn mount(&self) -> Reply<()> {
        for Directory {
            path,
            image_entries,
        } in &self.directories
        {
            mount_bind(path, path).context(format_args!("mount {}", path.display()))?;
            for entry in image_entries {
                mount_bind(entry, entry)
                    .and_then(|()| mount_remount(entry, MountFlags::BIND | MountFlags::RDONLY, ""))
                    .context(format_args!("protect {}", entry.display()))?;
            }
        }
        Ok(())
    }
}
