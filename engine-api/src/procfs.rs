//! What the host's `/proc` says of its memory.

use std::fs;

use bulkhead_vmm::procfs;
use tokio::task::block_in_place;

pub const MEMINFO: &str = "/proc/meminfo";

/// The bytes of memory that the host can give out without swapping.
pub fn available_memory() -> u64 {
    block_in_place(|| size_field(MEMINFO, procfs::AVAILABLE_MEMORY))
}

/// The proportional set size of these processes and their descendants, in bytes. For a runner that is all that its VM
/// takes. A process that has ended counts as nothing.
pub fn memory_of_process_trees(pids: impl IntoIterator<Item = u32>) -> u64 {
    block_in_place(|| pids.into_iter().map(memory_of_process_tree).sum())
}

fn memory_of_process_tree(pid: u32) -> u64 {
    let own = size_field(&format!("/proc/{pid}/smaps_rollup"), "Pss:");
    let children: u64 = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(|child| child.parse().ok())
        .map(memory_of_process_tree)
        .sum();
    own + children
}

/// Reads a line such as `Pss:  1024 kB` from a file, as bytes. It is 0 if the file or the line is missing.
fn size_field(path: &str, label: &str) -> u64 {
    procfs::size_field(&fs::read_to_string(path).unwrap_or_default(), label)
}
