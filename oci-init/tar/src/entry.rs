//! One member of an archive.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar_core::builder::EntryBuilder;
use tar_core::{EntryType, HeaderError};

pub(crate) const BLOCK: usize = 512;

/// What follows the last entry.
pub const END: &[u8] = &[0; 2 * BLOCK];

/// What follows `size` bytes of content.
pub fn padding(size: u64) -> &'static [u8] {
    &END[..usize::try_from(size.wrapping_neg() % BLOCK as u64).unwrap_or(0)]
}

/// All that an archive says of a file, but for its content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Every kind of plain file, sparse or not, is `Regular`.
    pub kind: EntryType,
    /// As written, so it may be absolute or hold `..`.
    pub path: PathBuf,
    /// For a link of either kind.
    pub link_target: PathBuf,
    /// Without the file type.
    pub mode: u32,
    /// User and group.
    pub owner: (u32, u32),
    /// Seconds since the epoch.
    pub modified: i64,
    /// Major and minor.
    pub device: (u32, u32),
    /// Names and values.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The length of the content, holes included.
    pub size: u64,
}

impl Entry {
    /// An empty entry of root's, from the epoch.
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

    /// The blocks that come before its content.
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
