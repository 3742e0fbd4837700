//! Tests of what the file server lets a caching guest keep, and of what it tells that guest.

use std::fs::{self, File};
use std::io::Write;

use bulkhead_protocol::mounts::USER_ATTRIBUTE;
use libc::{IN_CLOSE_WRITE, IN_CREATE, IN_MODIFY, IN_MOVED_FROM, IN_MOVED_TO};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use zerocopy::{FromBytes, IntoBytes};

use super::Guest;
use crate::files::wire::*;

/// A change as the guest gets it, with its payload as text.
type Received = (ChangeHeader, String);

impl Guest {
    /// Returns a guest that has turned its cache on, and has applied all changes so far.
    pub(super) fn caching() -> Self {
        let mut guest = Self::new();
        guest
            .ask(FUSE_HOSTCACHE_INIT, 0, HOSTCACHE_VERSION.as_bytes())
            .unwrap();
        assert_eq!(guest.changes()[0].0.kind, HOSTCACHE_OWNERS);
        guest
    }

    fn has_reply(&self) -> bool {
        recv(
            &self.replies,
            &mut [0][..],
            RecvFlags::DONTWAIT | RecvFlags::PEEK,
        )
        .is_ok()
    }

    /// Fetches all changes, and leaves a request for more waiting.
    fn changes(&mut self) -> Vec<Received> {
        let mut changes = Vec::new();
        self.session.catch_up().unwrap();
        self.session.flush().unwrap();
        if !self.has_reply()
            && !self
                .session
                .changes()
                .is_applied(self.session.changes().position())
        {
            self.send(FUSE_HOSTCACHE_CHANGES, 0, &[]);
        }
        while self.has_reply() {
            let batch = self.reply().unwrap();
            let mut rest = &batch[..];
            while let Ok((header, after)) = ChangeHeader::read_from_prefix(rest) {
                let size = header.payload_size as usize;
                changes.push((header, String::from_utf8_lossy(&after[..size]).into_owned()));
                rest = &after[size.next_multiple_of(8)..];
            }
            self.send(FUSE_HOSTCACHE_CHANGES, 0, &[]);
        }
        changes
    }

    fn open(&mut self, nodeid: u64, flags: i32) -> OpenOut {
        let request = OpenIn {
            flags: flags.cast_unsigned(),
            open_flags: 0,
        };
        OpenOut::read_from_bytes(&self.ask(FUSE_OPEN, nodeid, request.as_bytes()).unwrap()).unwrap()
    }

    /// Uses other nodes until the server has closed all that it need not hold.
    fn push_out_recent(&mut self) {
        for path in ["1 file", "1 directory", "2 file"] {
            self.find(path).unwrap();
        }
    }
}

fn position(changes: &[Received], kind: u32, nodeid: u64) -> Option<usize> {
    changes
        .iter()
        .position(|(header, _)| header.kind == kind && header.nodeid == nodeid)
}

/// Returns the mask and the name of each event on a node.
fn events(changes: &[Received], nodeid: u64) -> Vec<(u32, &str)> {
    let on_node = changes
        .iter()
        .filter(|(header, _)| header.kind == HOSTCACHE_EVENT && header.nodeid == nodeid);
    on_node
        .map(|(header, name)| (header.mask, name.as_str()))
        .collect()
}

/// Runs a shell command in the bind. The server would take what the test's own process does for its own work.
fn on_host(guest: &Guest, script: &str) {
    let mut shell = std::process::Command::new("sh");
    assert!(
        shell
            .args(["-ec", script])
            .current_dir(guest.top.path().join("work"))
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn a_guest_without_the_patch_may_cache_nothing() {
    let mut guest = Guest::new();
    let entry = guest.find("0 file").unwrap();
    assert_eq!((entry.entry_valid, entry.attr_valid), (0, 0));
    assert_eq!(guest.find("0 missing").err(), Some(Errno::NOENT));
}

#[test]
fn a_missing_name_is_kept_until_it_is_created() {
    let mut guest = Guest::caching();
    let work = guest.find("0").unwrap().nodeid;
    let missing = guest.find("0 new").unwrap();
    assert_eq!((missing.nodeid, missing.entry_valid), (0, FOREVER));
    on_host(&guest, "echo text >new");
    let changes = guest.changes();
    assert_eq!(
        (changes[0].0.kind, changes[0].1.as_str()),
        (HOSTCACHE_ENTRY, "new")
    );
    assert_eq!(
        events(&changes, work),
        [
            (IN_CREATE, "new"),
            (IN_MODIFY, "new"),
            (IN_CLOSE_WRITE, "new")
        ]
    );
}

#[test]
fn data_is_outdated_before_the_event_that_tells_of_it() {
    let mut guest = Guest::caching();
    let [work, file] = ["0", "0 file"].map(|path| guest.find(path).unwrap().nodeid);
    on_host(&guest, "echo more >>file");
    let changes = guest.changes();
    assert!(
        position(&changes, HOSTCACHE_CONTENTS, file).unwrap()
            < position(&changes, HOSTCACHE_EVENT, work).unwrap()
    );
}

#[test]
fn the_guest_is_not_told_of_its_own_changes() {
    let mut guest = Guest::caching();
    let work = guest.find("0").unwrap().nodeid;
    guest.ask(FUSE_UNLINK, work, b"file\0").unwrap();
    assert_eq!(guest.changes(), []);
}

#[test]
fn a_closed_node_is_found_again_after_the_host_has_moved_its_directory() {
    let mut guest = Guest::caching();
    on_host(&guest, "printf 12345 >directory/inner");
    let [work, inner] = ["0", "0 directory inner"].map(|path| guest.find(path).unwrap().nodeid);
    guest.push_out_recent();
    on_host(&guest, "mv directory moved");
    let changes = guest.changes();
    let moves = [
        (IN_MOVED_FROM | libc::IN_ISDIR, "directory"),
        (IN_MOVED_TO | libc::IN_ISDIR, "moved"),
    ];
    assert_eq!(events(&changes, work), moves);
    let found = AttrOut::read_from_bytes(&guest.ask(FUSE_GETATTR, inner, &[]).unwrap()).unwrap();
    assert_eq!(found.attr.size, 5);
}

#[test]
fn a_node_never_leads_to_a_later_file_with_its_name_or_inode() {
    let mut guest = Guest::caching();
    let old = guest.find("0 file").unwrap().nodeid;
    guest.push_out_recent();
    on_host(&guest, "rm file; echo other >file");
    assert!(position(&guest.changes(), HOSTCACHE_DELETED, old).is_some());
    assert_eq!(guest.ask(FUSE_GETATTR, old, &[]).err(), Some(Errno::STALE));
    assert_ne!(guest.find("0 file").unwrap().nodeid, old);
}

#[test]
fn a_file_is_not_cached_while_someone_else_has_it_open_for_writing() {
    let mut guest = Guest::caching();
    let file = guest.find("0 file").unwrap().nodeid;
    let mut writer = File::options()
        .append(true)
        .open(guest.top.path().join("work/file"))
        .unwrap();
    writer.write_all(b"more").unwrap();
    assert_eq!(guest.open(file, libc::O_RDONLY).open_flags, 0);
    assert_eq!(guest.find("0 file").unwrap().attr_valid, 0);
}

#[test]
fn data_is_kept_from_the_second_open_on_and_watched_through_any_link() {
    let mut guest = Guest::caching();
    let file = guest.find("0 file").unwrap().nodeid;
    assert_eq!(guest.open(file, libc::O_RDONLY).open_flags, FOPEN_WATCHED);
    assert_eq!(
        guest.open(file, libc::O_RDONLY).open_flags,
        FOPEN_WATCHED | FOPEN_KEEP_CACHE
    );
    fs::hard_link(
        guest.top.path().join("work/file"),
        guest.top.path().join("outside/link"),
    )
    .unwrap();
    on_host(&guest, "echo more >>../outside/link");
    assert!(position(&guest.changes(), HOSTCACHE_CONTENTS, file).is_some());
}

#[test]
fn a_setuid_bit_from_the_host_users_uid_does_not_lend_the_containers_user() {
    let mut guest = Guest::caching();
    let entry = guest.find("0 file").unwrap();
    assert_eq!(entry.attr.uid, HOSTCACHE_HOST_USER_ID);
    let user = SetxattrIn { size: 11, flags: 0 };
    let command = [
        user.as_bytes(),
        USER_ATTRIBUTE.as_bytes(),
        b"\0",
        b"54321 54321",
    ]
    .concat();
    guest.ask(FUSE_SETXATTR, FUSE_ROOT_ID, &command).unwrap();
    guest.changes();

    let uid = rustix::process::geteuid().as_raw();
    let header = InHeader {
        opcode: FUSE_SETATTR,
        nodeid: entry.nodeid,
        uid,
        ..InHeader::default()
    };
    let change = SetattrIn {
        valid: FATTR_MODE,
        mode: 0o4755,
        ..SetattrIn::default()
    };
    guest
        .session
        .serve(&[header.as_bytes(), change.as_bytes()].concat());
    let changed = AttrOut::read_from_bytes(&guest.reply().unwrap())
        .unwrap()
        .attr;
    assert_eq!((changed.mode & 0o7777, changed.uid), (0o4755, uid));
}

#[test]
fn a_lock_is_granted_only_when_the_guest_has_applied_what_came_before() {
    let mut guest = Guest::caching();
    let file = guest.find("0 file").unwrap().nodeid;
    let fh = guest.open(file, libc::O_RDONLY).fh;
    on_host(&guest, "touch new");
    let lk = FileLock {
        type_: libc::F_WRLCK,
        ..FileLock::default()
    };
    let request = LkIn {
        fh,
        lk,
        lk_flags: FUSE_LK_FLOCK,
        ..LkIn::default()
    };
    let batch = guest.ask(FUSE_SETLK, file, request.as_bytes()).unwrap();
    assert!(!batch.is_empty() && !guest.has_reply());
    assert_eq!(guest.ask(FUSE_HOSTCACHE_CHANGES, 0, &[]), Ok(Vec::new()));
}
