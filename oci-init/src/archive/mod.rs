//! Tar archives, to and from a file system. Callers confine the thread first: links in the tree are followed.

#[cfg(test)]
mod model_tests;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

pub use pack::{Packer, pack};
pub use unpack::{Mode, unpack, unpack_adjusted};
