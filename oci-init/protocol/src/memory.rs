//! How a guest gets more memory than it booted with.
//!
//! Init connects to [`GROWTH_PORT`], and sends the number of bytes that it wants beyond what it booted with. The host
//! replies with the [`Grant`] so far, which may be less.

use std::ops::Range;

/// The host's vsock port for requests for memory.
pub const GROWTH_PORT: u32 = 1026;

/// The ranges of physical addresses that the guest may add to its memory, in ascending order.
pub type Grant = Vec<Range<u64>>;
