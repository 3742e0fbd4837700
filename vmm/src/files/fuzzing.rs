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
use super::wire::{FUSE_LOOKUP, FUSE_ROOT_ID, FUSE_SYNCFS, InHeader};
use super::{Rules, Share};

/// Runs one fuzz input in the empty directory `top`. The input is a series of requests, each after one byte for its
/// opcode, one for its node id and one for its length. This fails if the guest changed a read-only share, or anything
/// outside its shares.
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
        };
        shares.push(Share {
            root: File::open(top.join(name))?,
            rules,
        });
    }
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
    let mut session = Session::new(
        shares.split_off(1),
        rustix::process::geteuid().as_raw(),
        Replies::new(link),
    )?;
    let mut send = |opcode, nodeid, body: &[u8]| {
        let header = InHeader {
            opcode,
            nodeid,
            ..InHeader::default()
        };
        session.serve(&[header.as_bytes(), body].concat());
        session.retry_locks();
    };
    for share in [b"0\0", b"1\0", b"2\0"] {
        send(FUSE_LOOKUP, FUSE_ROOT_ID, share);
    }
    while let [opcode, node, length, rest @ ..] = input {
        let body;
        (body, input) = rest.split_at(rest.len().min((*length).into()));
        send(
            u32::from(*opcode) % (FUSE_SYNCFS + 1),
            (node % 12).into(),
            body,
        );
    }
    ensure!(
        protected_state() == before,
        "the guest changed a file that it may not write"
    );
    Ok(())
}
