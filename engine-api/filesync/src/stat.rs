//! Converts between the protocol's `Stat`, whose mode is Go's `fs.FileMode`, and a tar's [`Entry`].

use std::io;
use std::path::PathBuf;

use bollard_buildkit_proto::fsutil::types::Stat;
use bulkhead_tar::{Entry, EntryType};

use crate::{Packet, PacketType, packet};

const MODE_DIR: u32 = 1 << 31;
const MODE_SYMLINK: u32 = 1 << 27;
const MODE_DEVICE: u32 = 1 << 26;
const MODE_NAMED_PIPE: u32 = 1 << 25;
const MODE_CHAR_DEVICE: u32 = 1 << 21;
const MODE_PERM: u32 = 0o777;
/// Go's bit and the POSIX bit for set-user-ID, set-group-ID and sticky.
const SPECIAL_BITS: [(u32, u32); 3] = [(1 << 23, 0o4000), (1 << 22, 0o2000), (1 << 20, 0o1000)];
/// Go's bits for each type but a regular file. A character device has the bits of a block device too, so it comes first.
const TYPES: [(u32, EntryType); 5] = [
    (MODE_DIR, EntryType::Directory),
    (MODE_SYMLINK, EntryType::Symlink),
    (MODE_DEVICE | MODE_CHAR_DEVICE, EntryType::Char),
    (MODE_DEVICE, EntryType::Block),
    (MODE_NAMED_PIPE, EntryType::Fifo),
];
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// Fails unless `text` is a relative path in its simplest form, so that it names one entry within the tree.
fn checked_path(text: String) -> io::Result<PathBuf> {
    bulkhead_tar::check_length(text.as_ref())?;
    if text.contains('\0') || text.split('/').any(|name| ["", ".", ".."].contains(&name)) {
        return Err(io::Error::other(format!("invalid path {text:?}")));
    }
    Ok(text.into())
}

/// Converts what a client says of a file.
pub fn to_entry(stat: Stat) -> io::Result<Entry> {
    let kind = match TYPES.iter().find(|(bits, _)| stat.mode & bits == *bits) {
        Some((_, kind)) => *kind,
        None if stat.linkname.is_empty() => EntryType::Regular,
        None => EntryType::Link,
    };
    let special = SPECIAL_BITS.iter().filter(|(go, _)| stat.mode & go != 0);
    let mode = special.fold(stat.mode & MODE_PERM, |mode, (_, posix)| mode | posix);
    let mut entry = Entry::new(kind, checked_path(stat.path)?, mode);
    let out_of_range = |_| io::Error::other("a file's size or device number is out of range");
    match kind {
        EntryType::Regular => entry.size = stat.size.try_into().map_err(out_of_range)?,
        EntryType::Link => entry.link_target = checked_path(stat.linkname)?,
        EntryType::Symlink => {
            entry.link_target = stat.linkname.into();
            bulkhead_tar::check_length(&entry.link_target)?;
        }
        EntryType::Char | EntryType::Block => {
            entry.device = (
                stat.devmajor.try_into().map_err(out_of_range)?,
                stat.devminor.try_into().map_err(out_of_range)?,
            );
        }
        _ => {}
    }
    entry.modified = stat.mod_time.div_euclid(NANOS_PER_SECOND);
    let xattrs = stat.xattrs.into_iter();
    entry.xattrs = xattrs.map(|(name, value)| (name.into(), value)).collect();
    Ok(entry)
}

/// Makes the packet that lists `entry`. It fails for a name that is not UTF-8, which the protocol cannot carry.
pub fn stat_packet(entry: &Entry) -> io::Result<Packet> {
    let text = |path: &PathBuf| match path.to_str() {
        Some(text) => Ok(text.to_owned()),
        None => Err(io::Error::other(format!("the name {path:?} is not UTF-8"))),
    };
    let kind = TYPES.iter().find(|(_, kind)| *kind == entry.kind);
    let special = SPECIAL_BITS
        .iter()
        .filter(|(_, posix)| entry.mode & posix != 0);
    let bits = special.map(|(go, _)| go).chain(kind.map(|(go, _)| go));
    let stat = Stat {
        path: text(&entry.path)?,
        mode: bits.fold(entry.mode & MODE_PERM, |mode, go| mode | go),
        uid: entry.owner.0,
        gid: entry.owner.1,
        size: entry.size.try_into().map_err(io::Error::other)?,
        mod_time: entry.modified.saturating_mul(NANOS_PER_SECOND),
        linkname: text(&entry.link_target)?,
        devmajor: entry.device.0.into(),
        devminor: entry.device.1.into(),
        xattrs: Default::default(),
    };
    Ok(Packet {
        stat: Some(stat),
        ..packet(PacketType::PacketStat, 0, Vec::new())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_entry_reads_back_the_same(kind in 0..6_usize, mode in 0..0o10000_u32, modified in -9..1_i64 << 32) {
            let kind = TYPES.get(kind).map_or(EntryType::Regular, |(_, kind)| *kind);
            let entry = Entry { modified, ..Entry::new(kind, "a/é", mode) };
            prop_assert_eq!(to_entry(stat_packet(&entry)?.stat.unwrap())?, entry);
        }
    }
}
