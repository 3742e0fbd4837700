//! Writes a tree as a tar.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_protocol::Reply;
use rustix::fs::{FileType, lgetxattr, major, minor};
use tar_core::builder::EntryBuilder;
use tar_core::{EntryType, HeaderError};

use crate::error::Context;

const BLOCK: u64 = 512;
const CAPABILITY_XATTR: &str = "security.capability";

/// Packs `source` under `name`. With an empty name, only what `source` holds is packed.
pub fn pack(source: &Path, name: &Path, sink: &mut dyn Write) -> Reply<()> {
    let mut first_names = HashMap::new();
    let mut pending = vec![(source.to_owned(), name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        match add(&path, &name, &mut first_names, sink) {
            Ok(children) => pending.extend(
                children
                    .iter()
                    .rev()
                    .map(|child| (path.join(child), name.join(child))),
            ),
            // A running workload may remove what we have listed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            failed => drop(failed.context(format_args!("pack {path:?}"))?),
        }
    }
    Ok(sink.write_all(&[0; 1024])?)
}

/// Writes one entry, and returns the sorted names inside it.
fn add(
    path: &Path,
    name: &Path,
    first_names: &mut HashMap<(u64, u64), PathBuf>,
    sink: &mut dyn Write,
) -> io::Result<Vec<PathBuf>> {
    let metadata = fs::symlink_metadata(path)?;
    let (mut kind, mut target) = match FileType::from_raw_mode(metadata.mode()) {
        FileType::RegularFile => (EntryType::Regular, None),
        FileType::Directory => (EntryType::Directory, None),
        FileType::Symlink => (EntryType::Symlink, Some(fs::read_link(path)?)),
        FileType::CharacterDevice => (EntryType::Char, None),
        FileType::BlockDevice => (EntryType::Block, None),
        FileType::Fifo => (EntryType::Fifo, None),
        FileType::Socket | FileType::Unknown => return Ok(Vec::new()),
    };
    if metadata.is_file() && metadata.nlink() > 1 {
        match first_names.entry((metadata.dev(), metadata.ino())) {
            Entry::Occupied(first) => (kind, target) = (EntryType::Link, Some(first.get().clone())),
            Entry::Vacant(first) => drop(first.insert(name.to_owned())),
        }
    }
    let content = (kind == EntryType::Regular)
        .then(|| File::open(path))
        .transpose()?;
    if !name.as_os_str().is_empty() {
        sink.write_all(
            &header(path, name, kind, target.as_deref(), &metadata).map_err(io::Error::other)?,
        )?;
    }
    if let Some(file) = content {
        // The header has promised this length, even if the file changes meanwhile.
        let copied = io::copy(&mut file.take(metadata.len()), sink)?;
        io::copy(
            &mut io::repeat(0).take(metadata.len().next_multiple_of(BLOCK) - copied),
            sink,
        )?;
    }
    let mut children = Vec::new();
    if metadata.is_dir() {
        children = fs::read_dir(path)?
            .map(|child| Ok(child?.file_name().into()))
            .collect::<io::Result<_>>()?;
        children.sort();
    }
    Ok(children)
}

fn header(
    path: &Path,
    name: &Path,
    kind: EntryType,
    target: Option<&Path>,
    metadata: &Metadata,
) -> Result<Vec<u8>, HeaderError> {
    let name = if metadata.is_dir() {
        name.join("")
    } else {
        name.to_owned()
    };
    let mut builder = EntryBuilder::new_ustar();
    builder
        .path(name.as_os_str().as_bytes())
        .entry_type(kind)
        .mode(metadata.mode() & 0o7777)?;
    builder
        .uid(metadata.uid().into())?
        .gid(metadata.gid().into())?
        .mtime(metadata.mtime().try_into().unwrap_or(0))?;
    builder.size(if kind == EntryType::Regular {
        metadata.len()
    } else {
        0
    })?;
    builder.device(major(metadata.rdev()), minor(metadata.rdev()))?;
    if let Some(target) = target {
        builder.link_name(target.as_os_str().as_bytes());
    }
    let mut capabilities = [0; 64];
    if let Ok(length) = lgetxattr(path, CAPABILITY_XATTR, &mut capabilities) {
        builder.add_pax(
            &format!("SCHILY.xattr.{CAPABILITY_XATTR}"),
            &capabilities[..length],
        );
    }
    Ok(builder.finish_bytes())
}
