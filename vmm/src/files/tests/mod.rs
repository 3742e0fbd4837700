//! Tests of the file server against a guest that sends requests which no real kernel would.

mod cache;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;
use rustix::io::Errno;
use tempfile::TempDir;
use zerocopy::{FromBytes, IntoBytes};

use super::replies::Replies;
use super::session::Session;
use super::stat_override::{Owner, StatOverride};
use super::tree::Tree;
use super::watch::{Group, Watcher};
use super::wire::*;
use super::{Rules, Share};

/// A session, driven by hand. Its shares are a bind (0), a read-only bind (1) and a volume (2), and a fourth directory
/// is not shared.
struct Guest {
    session: Session,
    replies: UnixStream,
    top: TempDir,
}

impl Guest {
    fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        for name in ["outside", "work", "fixed", "volume"] {
            let directory = top.path().join(name);
            fs::create_dir_all(directory.join("directory")).unwrap();
            fs::write(directory.join("file"), name).unwrap();
            symlink("../outside", directory.join("out")).unwrap();
            symlink("../outside/file", directory.join("secret")).unwrap();
        }
        let share = |name, rules| Share {
            root: File::open(top.path().join(name)).unwrap(),
            rules,
        };
        let bind = Rules {
            read_only: false,
            is_volume: false,
            is_consistent: false,
        };
        let shares = [
            share("work", bind),
            share(
                "fixed",
                Rules {
                    read_only: true,
                    ..bind
                },
            ),
            share(
                "volume",
                Rules {
                    is_volume: true,
                    ..bind
                },
            ),
        ];
        let (ours, replies) = UnixStream::pair().unwrap();
        let watcher = Watcher::new(Ok(Group::new().unwrap()));
        let tree = Tree::new(
            super::ServerNumber::default(),
            shares.into(),
            watcher,
            2,
            rustix::process::geteuid().as_raw(),
        )
        .unwrap();
        let session = Session::new(tree, Replies::new(ours).unwrap()).unwrap();
        Self {
            session,
            replies,
            top,
        }
    }

    /// Sends a request, and leaves its reply unread.
    fn send(&mut self, opcode: u32, nodeid: u64, body: &[u8]) {
        let header = InHeader {
            opcode,
            nodeid,
            ..InHeader::default()
        };
        self.session.catch_up().unwrap();
        self.session.serve(&[header.as_bytes(), body].concat());
        self.session.flush().unwrap();
    }

    /// Sends a request, and returns the body of its reply.
    fn ask(&mut self, opcode: u32, node: u64, body: &[u8]) -> Result<Vec<u8>, Errno> {
        self.send(opcode, node, body);
        self.reply()
    }

    /// Reads one reply, and returns its body.
    fn reply(&mut self) -> Result<Vec<u8>, Errno> {
        self.replies.read_exact(&mut [0; 4]).unwrap();
        let header = OutHeader::read_from_io(&self.replies).unwrap();
        let mut body = vec![0; header.len as usize - size_of_val(&header)];
        self.replies.read_exact(&mut body).unwrap();
        if header.error == 0 {
            Ok(body)
        } else {
            Err(Errno::from_raw_os_error(-header.error))
        }
    }

    /// Looks up a path from the root. Its components are separated by spaces, so that one may contain a slash.
    fn find(&mut self, path: &str) -> Result<EntryOut, Errno> {
        let mut entry = EntryOut {
            nodeid: FUSE_ROOT_ID,
            ..EntryOut::default()
        };
        for name in path.split(' ') {
            let body = self.ask(FUSE_LOOKUP, entry.nodeid, format!("{name}\0").as_bytes())?;
            entry = EntryOut::read_from_bytes(&body).unwrap();
        }
        Ok(entry)
    }
}

/// Returns the path, the mode and the change time (seconds and nanoseconds) of everything under `path`.
fn survey(path: &Path) -> Vec<(PathBuf, u32, i64, i64)> {
    let found = fs::symlink_metadata(path).unwrap();
    let children = found
        .is_dir()
        .then(|| fs::read_dir(path).unwrap())
        .into_iter()
        .flatten();
    let own = (
        path.to_owned(),
        found.mode(),
        found.ctime(),
        found.ctime_nsec(),
    );
    children
        .flat_map(|child| survey(&child.unwrap().path()))
        .chain([own])
        .collect()
}

#[test]
fn no_name_or_link_leads_out_of_a_share() {
    let mut guest = Guest::new();
    for path in [
        "0 ..",
        "0 .",
        "0 ../outside",
        "0 out/file",
        "0 /",
        "0 out file",
        "3",
        "..",
    ] {
        assert!(guest.find(path).is_err(), "{path}");
    }
    let link = guest.find("0 secret").unwrap().nodeid;
    assert_eq!(guest.ask(FUSE_OPEN, link, &[0; 8]), Err(Errno::PERM));
    assert_eq!(
        guest.ask(FUSE_READLINK, link, &[]).unwrap(),
        b"../outside/file"
    );
}

#[test]
fn nothing_is_linked_or_moved_between_shares() {
    let mut guest = Guest::new();
    let [work, volume, fixed_file] =
        ["0", "2", "1 file"].map(|path| guest.find(path).unwrap().nodeid);
    assert_eq!(
        guest.ask(FUSE_LINK, work, &[fixed_file.as_bytes(), b"new\0"].concat()),
        Err(Errno::XDEV)
    );
    assert_eq!(
        guest.ask(
            FUSE_RENAME,
            work,
            &[volume.as_bytes(), b"file\0new\0"].concat()
        ),
        Err(Errno::XDEV)
    );
}

#[test]
fn a_mode_set_on_the_host_replaces_the_guests_and_keeps_its_owner() {
    let mut guest = Guest::new();
    let file = guest.find("0 file").unwrap().nodeid;
    let change = SetattrIn {
        valid: FATTR_MODE | FATTR_UID,
        mode: 0o4555,
        uid: 7,
        ..SetattrIn::default()
    };
    guest.ask(FUSE_SETATTR, file, change.as_bytes()).unwrap();
    let path = guest.top.path().join("work/file");
    assert_eq!(path.metadata().unwrap().mode(), 0o100_555);
    assert_eq!(guest.find("0 file").unwrap().attr.mode, 0o104_555);
    fs::set_permissions(path, fs::Permissions::from_mode(0o640)).unwrap();
    let seen = guest.find("0 file").unwrap().attr;
    assert_eq!((seen.mode, seen.uid), (0o100_640, 7));
}

#[test]
fn the_stored_form_of_an_override_is_read() {
    assert_eq!(
        "20644 259 5 6".parse(),
        Ok(StatOverride {
            mode: 0o20_644,
            device: 259,
            owner: Some(Owner { uid: 5, gid: 6 })
        })
    );
    assert_eq!(
        "120777 0".parse(),
        Ok(StatOverride {
            mode: 0o120_777,
            device: 0,
            owner: None
        })
    );
}

/// Generates a request's arguments: words that are likely to be valid as flags, modes, nodes and handles, and then two
/// names.
fn any_body() -> impl Strategy<Value = Vec<u8>> {
    let meaningful = prop::sample::select(vec![0o1002, 0o106_777, 0o20_666, 0o60_666, 0x3f, 0xfff]);
    let word = prop_oneof![4 => Just(0_u32), 4 => 0..12_u32, 3 => meaningful, 1 => any::<u32>()];
    let name = prop::sample::select(vec![
        "file",
        "new",
        "out",
        "secret",
        "directory",
        "..",
        "out/new",
        "../outside/file",
        "user.a",
    ]);
    let words = prop::sample::select(vec![0_usize, 2, 4, 10, 12, 22])
        .prop_flat_map(move |count| vec(word.clone(), count));
    (words, name.clone(), name).prop_map(|(words, first, second)| {
        [words.as_bytes(), format!("{first}\0{second}\0").as_bytes()].concat()
    })
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn no_requests_change_what_is_not_writable_or_make_a_special_file(is_caching: bool, requests in vec((0..=FUSE_TMPFILE, 0..14_u64, any_body()), 100)) {
        let mut guest = if is_caching { Guest::caching() } else { Guest::new() };
        let top = guest.top.path().to_owned();
        let guarded = || ["outside", "fixed"].map(|name| survey(&top.join(name)));
        let before = guarded();
        for share in 0..3 {
            for name in ["file", "out", "secret"] {
                guest.find(&format!("{share} {name}")).unwrap();
            }
        }
        // A fallocate could fill the disk, and the reply to a read the socket, which nothing reads meanwhile. A syncfs is slow.
        for (opcode, node, body) in requests.into_iter().filter(|(opcode, ..)| ![FUSE_FALLOCATE, FUSE_READ, FUSE_SYNCFS].contains(opcode)) {
            guest.send(opcode, node, &body);
            // This discards the reply, and fails if the request has none.
            let _ = rustix::net::recv(&guest.replies, &mut vec![0; 1 << 20][..], rustix::net::RecvFlags::DONTWAIT);
        }
        prop_assert_eq!(guarded(), before);
        for (path, mode, ..) in survey(&top) {
            prop_assert!(mode & 0o6000 == 0 && [libc::S_IFREG, libc::S_IFDIR, libc::S_IFLNK].contains(&(mode & libc::S_IFMT)), "{path:?}");
        }
    }
}
