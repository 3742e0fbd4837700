//! How a layer's tar reaches a builder's guest: as the contents of its second drive.
//!
//! The drive is a series of windows, which must be read in order. Each has [`WINDOW_DATA`] bytes of the tar, and then
//! a little-endian 64-bit count of how many of those are valid. The first window that is not full is the last.

/// The size of a window, which is one huge page.
pub const WINDOW_SIZE: usize = 2 << 20;
/// The most bytes of the tar in one window. The count has the last block to itself.
pub const WINDOW_DATA: usize = WINDOW_SIZE - 4096;
