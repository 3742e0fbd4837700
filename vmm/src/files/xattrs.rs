//! Extended attributes. `user.` ones are the host's own; privileged ones are kept under a name that means nothing to it.

use rustix::fs::{OFlags, XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
use rustix::io::{Errno, Result};

use super::node::Node;

const RESERVED: &[u8] = b"user.bulkhead.";
const PRIVILEGED: [&[u8]; 2] = [b"security.", b"trusted."];
const MAX_SIZE: usize = 64 << 10;

fn is_privileged(name: &[u8]) -> bool {
    PRIVILEGED.iter().any(|prefix| name.starts_with(prefix))
}

fn is_plain(name: &[u8]) -> bool {
    name.starts_with(b"user.") && !name.starts_with(RESERVED)
}

fn on_host(node: &Node, name: &[u8]) -> Result<Vec<u8>> {
    match node.is_ordinary() {
        true if is_plain(name) => Ok(name.to_vec()),
        true if is_privileged(name) => Ok([RESERVED, name].concat()),
        _ => Err(Errno::NOTSUP),
    }
}

fn fetch(read: impl FnOnce(rustix::buffer::SpareCapacity<u8>) -> Result<usize>) -> Result<Vec<u8>> {
    let mut value = Vec::with_capacity(MAX_SIZE);
    read(rustix::buffer::spare_capacity(&mut value))?;
    Ok(value)
}

pub fn get(node: &Node, name: &[u8]) -> Result<Vec<u8>> {
    let name = on_host(node, name)?;
    fetch(|value| getxattr(node.path(), name, value))
}

pub fn list(node: &Node) -> Result<Vec<u8>> {
    if !node.is_ordinary() {
        return Ok(Vec::new());
    }
    let names = fetch(|names| listxattr(node.path(), names))?;
    let shown = names.split_inclusive(|byte| *byte == 0).filter_map(|name| {
        match name.strip_prefix(RESERVED) {
            Some(kept) => is_privileged(kept).then_some(kept),
            None => is_plain(name).then_some(name),
        }
    });
    Ok(shown.flatten().copied().collect())
}

pub fn set(node: &Node, name: &[u8], value: &[u8], flags: u32) -> Result<()> {
    let (name, file) = (on_host(node, name)?, node.open(OFlags::RDONLY)?);
    node.change(|| fsetxattr(&file, &name, value, XattrFlags::from_bits_retain(flags)))
}

pub fn remove(node: &Node, name: &[u8]) -> Result<()> {
    let (name, file) = (on_host(node, name)?, node.open(OFlags::RDONLY)?);
    node.change(|| fremovexattr(&file, &name))
}
