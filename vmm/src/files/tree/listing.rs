//! Lists directories, for `FUSE_READDIR` and `FUSE_READDIRPLUS`.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libc::{S_IFDIR, S_IFMT, S_IFREG};
use rustix::fs::{FileType, RawDir, SeekFrom, seek};
use rustix::io::Result;
use zerocopy::IntoBytes;

use super::{Location, Tree};
use crate::files::node::{FileId, kind_of_entry};
use crate::files::wire::*;

/// Which of the two requests a listing answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListingKind {
    Names,
    /// Each name comes with what a lookup of it would give, or with the node id zero.
    NamesAndEntries,
}

impl Tree {
    /// Lists the directory `nodeid`, which is open as `file`. The offsets are the host's own.
    pub fn list(
        &mut self,
        nodeid: u64,
        file: &OwnedFd,
        request: &ReadIn,
        kind: ListingKind,
    ) -> Result<Vec<u8>> {
        let directory = self.table.open(nodeid)?;
        // The guest would ask again for an entry that it may not keep.
        let has_entries = kind == ListingKind::NamesAndEntries && self.table.is_cacheable(nodeid);
        seek(file, SeekFrom::Start(request.offset))?;
        let mut listing = Listing::new(request, kind);
        let mut buffer = [MaybeUninit::uninit(); 2048];
        let mut entries = RawDir::new(file, &mut buffer);
        loop {
            let listed = match entries.next() {
                Some(Ok(listed)) if listing.has_room(listed.file_name().count_bytes()) => listed,
                // The guest must get the references that it has been counted for. It meets the error next time.
                Some(Err(error)) if listing.bytes.is_empty() => return Err(error),
                _ => return Ok(listing.bytes),
            };
            let name = listed.file_name();
            let entry = Name::new(name).filter(|_| has_entries).and_then(|name| {
                let node = Rc::new(directory.child(name).ok()?);
                self.add_reference(
                    &node,
                    Some(Location {
                        parent: nodeid,
                        name,
                    }),
                )
                .ok()
            });
            let file_kind = match (entry, listed.file_type()) {
                (Some(entry), _) => entry.attr.mode & S_IFMT,
                (None, FileType::Unknown) => 0,
                (None, kind) if kind.as_raw_mode() == S_IFREG => {
                    kind_of_entry(file, name.to_bytes())
                }
                (None, kind) => kind.as_raw_mode(),
            };
            let ino = self.guest_inode(FileId {
                inode: listed.ino(),
                ..directory.id
            });
            listing.push(
                name.to_bytes(),
                ino,
                file_kind,
                listed.next_entry_cookie(),
                entry,
            );
        }
    }

    /// Lists the root, which has an entry for each share, named by its index.
    pub fn list_shares(&self, request: &ReadIn, kind: ListingKind) -> Vec<u8> {
        let mut listing = Listing::new(request, kind);
        for (index, share) in (0..)
            .zip(&self.shares)
            .skip_while(|(index, _)| *index < request.offset)
        {
            let name = index.to_string();
            if !listing.has_room(name.len()) {
                break;
            }
            // A share that is a single file is listed with an unknown type.
            listing.push(
                name.as_bytes(),
                FUSE_ROOT_ID + 1 + index,
                share.host_kind & S_IFDIR,
                index + 1,
                None,
            );
        }
        listing.bytes
    }
}

/// The body of a reply, while it is built.
struct Listing {
    kind: ListingKind,
    bytes: Vec<u8>,
    max_length: usize,
}

impl Listing {
    fn new(request: &ReadIn, kind: ListingKind) -> Self {
        Self {
            kind,
            bytes: Vec::new(),
            max_length: request.size.min(MAX_DATA) as usize,
        }
    }

    /// Returns the length that the listing has with one more name of this length.
    fn length_with(&self, name_length: usize) -> usize {
        let entry_size = match self.kind {
            ListingKind::Names => 0,
            ListingKind::NamesAndEntries => size_of::<EntryOut>(),
        };
        (self.bytes.len() + entry_size + size_of::<Dirent>() + name_length)
            .next_multiple_of(size_of::<u64>())
    }

    fn has_room(&self, name_length: usize) -> bool {
        self.length_with(name_length) <= self.max_length
    }

    /// Appends a name. `file_kind` is one of `S_IF*`, or zero if it is unknown.
    fn push(
        &mut self,
        name: &[u8],
        ino: u64,
        file_kind: u32,
        next_offset: u64,
        entry: Option<EntryOut>,
    ) {
        let end = self.length_with(name.len());
        if self.kind == ListingKind::NamesAndEntries {
            self.bytes.extend(entry.unwrap_or_default().as_bytes());
        }
        let dirent = Dirent {
            ino,
            off: next_offset,
            namelen: name.len().try_into().unwrap_or(0),
            // Each `DT_*` is its `S_IF*`, shifted down.
            type_: file_kind >> S_IFMT.trailing_zeros(),
        };
        self.bytes.extend(dirent.as_bytes());
        self.bytes.extend(name);
        self.bytes.resize(end, 0);
    }
}
