//! Grows the guest's memory when its containers need more than it has.
//!
//! The containers together have a `memory.high` a little below their `memory.max`. The kernel slows them down there, and
//! tells init, which has the time to ask the host for more and add it before anything is killed.

use std::fs::{self, File};
use std::sync::Mutex;
use std::time::Duration;

use bulkhead_protocol::memory::{GROWTH_PORT, Grant};
use bulkhead_protocol::{Reply, frame};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::cgroup::{self, GUARD};
use crate::error::{self, Context};
use crate::{connection, lock, runtime};

/// Where the kernel's interface for adding memory is.
const BLOCKS: &str = "/sys/devices/system/memory";
/// The bytes of the guest's memory that containers can never take.
const RESERVED: u64 = 96 << 20;
/// Each page that is added takes 64 bytes of metadata, which `MemTotal` does not show as taken.
const METADATA_DIVISOR: u64 = 64;
/// `memory.high` lies this fraction below `memory.max`.
const MARGIN_DIVISOR: u64 = 16;
/// How often the containers' use is looked at while they stay at `memory.high`, as any do that read many files.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

struct State {
    /// The bytes that have been added since boot.
    added: u64,
    /// The address after the last block that was added.
    next_address: u64,
    /// Whether the host has refused more. Containers are then not slowed down, so that one is killed at once.
    is_at_limit: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    added: 0,
    next_address: 0,
    is_at_limit: false,
});

/// Returns the size of the guest's memory, in bytes.
pub fn total() -> u64 {
    rustix::system::sysinfo().totalram
}

impl State {
    /// Returns the bytes that the containers may use together.
    fn max(&self) -> u64 {
        total().saturating_sub(RESERVED + self.added / METADATA_DIVISOR)
    }

    fn high(&self) -> u64 {
        self.max() - self.max() / MARGIN_DIVISOR
    }

    fn apply(&self) -> Reply<()> {
        cgroup::write(GUARD, "memory.max", self.max())?;
        if self.is_at_limit {
            cgroup::write(GUARD, "memory.high", "max")
        } else {
            cgroup::write(GUARD, "memory.high", self.high())
        }
    }

    /// Adds memory until the containers may use `wanted` bytes, or the host gives no more.
    fn grow_to(&mut self, wanted: u64) -> Reply<()> {
        let before = self.added;
        error::log_if_failed(self.add_blocks(wanted.saturating_sub(self.max())));
        self.is_at_limit = self.added == before;
        self.apply()
    }

    fn add_blocks(&mut self, bytes: u64) -> Reply<()> {
        let block_size = fs::read_to_string(format!("{BLOCKS}/block_size_bytes"))
            .and_then(|text| u64::from_str_radix(text.trim(), 16).map_err(std::io::Error::other))
            .context("find out how to add memory")?;
        let with_metadata = bytes.saturating_add(bytes / (METADATA_DIVISOR - 1));
        let blocks = self
            .added
            .saturating_add(with_metadata)
            .div_ceil(block_size);
        let host = connection::dial(GROWTH_PORT)?;
        frame::send(&host, &blocks.saturating_mul(block_size))?;
        let grant: Grant = frame::receive::<Reply<Grant>>(&host)??;
        cgroup::write(BLOCKS, "auto_online_blocks", "online")?;
        for range in grant {
            let mut address = range
                .start
                .max(self.next_address)
                .next_multiple_of(block_size);
            while address + block_size <= range.end {
                cgroup::write(BLOCKS, "probe", address)?;
                address += block_size;
                self.next_address = address;
                self.added += block_size;
                // The containers need not wait for the rest.
                self.apply()?;
            }
        }
        Ok(())
    }
}

/// Sets the limits of the guard, and grows the guest from then on. It needs the runtime.
pub fn set_up() -> Reply<()> {
    lock(&STATE).apply()?;
    let events = File::open(format!("{GUARD}/memory.events.local")).context("watch the memory")?;
    // SAFETY: the `File` owns its descriptor, and nothing here replaces or closes it while it is registered.
    let events = unsafe { AsyncFd::register_with_interest(events, Interest::PRIORITY) }
        .map_err(std::io::Error::from)
        .context("watch the memory")?;
    tokio::spawn(async move {
        while let Ok(mut ready) = events.ready(Interest::PRIORITY).await {
            ready.clear_ready();
            error::log_if_failed(grow_under_pressure().await);
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    });
    Ok(())
}

/// Grows the guest by half, if three quarters of what the containers may use is taken by what cannot be dropped.
async fn grow_under_pressure() -> Reply<()> {
    let Some(high) = cgroup::read_number(GUARD, "memory.high")? else {
        return Ok(());
    };
    let counters = cgroup::read_counters(GUARD, "memory.stat")?;
    let droppable = ["active_file", "inactive_file", "slab_reclaimable"]
        .iter()
        .filter_map(|name| counters.get(*name))
        .sum();
    let used = cgroup::read_number(GUARD, "memory.current")?.unwrap_or(0);
    if used.saturating_sub(droppable) < high / 4 * 3 {
        return Ok(());
    }
    runtime::unblock(move || lock(&STATE).grow_to(high + high / 2)).await
}

/// Grows the guest until a container with this limit fits in it. A new limit may also let the host give more.
pub fn make_room_for(limit: Option<u64>) -> Reply<()> {
    let mut state = lock(&STATE);
    match limit {
        Some(limit) if limit > state.max() => state.grow_to(limit),
        _ if std::mem::take(&mut state.is_at_limit) => state.apply(),
        _ => Ok(()),
    }
}

/// Returns the most memory that the containers have ever used together, in bytes.
pub fn peak() -> u64 {
    let peak = cgroup::read_number(GUARD, "memory.peak");
    peak.ok().flatten().unwrap_or(0)
}
