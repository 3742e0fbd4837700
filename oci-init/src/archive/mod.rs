//! Packs files into tar archives, and unpacks archives into a file system. Symbolic links in the tree are followed, so
//! callers first confine the thread with [`crate::chroot::in_chroot`].

mod direct;
#[cfg(test)]
mod model_tests;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

pub use pack::{Packer, pack};
pub use unpack::{Mode, unpack, unpack_adjusted};
