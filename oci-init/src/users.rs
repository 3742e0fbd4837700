//! Resolves `user[:group]` against the container's own `/etc/passwd` and `/etc/group`, which may be absent.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use bulkhead_protocol::{Failure, FailureKind, Reply};

/// The most bytes that are read of `/etc/passwd`, and of `/etc/group`.
const MAX_DATABASE_SIZE: u64 = 16 << 20;

/// The positions in [`Entry::rest`] of the primary group and the home directory, for a line of `/etc/passwd`.
const PASSWD_GID: usize = 0;
const PASSWD_HOME: usize = 2;

/// The user and the group that a file belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// The ids and the home directory that a `user[:group]` stands for.
#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// Every group, the primary one first.
    pub groups: Vec<u32>,
    /// The user's home directory, or `/` if it has none.
    pub home: String,
}

impl Identity {
    /// Returns the owner of the files that are made for this user.
    pub fn owner(&self) -> Owner {
        Owner {
            uid: self.uid,
            gid: self.gid,
        }
    }
}

/// The text of a container's `/etc/passwd` and `/etc/group`.
pub struct Database {
    passwd: String,
    group: String,
}

/// One line of `/etc/passwd` or `/etc/group`. Both have a name in the first field, and an id in the third.
struct Entry<'a> {
    name: &'a str,
    id: u32,
    /// The fields after the id. For a group, the first of them lists its members.
    rest: Vec<&'a str>,
}

/// Parses `/etc/passwd` or `/etc/group`, and skips comments and malformed lines.
fn entries(text: &str) -> impl Iterator<Item = Entry<'_>> {
    text.lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| {
            let mut fields = line.split(':');
            Some(Entry {
                name: fields.next()?,
                id: fields.nth(1)?.parse().ok()?,
                rest: fields.collect(),
            })
        })
}

/// Reads a file without blocking, up to [`MAX_DATABASE_SIZE`]. The image could have a pipe at `path`, which must not
/// hang init, or a device, which must not fill its memory.
pub fn read_text(path: &str) -> String {
    let mut bytes = Vec::new();
    if let Ok(file) = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
    {
        // A file that cannot be read counts as one that ends there, just as a missing one counts as empty.
        let _ = file.take(MAX_DATABASE_SIZE).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Parses a user or group id. Returns `None` for a name, and fails for a number that is out of range.
fn parse_id(text: &str) -> Reply<Option<u32>> {
    let Ok(number) = text.parse::<i64>() else {
        return Ok(None);
    };
    match u32::try_from(number) {
        Ok(id) if i32::try_from(id).is_ok() => Ok(Some(id)),
        _ => Err(Failure::new(
            FailureKind::Invalid,
            "uids and gids must be in range 0-2147483647",
        )),
    }
}

/// Returns Docker's error for a user or group `name` that is not in `file`.
fn not_found(what: &str, name: &str, file: &str) -> Failure {
    Failure::new(
        FailureKind::Invalid,
        format!("unable to find {what} {name}: no matching entries in {file} file"),
    )
}

impl Database {
    /// Reads both files. The calling thread's root directory has to be the container's.
    pub fn load() -> Self {
        Self {
            passwd: read_text("/etc/passwd"),
            group: read_text("/etc/group"),
        }
    }

    /// Returns the name of the first user that has this id.
    pub fn user_name(&self, uid: u32) -> Option<&str> {
        entries(&self.passwd)
            .find(|entry| entry.id == uid)
            .map(|entry| entry.name)
    }

    fn group_id(&self, group: &str) -> Reply<u32> {
        if let Some(gid) = parse_id(group)? {
            return Ok(gid);
        }
        entries(&self.group)
            .find(|entry| entry.name == group)
            .map(|entry| entry.id)
            .ok_or_else(|| not_found("group", group, "group"))
    }

    /// Looks up `specification`, which is `user[:group]` by name or number, or empty for root. Without a group, the
    /// user gets its primary group and all that list it as a member. `extra_groups` are those of `--group-add`.
    pub fn resolve(&self, specification: &str, extra_groups: &[String]) -> Reply<Identity> {
        let (user, group) = specification.split_once(':').unwrap_or((specification, ""));
        let number = if user.is_empty() {
            Some(0)
        } else {
            parse_id(user)?
        };
        let entry = entries(&self.passwd)
            .find(|entry| number.map_or(entry.name == user, |uid| entry.id == uid));
        let uid = number
            .or(entry.as_ref().map(|entry| entry.id))
            .ok_or_else(|| not_found("user", user, "passwd"))?;
        let field = |index: usize| {
            entry
                .as_ref()
                .and_then(|entry| entry.rest.get(index).copied())
        };

        let mut groups = Vec::new();
        if group.is_empty() {
            groups.push(
                field(PASSWD_GID)
                    .and_then(|gid| gid.parse().ok())
                    .unwrap_or(0),
            );
            let is_member = |group: &Entry| {
                let members = group.rest.first().map_or("", |members| members);
                entry
                    .as_ref()
                    .is_some_and(|user| members.split(',').any(|member| member == user.name))
            };
            groups.extend(entries(&self.group).filter(is_member).map(|group| group.id));
        } else {
            groups.push(self.group_id(group)?);
        }
        for extra in extra_groups {
            groups.push(self.group_id(extra)?);
        }
        let mut seen = std::collections::BTreeSet::new();
        groups.retain(|gid| seen.insert(*gid));
        let home = field(PASSWD_HOME)
            .filter(|home| !home.is_empty())
            .unwrap_or("/")
            .to_owned();
        Ok(Identity {
            uid,
            gid: groups[0],
            groups,
            home,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn resolve(specification: &str) -> Reply<(u32, Vec<u32>, String)> {
        let database = Database {
            passwd:
                "# people\nroot:x:0:0::/root:/bin/sh\r\n\nbroken\napp:x:1000:100::/home/app:/bin/sh"
                    .into(),
            group: "root:x:0:\nusers:x:100:app\naudio:x:29:other,app\n".into(),
        };
        database
            .resolve(specification, &[])
            .map(|identity| (identity.uid, identity.groups, identity.home))
    }

    #[test]
    fn a_user_with_an_entry_gets_its_groups_and_home() {
        assert_eq!(resolve(""), Ok((0, vec![0], "/root".into())));
        assert_eq!(
            resolve("app"),
            Ok((1000, vec![100, 29], "/home/app".into()))
        );
        assert_eq!(resolve("1000"), resolve("app"));
    }

    #[test]
    fn a_named_group_replaces_the_supplementary_ones() {
        assert_eq!(
            resolve("app:audio"),
            Ok((1000, vec![29], "/home/app".into()))
        );
    }

    #[test]
    fn numbers_need_no_entry() {
        assert_eq!(resolve("5"), Ok((5, vec![0], "/".into())));
        assert_eq!(resolve("5:6"), Ok((5, vec![6], "/".into())));
    }

    #[test]
    fn unknown_names_and_huge_numbers_are_refused() {
        assert!(
            resolve("ghost")
                .unwrap_err()
                .message
                .contains("unable to find user ghost")
        );
        assert!(
            resolve("app:ghost")
                .unwrap_err()
                .message
                .contains("unable to find group ghost")
        );
        assert!(
            resolve("4294967295")
                .unwrap_err()
                .message
                .contains("must be in range")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_number_is_that_uid_whatever_the_files_hold(
            passwd in "[a0-9:,#\n]{0,60}",
            group in "[a0-9:,#\n]{0,60}",
            uid in 0..10_u32,
        ) {
            let identity = Database { passwd, group }.resolve(&uid.to_string(), &[]).unwrap();
            prop_assert_eq!((identity.uid, identity.gid), (uid, identity.groups[0]));
        }
    }
}
