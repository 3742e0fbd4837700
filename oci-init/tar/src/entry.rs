//! One member of a tar archive, and how its header is written.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar_core::builder::EntryBuilder;
use tar_core::{EntryType, HeaderError};

/// Headers and contents each fill a whole number of blocks of this size.
pub(crate) const BLOCK_SIZE: usize = 512;

/// The two blocks of zeros that follow an archive's last entry.
pub const END_OF_ARCHIVE: &[u8] = &[0; 2 * BLOCK_SIZE];

/// Returns the zeros that fill the last block of a content of `size` bytes.
pub fn padding(size: u64) -> &'static [u8] {
    &END_OF_ARCHIVE[..usize::try_from(size.wrapping_neg() % BLOCK_SIZE as u64).unwrap_or(0)]
}

/// All that an archive says of a file, but for its content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The type of the file. Every kind of plain file, sparse or not, is `Regular`.
    pub kind: EntryType,
    /// The path as the archive spells it, so it may be absolute or hold `..`.
    pub path: PathBuf,
    /// The target of a hard or symbolic link. It is empty for other kinds.
    pub link_target: PathBuf,
    /// The permission bits, without the file type.
    pub mode: u32,
    /// The user id and the group id.
    pub owner: (u32, u32),
    /// The time of the last modification, in seconds since the epoch.
    pub modified: i64,
    /// The major and minor number of a device node.
    pub device: (u32, u32),
    /// The name and value of each extended attribute.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The length of the content, holes included.
    pub size: u64,
}

impl Entry {
    /// Makes an entry that has no content, belongs to root and dates from the epoch.
    pub fn new(kind: EntryType, path: impl Into<PathBuf>, mode: u32) -> Self {
        Self {
            kind,
            path: path.into(),
            link_target: PathBuf::new(),
            mode,
            owner: (0, 0),
            modified: 0,
            device: (0, 0),
            xattrs: Vec::new(),
            size: 0,
        }
    }

    /// Encodes the blocks that come before the entry's content: a ustar header, after PAX records if it needs any.
    pub fn header(&self) -> io::Result<Vec<u8>> {
        self.encode().map_err(io::Error::other)
    }

    fn encode(&self) -> Result<Vec<u8>, HeaderError> {
        let path = if self.kind == EntryType::Directory {
            &self.path.join("")
        } else {
            &self.path
        };
        let mut builder = EntryBuilder::new_ustar();
        builder
            .path(path.as_os_str().as_bytes())
            .link_name(self.link_target.as_os_str().as_bytes());
        builder
            .entry_type(self.kind)
            .mode(self.mode)?
            .size(self.size)?;
        builder.uid(self.owner.0.into())?.gid(self.owner.1.into())?;
        builder.mtime(self.modified.try_into().unwrap_or(0))?;
        builder.device(self.device.0, self.device.1)?;
        for (name, value) in &self.xattrs {
            builder.add_pax(
                &format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)),
                value,
            );
        }
        Ok(builder.finish_bytes())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Reader;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_header_reads_back_the_same(
            (path, target) in ("[a-zé =\n]{1,300}", "[a-z/.]{1,300}"),
            (mode, owner, modified) in (0..0o10000_u32, any::<(u32, u32)>(), 0..1_i64 << 40),
            value in proptest::collection::vec(any::<u8>(), 1..40),
        ) {
            let xattrs = vec![(b"security.capability".to_vec(), value)];
            let link = Entry::new(EntryType::Symlink, path, mode);
            let entry = Entry { link_target: target.into(), owner, modified, xattrs, ..link };
            prop_assert_eq!(Reader::new(&entry.header()?[..]).next_entry()?, Some(entry));
        }
    }
}
