//! The file steps of a Dockerfile: `COPY`, `ADD` and `WORKDIR`. They run in a builder VM, on an image disk whose
//! changes the host throws away. All that the host keeps is the layer that init sends it.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use bulkhead_protocol::frame::DataReader;
use bulkhead_protocol::{Failure, FailureKind, Placement, Reply, SourceKind};
use bulkhead_tar::{Entry, EntryType, expand, has_wildcard, rooted};
use rustix::mount::{MountFlags, UnmountFlags, unmount};

use crate::archive::{self, Mode, Packer};
use crate::changes::Overlay;
use crate::chroot::in_chroot;
use crate::disks::{self, IMAGE_TREE};
use crate::error::{Context, describe};
use crate::users::{Database, Owner};
use crate::{kernel, root};

/// An overlay on the image, whose upper layer collects what one step changes.
const STEP: Overlay = Overlay {
    upper: "/disks/image/upper",
    lowers: &[IMAGE_TREE],
};
/// The overlay's work directory.
const WORK: &str = "/disks/image/work";
/// Where the overlay is mounted.
const MERGED: &str = "/file-ops";

/// Puts the sources, whose tars come from `host`, into the image. Writes the layer that does the same to `sink`.
pub fn make_layer(
    placement: &Placement,
    host: impl Read + Send,
    sink: &mut dyn Write,
) -> Reply<()> {
    disks::with_image(|| {
        fs::create_dir(WORK)
            .and_then(|()| root::make_directory_like(STEP.upper, IMAGE_TREE))
            .context("prepare the disk")?;
        let options = format!(
            "lowerdir={IMAGE_TREE},upperdir={},workdir={WORK},\
             index=off,xino=off,metacopy=off,redirect_dir=off,volatile",
            STEP.upper
        );
        kernel::mount("overlay", MERGED, "overlay", MountFlags::empty(), &options)?;
        let placed = in_chroot(MERGED, || place(placement, host));
        placed.and(unmount(MERGED, UnmountFlags::empty()).context("unmount the draft"))?;
        STEP.pack(sink)?;
        // Files that are deleted before the unmount are never written to the disk.
        fs::remove_dir_all(STEP.upper).context("remove the draft")
    })
}

/// Returns where `path` leads under the thread's root, whether or not anything is there.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    Ok(Path::new("/").join(bulkhead_tar::resolve(path, |link| {
        fs::read_link(link).ok()
    })?))
}

/// Looks up the value of `--chown`. A user alone stands for the group of that name or number too, if there is one.
fn find_owner(name: &str) -> Reply<Owner> {
    let database = Database::load();
    let with_group = if name.contains(':') {
        name
    } else {
        &format!("{name}:{name}")
    };
    let identity = database
        .resolve(with_group, &[])
        .or_else(|_| database.resolve(name, &[]))?;
    Ok(identity.owner())
}

/// Creates `path` and its missing parents. Only the directories that it creates are given to `owner`.
fn make_directories(path: &Path, owner: Option<Owner>) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|directory| !directory.is_dir())
        .collect();
    for directory in missing.into_iter().rev() {
        fs::create_dir(directory).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                io::Error::other(format!("{} is not a directory", directory.display()))
            }
            _ => error,
        })?;
        if let Some(Owner { uid, gid }) = owner {
            chown(directory, Some(uid), Some(gid))?;
        }
    }
    Ok(())
}

/// Unpacks each source's tar from `host` at the destination. The thread's root must be the overlay.
fn place(placement: &Placement, mut host: impl Read) -> Reply<()> {
    let Placement {
        destination: named,
        owner,
        mode,
        sources,
    } = placement;
    let owner = owner.as_deref().map(find_owner).transpose()?;
    let destination = resolve(named.as_ref()).context(format_args!("find {named}"))?;
    let is_directory =
        named.ends_with('/') || destination.is_dir() || sources[..] != [SourceKind::File];
    if is_directory {
        make_directories(&destination, owner).context(format_args!("create {named}"))?;
    }
    for source in sources {
        let adjust = |entry: &mut Entry| {
            if let Some(Owner { uid, gid }) = owner {
                entry.owner = (uid, gid);
            }
            if let Some(mode) = *mode
                && entry.kind != EntryType::Symlink
            {
                entry.mode = mode;
            }
            if *source == SourceKind::File {
                entry.path = if is_directory {
                    resolve(&destination.join(&entry.path))?
                } else {
                    destination.clone()
                };
                if entry.path.is_dir() {
                    return Err(io::ErrorKind::IsADirectory.into());
                }
                make_directories(entry.path.parent().unwrap_or(&entry.path), owner)?;
            }
            Ok(())
        };
        // For a single file, `adjust` gives the entry its whole path.
        let base = if *source == SourceKind::File {
            Path::new("/")
        } else {
            &destination
        };
        let mode = Mode::Copy {
            allow_type_change: true,
            owner: None,
        };
        archive::unpack_adjusted(DataReader::new(&mut host), base, mode, adjust)?;
    }
    Ok(())
}

/// Lists a directory under the thread's root. Any other path has no names.
fn names_in(directory: &Path) -> Vec<OsString> {
    match fs::read_dir(Path::new("/").join(directory)) {
        Ok(entries) => entries.flatten().map(|entry| entry.file_name()).collect(),
        Err(_) => Vec::new(),
    }
}

/// Packs each of `paths` under the thread's root by that same path, after the directories above it. Links on the way to
/// it are followed, and packed as what they lead to.
pub fn pack_trees(paths: &[String], sink: &mut dyn Write) -> Reply<()> {
    let mut packer = Packer::new(sink);
    let follow = |path: &Path| resolve(path).and_then(fs::canonicalize);
    for path in paths {
        let path = rooted(path.as_ref());
        let Ok(found) = follow(&path) else {
            continue;
        };
        for parent in path.ancestors().skip(1) {
            follow(parent)
                .and_then(|directory| packer.add_one(&directory, parent))
                .context(format_args!("pack {parent:?}"))?;
        }
        packer.add_tree(&found, &path)?;
    }
    packer.finish()
}

/// Packs what `patterns` name under the thread's root, each in a numbered directory of its own.
pub fn pack_sources(patterns: &[String], sink: &mut dyn Write) -> Reply<()> {
    let matching = |pattern: &String| {
        let path = rooted(pattern.as_ref());
        if has_wildcard(pattern) {
            expand(&path, names_in)
        } else {
            vec![path]
        }
    };
    let mut packer = Packer::new(sink);
    for (index, path) in patterns.iter().flat_map(matching).enumerate() {
        let found = resolve(&path).and_then(fs::canonicalize).map_err(|error| {
            let cause = match error.kind() {
                io::ErrorKind::NotFound => "file does not exist".to_owned(),
                _ => describe(&error),
            };
            Failure::new(
                FailureKind::Invalid,
                format!("stat {}: {cause}", path.display()),
            )
        })?;
        let name = path.file_name().unwrap_or("root".as_ref());
        packer.add_tree(&found, &Path::new(&format!("{index:010}")).join(name))?;
    }
    packer.finish()
}
