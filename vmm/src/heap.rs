//! Keeps glibc's allocator from holding on to freed memory.
//!
//! By default each thread gets an arena, and after one large block has been freed every arena keeps up to 64 MiB that is
//! not in use. With a fixed threshold, a large buffer takes memory only where it is touched, and gives it back when freed.

/// Blocks of this size or more are mapped one by one.
const MMAP_THRESHOLD: libc::c_int = 128 << 10;

/// Limits the process to this many `arenas`, each of which keeps at most `spare_bytes` free at its end.
pub fn limit(arenas: u8, spare_bytes: libc::c_int) {
    // SAFETY: `mallopt` takes no pointer, and holds the allocator's lock while it changes a setting.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, arenas.into());
        libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD);
        libc::mallopt(libc::M_TRIM_THRESHOLD, spare_bytes);
    }
}
