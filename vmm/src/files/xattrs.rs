//! The guest's extended attributes.
//!
//! Those in the `user` namespace are the host's own. Those in `security` and `trusted`, such as file capabilities, are
//! stored under a prefix, where they need no privilege and mean nothing to the host. Other namespaces are not
//! supported.

use rustix::buffer::spare_capacity;
use rustix::fs::{OFlags, XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
use rustix::io::{Errno, Result};

use super::node::Node;

/// The prefix of the server's own attributes on the host, which the guest cannot name directly.
const RESERVED_PREFIX: &[u8] = b"user.bulkhead.";
const PRIVILEGED_PREFIXES: [&[u8]; 2] = [b"security.", b"trusted."];
/// Linux's limit on the size of a value, and of a list of names.
const XATTR_SIZE_MAX: usize = 64 << 10;

fn is_privileged(name: &[u8]) -> bool {
    PRIVILEGED_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// Returns whether an attribute has the same name in the guest and on the host.
fn is_passed_through(name: &[u8]) -> bool {
    name.starts_with(b"user.") && !name.starts_with(RESERVED_PREFIX)
}

/// Returns the host's name for one of the guest's. Linux has `user` attributes only on regular files and directories.
fn host_name(node: &Node, name: &[u8]) -> Result<Vec<u8>> {
    if !node.is_file_or_directory() {
        Err(Errno::NOTSUP)
    } else if is_passed_through(name) {
        Ok(name.to_vec())
    } else if is_privileged(name) {
        Ok([RESERVED_PREFIX, name].concat())
    } else {
        Err(Errno::NOTSUP)
    }
}

/// Returns the guest's name for one of the host's, or `None` if the guest must not see it.
fn guest_name(name: &[u8]) -> Option<&[u8]> {
    match name.strip_prefix(RESERVED_PREFIX) {
        Some(original) => is_privileged(original).then_some(original),
        None => is_passed_through(name).then_some(name),
    }
}

/// Returns the value of an attribute.
pub fn get(node: &Node, name: &[u8]) -> Result<Vec<u8>> {
    let name = host_name(node, name)?;
    let mut value = Vec::with_capacity(XATTR_SIZE_MAX);
    getxattr(node.proc_path(), name, spare_capacity(&mut value))?;
    Ok(value)
}

/// Returns the names of a file's attributes, each followed by a NUL.
pub fn list(node: &Node) -> Result<Vec<u8>> {
    if !node.is_file_or_directory() {
        return Ok(Vec::new());
    }
    let mut names = Vec::with_capacity(XATTR_SIZE_MAX);
    listxattr(node.proc_path(), spare_capacity(&mut names))?;
    let visible = names
        .split_inclusive(|byte| *byte == 0)
        .filter_map(guest_name);
    Ok(visible.flatten().copied().collect())
}

/// Returns whether the guest would see no attribute on a file. A long list is taken to have some, unread.
pub fn has_none(node: &Node) -> bool {
    let mut names = [0; 256];
    match listxattr(node.proc_path(), &mut names[..]) {
        Ok(length) => names[..length]
            .split(|byte| *byte == 0)
            .all(|name| guest_name(name).is_none()),
        Err(error) => error == Errno::NOTSUP,
    }
}

/// Sets an attribute, with the flags of setxattr(2).
pub fn set(node: &Node, name: &[u8], value: &[u8], flags: u32) -> Result<()> {
    let name = host_name(node, name)?;
    let file = node.open(OFlags::RDONLY)?;
    node.with_write_access(|| fsetxattr(&file, &name, value, XattrFlags::from_bits_retain(flags)))
}

/// Removes an attribute.
pub fn remove(node: &Node, name: &[u8]) -> Result<()> {
    let name = host_name(node, name)?;
    let file = node.open(OFlags::RDONLY)?;
    node.with_write_access(|| fremovexattr(&file, &name))
}
