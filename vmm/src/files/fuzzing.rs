//! The file server against a guest that sends the fuzzer's input.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::ensure;
use zerocopy::IntoBytes;

use super::replies::Replies;
use super::session::Session;
use super::wire::opcode::{LOOKUP, SYNCFS};
use super::wire::{ROOT, RequestHeader};
use super::{Rules, Share};

/// The input is a run of requests, each after an opcode, a node and a length. `top` is an empty directory. It fails if
/// the guest changes what is read-only, or what is outside its shares.
pub fn fuzz_file_server(top: &Path, mut input: &[u8]) -> anyhow::Result<()> {
    let (mut shares, names) = (Vec::new(), ["outside", "read-only", "bind", "volume"]);
    for name in names {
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
    let guarded = || {
        let look = |path: &str| {
            fs::metadata(top.join(path))
                .and_then(|found| Ok((found.modified()?, found.len(), found.permissions())))
        };
        ["outside", "outside/f", "read-only", "read-only/f"].map(|path| look(path).ok())
    };
    let (before, (link, _runner)) = (guarded(), UnixStream::pair()?);
    link.set_nonblocking(true)?;
    let mut session = Session::new(
        shares.split_off(1),
        rustix::process::geteuid().as_raw(),
        Replies::new(link),
    )?;
    let mut send = |opcode, node, body: &[u8]| {
        let mut header = RequestHeader::default();
        (header.opcode, header.node) = (opcode, node);
        session.serve(&[header.as_bytes(), body].concat());
        session.retry_locks();
    };
    [b"0\0", b"1\0", b"2\0"]
        .iter()
        .for_each(|name| send(LOOKUP, ROOT, *name));
    while let [opcode, node, length, rest @ ..] = input {
        let body;
        (body, input) = rest.split_at(rest.len().min((*length).into()));
        send(u32::from(*opcode) % (SYNCFS + 1), (node % 12).into(), body);
    }
    ensure!(guarded() == before, "the guest has crossed a border");
    Ok(())
}
