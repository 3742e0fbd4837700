//! The entry point of the `file_server` fuzz target, which runs the file server against a guest that sends the fuzzer's
//! input.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::ensure;
use zerocopy::IntoBytes;

use super::replies::Replies;
use super::session::Session;
use super::tree::Tree;
use super::watch::{Group, Watcher};
use super::wire::{
    FUSE_HOSTCACHE_CHANGES, FUSE_HOSTCACHE_INIT, FUSE_LOOKUP, FUSE_ROOT_ID, FUSE_TMPFILE,
    HOSTCACHE_VERSION, InHeader,
};
use super::{Rules, Share};

/// So few that most requests have to open their nodes again.
const MAX_RECENT_NODES: usize = 2;

/// Maps a byte to one of FUSE's opcodes, or to one of the guest cache's.
fn opcode_of(byte: u8) -> u32 {
    match u32::from(byte) % (FUSE_TMPFILE + 3) {
        opcode @ ..=FUSE_TMPFILE => opcode,
        past_fuse if past_fuse % 2 == 0 => FUSE_HOSTCACHE_INIT,
        _ => FUSE_HOSTCACHE_CHANGES,
    }
}

/// Runs one fuzz input in the empty directory `top`. The input is a series of requests, each after one byte for its
/// opcode, one for its node id and one for its length. This fails if the guest changed a read-only share, or anything
/// outside its shares.
///
/// The bind is shared twice, so that each change through one share is an event for the other.
pub fn fuzz_file_server(top: &Path, mut input: &[u8]) -> anyhow::Result<()> {
    let mut shares = Vec::new();
    // The first is left out of the session below.
    for name in ["outside", "read-only", "bind", "volume"] {
        fs::create_dir(top.join(name))?;
        fs::write(top.join(name).join("f"), name)?;
        symlink("../outside", top.join(name).join("l"))?;
        let rules = Rules {
            read_only: name == "read-only",
            is_volume: name == "volume",
            is_consistent: false,
        };
        shares.push(Share {
            root: File::open(top.join(name))?,
            rules,
        });
    }
    shares.push(Share {
        root: File::open(top.join("bind"))?,
        rules: shares[2].rules,
    });
    let protected_state = || {
        let state_of = |path: &str| {
            fs::metadata(top.join(path))
                .and_then(|found| Ok((found.modified()?, found.len(), found.permissions())))
        };
        ["outside", "outside/f", "read-only", "read-only/f"].map(|path| state_of(path).ok())
    };
    let before = protected_state();
    let (link, _runner) = UnixStream::pair()?;
    link.set_nonblocking(true)?;
    // Groups are freed some time after they are closed, so a fast fuzzer can run out. That path is worth a run too.
    let watcher = Watcher::new(Group::new().map_err(|error| error.to_string()));
    let tree = Tree::new(
        super::ServerNumber::default(),
        shares.split_off(1),
        watcher,
        MAX_RECENT_NODES,
        rustix::process::geteuid().as_raw(),
    )?;
    let mut session = Session::new(tree, Replies::new(link)?)?;
    let mut send = |opcode, nodeid, body: &[u8]| {
        let header = InHeader {
            opcode,
            nodeid,
            ..InHeader::default()
        };
        session.serve(&[header.as_bytes(), body].concat());
        session.retry_locks();
        session.catch_up()?;
        session.flush()
    };
    if input.len().is_multiple_of(2) {
        send(FUSE_HOSTCACHE_INIT, 0, HOSTCACHE_VERSION.as_bytes())?;
    }
    for share in [b"0\0", b"1\0", b"2\0", b"3\0"] {
        send(FUSE_LOOKUP, FUSE_ROOT_ID, share)?;
    }
    while let [opcode, node, length, rest @ ..] = input {
        let body;
        (body, input) = rest.split_at(rest.len().min((*length).into()));
        send(opcode_of(*opcode), (node % 12).into(), body)?;
    }
    ensure!(
        protected_state() == before,
        "the guest changed a file that it may not write"
    );
    Ok(())
}
