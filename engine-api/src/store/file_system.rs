//! Tries the data root's file system for the features that Bulkhead needs of it.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, XattrFlags, fallocate, fsetxattr};
use rustix::io::Errno;

/// The length of the file that is made to see whether its holes take room.
const TRIAL_LENGTH: u64 = 4 << 20;
/// The unit of `st_blocks`.
const BLOCK_SIZE: u64 = 512;

const NO_HOLES: &str = "the data root's file system cannot keep holes in files, so each container's disk takes its \
    full size and logs never shrink; choose a data root on ext4, XFS, Btrfs or ZFS";
const NO_ATTRIBUTES: &str = "the data root's file system has no user attributes, so volumes do not work; choose a \
    data root on ext4, XFS, Btrfs or ZFS";

/// Returns a message for each feature that the file system of `directory` lacks. It blocks.
pub fn missing_features(directory: &Path) -> std::io::Result<Vec<&'static str>> {
    let file = tempfile::tempfile_in(directory)?;
    let is_unsupported = |outcome| outcome == Err(Errno::OPNOTSUPP);
    let mut missing = Vec::new();
    file.write_all_at(&[1], TRIAL_LENGTH)?;
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if file.metadata()?.blocks() * BLOCK_SIZE >= TRIAL_LENGTH
        || is_unsupported(fallocate(&file, punch, 0, TRIAL_LENGTH))
    {
        missing.push(NO_HOLES);
    }
    if is_unsupported(fsetxattr(
        &file,
        "user.bulkhead.trial",
        b"",
        XattrFlags::empty(),
    )) {
        missing.push(NO_ATTRIBUTES);
    }
    Ok(missing)
}
