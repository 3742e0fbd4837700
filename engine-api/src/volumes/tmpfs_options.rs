//! The mount options of a volume with `type=tmpfs`, which the driver's option `o` lists.

use bulkhead_vmm::tmpfs::Options;

use crate::error::{Error, Result};

/// The options that ask for what a volume is anyway.
const DEFAULT_FLAGS: [&str; 8] = [
    "", "defaults", "rw", "exec", "suid", "dev", "async", "relatime",
];
/// Linux's mode for the root of a tmpfs.
const DEFAULT_MODE: u32 = 0o1777;
/// The permission bits of a mode, with setuid, setgid and sticky.
const ALLPERMS: u32 = 0o7777;
/// The memory that Linux reckons for each inode of a tmpfs, with its name and attributes.
const BYTES_PER_INODE: u64 = 1024;
/// The fewest inodes that a tmpfs gets unless `nr_inodes` asks for fewer.
const MIN_INODES: u64 = 1024;

/// Parses the comma-separated `text`. `host_memory` is the bytes of which `size=N%` is a part.
///
/// Inodes take memory that `size` does not count, so unless `nr_inodes` is given they get as much again, and no more.
pub fn parse(text: &str, host_memory: u64) -> Result<Options> {
    let mut options = Options {
        size: None,
        nr_inodes: None,
        mode: DEFAULT_MODE,
        uid: 0,
        gid: 0,
    };
    for option in text
        .split(',')
        .filter(|option| !DEFAULT_FLAGS.contains(option))
    {
        let invalid = || Error::Invalid(format!("invalid tmpfs option {option:?}"));
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match key {
            "size" => options.size = Some(size(value, host_memory).ok_or_else(invalid)?),
            "nr_inodes" => options.nr_inodes = Some(amount(value).ok_or_else(invalid)?),
            "mode" => options.mode = mode(value).ok_or_else(invalid)?,
            "uid" => options.uid = id(value).ok_or_else(invalid)?,
            "gid" => options.gid = id(value).ok_or_else(invalid)?,
            _ => {
                return Err(Error::Invalid(format!(
                    "Bulkhead does not support the option {option:?} for a tmpfs volume. It has size, nr_inodes, mode, uid and gid"
                )));
            }
        }
    }
    if let (Some(size @ 1..), None) = (options.size, options.nr_inodes) {
        options.nr_inodes = Some((size / BYTES_PER_INODE).max(MIN_INODES));
    }
    Ok(options)
}

/// The size that a tmpfs counts as against a limit on memory: that of its data, or of its inodes if that is greater.
/// It is `None` if the options leave either without a limit.
pub fn counted_size(options: &Options) -> Option<u64> {
    let size = options.size.filter(|size| *size > 0)?;
    let inodes = options.nr_inodes.filter(|inodes| *inodes > 0)?;
    Some(size.max(inodes.saturating_mul(BYTES_PER_INODE)))
}

fn size(text: &str, host_memory: u64) -> Option<u64> {
    match text.strip_suffix('%') {
        Some(percent) => Some(amount(percent)?.checked_mul(host_memory)? / 100),
        None => amount(text),
    }
}

/// Parses a number that may end in `k`, `m`, `g` or `t`, each 1024 times the last.
fn amount(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = text[digits.len()..].to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == unit)?;
    let amount = digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))?;
    // Linux rounds a size up to whole pages, which must not wrap round to "unlimited".
    i64::try_from(amount).is_ok().then_some(amount)
}

fn mode(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|mode| *mode <= ALLPERMS)
}

/// Parses a uid or a gid. The highest number means "none" to Linux.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn parsed(text: &str) -> Options {
        parse(text, 1000 * MIB).unwrap()
    }

    #[test]
    fn the_options_are_read_as_linux_reads_them() {
        let expected = Options {
            size: Some(100 * MIB),
            nr_inodes: Some(2048),
            mode: 0o750,
            uid: 1000,
            gid: 50,
        };
        assert_eq!(
            parsed("rw,size=100M,nr_inodes=2k,mode=0750,uid=1000,gid=50"),
            expected
        );
        assert_eq!(parsed("size=1g,size=10%").size, Some(100 * MIB));
        assert_eq!((parsed("").size, parsed("").mode), (None, 0o1777));
    }

    #[test]
    fn an_option_that_cannot_be_honoured_is_refused_by_name() {
        let unsupported = ["noexec", "nosuid", "ro", "huge=always", "bind"];
        let malformed = [
            "size",
            "size=1.5g",
            "size=1mb",
            "size=1é",
            "size=-1",
            "size=99999999t",
            "mode=8",
            "mode=17777",
            "uid=me",
            "gid=4294967295",
        ];
        for option in unsupported.into_iter().chain(malformed) {
            let error = parse(&format!("size=1m,{option}"), MIB).unwrap_err();
            assert!(
                error.to_string().contains(&format!("{option:?}")),
                "{error}"
            );
        }
    }

    #[test]
    fn a_size_limits_the_inodes_too_and_counts_only_if_both_are_limited() {
        assert_eq!(parsed("size=64m").nr_inodes, Some(65536));
        assert_eq!(counted_size(&parsed("size=64m")), Some(64 * MIB));
        assert_eq!(
            counted_size(&parsed("size=1m,nr_inodes=1m")),
            Some(1024 * MIB)
        );
        for unlimited in [
            "",
            "size=0",
            "size=0%",
            "nr_inodes=5",
            "size=1m,nr_inodes=0",
        ] {
            assert_eq!(counted_size(&parsed(unlimited)), None, "{unlimited}");
        }
    }
}
