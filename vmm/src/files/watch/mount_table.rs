//! Notices when the host mounts or unmounts something below a share, for which fanotify has no event.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The position of the mount point among the fields of a line of `/proc/self/mountinfo`.
const MOUNT_POINT_FIELD: usize = 4;

/// The host's mounts below the shares.
pub struct MountTable {
    mountinfo: File,
    /// The path of each share as the file spells it, with a slash at the end.
    prefixes: Vec<Vec<u8>>,
    /// The lines that began with one of them at the last reading.
    below_shares: Vec<u8>,
}

/// Spells a directory's path as mountinfo does, and ends it with a slash.
fn prefix(path: &[u8]) -> Vec<u8> {
    let mut prefix = Vec::new();
    for byte in path.strip_suffix(b"/").unwrap_or(path) {
        match byte {
            b' ' | b'\t' | b'\n' | b'\\' => prefix.extend(format!("\\{byte:03o}").bytes()),
            _ => prefix.push(*byte),
        }
    }
    prefix.push(b'/');
    prefix
}

impl MountTable {
    /// Opens the table, which a confined process cannot.
    pub fn open(shares: &[PathBuf]) -> io::Result<Self> {
        let mut table = Self {
            mountinfo: File::open("/proc/self/mountinfo")?,
            prefixes: shares
                .iter()
                .map(|path| prefix(path.as_os_str().as_bytes()))
                .collect(),
            below_shares: Vec::new(),
        };
        table.reread()?;
        Ok(table)
    }

    /// Returns a descriptor for which poll(2) gives `POLLPRI` once after any mount has changed.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.mountinfo.as_fd()
    }

    /// Reads the table again, and returns whether the mounts below the shares have changed.
    pub fn reread(&mut self) -> io::Result<bool> {
        let mut text = Vec::new();
        self.mountinfo.rewind()?;
        self.mountinfo.read_to_end(&mut text)?;
        let is_below_share = |line: &&[u8]| {
            let point = line
                .split(|byte| *byte == b' ')
                .nth(MOUNT_POINT_FIELD)
                .unwrap_or_default();
            self.prefixes.iter().any(|prefix| point.starts_with(prefix))
        };
        let lines = text
            .split_inclusive(|byte| *byte == b'\n')
            .filter(is_below_share);
        let below_shares: Vec<_> = lines.flatten().copied().collect();
        Ok(std::mem::replace(&mut self.below_shares, below_shares) != self.below_shares)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_spelled_as_in_mountinfo() {
        assert_eq!(prefix(b"/my work\\x"), b"/my\\040work\\134x/");
        assert_eq!(prefix(b"/"), b"/");
    }
}
