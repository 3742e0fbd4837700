//! Suspends a VM, and wakes it. Its CPUs and devices stop, and its memory goes to a file. The runner stays, with its
//! gateway, connections and file servers, so no other state has to be saved.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use bulkhead_protocol::warm::WarmRequest;
use bulkhead_protocol::{Failure, Reply, Request, Slot, Usage};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::guest::{Guest, HOST_DISK_FULL};
use crate::machine::GUEST_TIMEOUT;
use crate::virtio::block::HostDisk;
use crate::wake::WakeSignal;
use crate::{lock, procfs};

/// How long a suspension waits for the guest to write its cache to disk. What is left goes to the file with the rest.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a suspension waits for a health check that is under way. The container's commands wait meanwhile.
const GUARD_TIMEOUT: Duration = Duration::from_secs(10);
const THAW_RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How often whatever waits for a wake looks whether the host has room now. No event tells of that.
pub const ROOM_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// What a runner needs for one suspension.
pub struct Storage {
    /// An empty file with no name, for the guest's memory.
    pub file: File,
    /// The host's `/proc/meminfo`.
    pub meminfo: File,
    /// The bytes of memory that a wake has to leave the host.
    pub min_free_memory: u64,
}

/// Whether a wake keeps to [`Storage::min_free_memory`].
#[derive(Clone, Copy)]
pub enum Reserve {
    Keep,
    /// The workload is being woken in order to end.
    Ignore,
}

/// Is told whether the VM is suspended now. It must not block.
type Listener = Box<dyn Fn(bool) + Send>;

#[derive(Default)]
enum Phase {
    #[default]
    Awake,
    /// This thread is suspending or waking the VM, and its own requests of init pass.
    Changing(ThreadId),
    /// The number is how many bytes of memory the guest will want back.
    Suspended(Storage, u64),
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// How many suspensions have begun.
    count: u64,
    /// How many [`Awake`] guards there are.
    guards: usize,
    /// What each container had used when the VM was last suspended.
    usage: BTreeMap<Slot, Usage>,
    listeners: BTreeMap<Slot, Listener>,
}

impl State {
    /// Whether another thread is changing the phase.
    fn is_changing(&self) -> bool {
        matches!(self.phase, Phase::Changing(other) if other != thread::current().id())
    }
}

/// Whether one VM is suspended.
pub struct Suspension {
    state: Mutex<State>,
    changed: Condvar,
    pub signal: Arc<WakeSignal>,
}

/// Puts off a suspension, for a request of init that is no reason to wake the VM.
pub struct Awake(Arc<Guest>);

impl Drop for Awake {
    fn drop(&mut self) {
        lock(&self.0.suspension.state).guards -= 1;
        self.0.suspension.changed.notify_all();
    }
}

impl Storage {
    /// Fails unless the host has room for the `needed` bytes.
    fn check_room(&self, needed: u64, reserve: Reserve) -> Reply<()> {
        (&self.meminfo).rewind()?;
        let available = procfs::size_field(
            &io::read_to_string(&self.meminfo)?,
            procfs::AVAILABLE_MEMORY,
        );
        let kept = match reserve {
            Reserve::Keep => self.min_free_memory,
            Reserve::Ignore => 0,
        };
        if available >= needed.saturating_add(kept) {
            return Ok(());
        }
        let [needed, available, kept] = [needed, available, kept].map(|bytes| bytes >> 20);
        Err(Failure::other(format!(
            "the container is suspended, and the host has no room to wake it: it needs {needed} MiB, {available} MiB \
             are available, and min-free-memory keeps {kept} MiB"
        )))
    }
}

impl Suspension {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            signal: Arc::new(WakeSignal::new()?),
        })
    }

    /// Has the container in `slot` told of each change, or no longer.
    pub fn set_listener(&self, slot: Slot, listener: Option<Listener>) {
        let listeners = &mut lock(&self.state).listeners;
        listeners.remove(&slot);
        listeners.extend(listener.map(|listener| (slot, listener)));
    }

    /// Locks the state once no other thread is changing the phase.
    fn lock_settled(&self) -> MutexGuard<'_, State> {
        (self
            .changed
            .wait_while(lock(&self.state), |state| state.is_changing()))
        .unwrap_or_else(PoisonError::into_inner)
    }

    /// The same, once there is no [`Awake`] guard either.
    fn lock_unguarded(&self) -> Reply<MutexGuard<'_, State>> {
        let must_wait = |state: &mut State| state.is_changing() || state.guards > 0;
        let (state, wait) = (self.changed)
            .wait_timeout_while(self.lock_settled(), GUARD_TIMEOUT, must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            return Err(Failure::other(
                "the container is still busy with a health check or another request",
            ));
        }
        Ok(state)
    }

    /// Ends this thread's change of the phase. The listeners hear of it unless the change has failed.
    fn finish_change(&self, phase: Phase, has_changed: bool) {
        let mut state = lock(&self.state);
        let is_suspended = matches!(phase, Phase::Suspended(..));
        state.phase = phase;
        if has_changed {
            state
                .listeners
                .values()
                .for_each(|listener| listener(is_suspended));
        }
        if !is_suspended {
            // This ends the thread that waits for input.
            self.signal.raise();
        }
        self.changed.notify_all();
    }
}

impl Guest {
    /// Keeps the VM from being suspended, unless it is suspended or that has begun.
    pub fn keep_awake(self: &Arc<Self>) -> Option<Awake> {
        let mut state = lock(&self.suspension.state);
        matches!(state.phase, Phase::Awake).then(|| {
            state.guards += 1;
            Awake(self.clone())
        })
    }

    /// Returns what the container in `slot` has used, without waking the VM.
    pub fn usage(self: &Arc<Self>, slot: Slot) -> Reply<Usage> {
        let mut state = self.suspension.lock_settled();
        if let Phase::Suspended(..) = state.phase {
            return state
                .usage
                .get(&slot)
                .cloned()
                .ok_or_else(Failure::not_running);
        }
        state.guards += 1;
        drop(state);
        let _awake = Awake(self.clone());
        Ok(self.request(slot, &Request::Usage, GUEST_TIMEOUT)?.0)
    }

    /// Suspends the VM, unless it is suspended already. After a failure it runs on.
    pub fn suspend(self: &Arc<Self>, storage: Storage) -> Reply<()> {
        let suspension = &self.suspension;
        let mut state = suspension.lock_unguarded()?;
        if let Phase::Suspended(..) = state.phase {
            return Ok(());
        }
        state.phase = Phase::Changing(thread::current().id());
        state.count += 1;
        let (guest, count) = (self.clone(), state.count);
        drop(state);

        let watch = || Reply::Ok(crate::spawn("wake", move || guest.wake_on_input(count))?);
        let outcome = self
            .freeze()
            .and_then(|()| self.page_out(&storage.file))
            .and_then(|size| watch().map(|_| size));
        let size = outcome.inspect_err(|_| {
            self.continue_or_end(Ok(()));
            suspension.finish_change(Phase::Awake, false);
        })?;
        // Nothing can be undone from here on. Pages that stay are only overwritten with the same bytes.
        if let Err(error) = self.machine.discard_memory() {
            tracing::warn!("give the guest's memory back: {error}");
        }
        tracing::info!("the VM is suspended");
        suspension.finish_change(Phase::Suspended(storage, size), true);
        Ok(())
    }

    /// Notes each container's usage, has its files written to disk, and freezes it.
    fn freeze(self: &Arc<Self>) -> Reply<()> {
        let mut usage = BTreeMap::new();
        let slots = self.update_occupancy(|slots| slots.occupied());
        // This fails for a container that has only just joined, which has nothing to lose.
        let sync = |slot: &Slot| {
            drop(self.request::<()>(*slot, &Request::Warm(WarmRequest::SyncDisk), SYNC_TIMEOUT))
        };
        for &slot in &slots {
            if self.container_drive.host_disk() == HostDisk::Full {
                return Err(Failure::other(HOST_DISK_FULL));
            }
            sync(&slot);
            if let Ok((used, _)) = self.request::<Usage>(slot, &Request::Usage, GUEST_TIMEOUT) {
                let memory_details = used
                    .memory_details
                    .keys()
                    .map(|name| (name.clone(), 0))
                    .collect();
                usage.insert(
                    slot,
                    Usage {
                        memory: 0,
                        memory_details,
                        ..used
                    },
                );
            }
        }
        lock(&self.suspension.state).usage = usage;
        // What arrives from now on may find the workload frozen.
        self.suspension.signal.arm();
        self.call(Slot::FIRST, &Request::Warm(WarmRequest::SetAllFrozen(true)))?;
        // The first sync has done most of the work while clients were still served. This one gets what was written since.
        slots.iter().for_each(sync);
        Ok(())
    }

    fn page_out(&self, file: &File) -> Reply<u64> {
        self.update_occupancy(|slots| slots.is_suspended = true);
        self.machine
            .set_devices_paused(true)
            .map_err(Failure::other)?;
        // Once it is synced the file's cache counts as free memory, and no later error can lose a page.
        self.machine
            .write_memory(file)
            .map_err(|error| Failure::other(format!("write the container's memory: {error}")))
    }

    /// Wakes the VM if it is suspended. It fails, and stays suspended, if the host has no room for it.
    pub fn wake(self: &Arc<Self>, reserve: Reserve) -> Reply<()> {
        let mut state = self.suspension.lock_settled();
        let Phase::Suspended(storage, size) = &state.phase else {
            return Ok(());
        };
        storage.check_room(*size, reserve)?;
        let file = storage.file.try_clone()?;
        state.phase = Phase::Changing(thread::current().id());
        drop(state);
        self.continue_or_end(self.machine.read_memory(&file));
        tracing::info!("the VM is awake");
        self.suspension.finish_change(Phase::Awake, true);
        // To free a large file's blocks takes a while, which the request that has woken the VM need not wait for.
        drop(crate::spawn("close", move || drop(file)));
        Ok(())
    }

    /// Lets a VM whose memory is `restored` go on, and thaws its containers once its clock is right.
    fn continue_or_end(self: &Arc<Self>, restored: io::Result<()>) {
        let restarted = restored
            .map_err(anyhow::Error::from)
            .and_then(|()| self.machine.set_devices_paused(false));
        if let Err(error) = restarted {
            return self.end(&format!("the VM could not be woken: {error:#}"));
        }
        self.update_occupancy(|slots| slots.is_suspended = false);
        self.clock.synchronize_or_log(self);
        // The runner may lack a descriptor for a moment. A workload that stayed frozen would look as if it ran.
        let deadline = Instant::now() + GUEST_TIMEOUT;
        let thaw = Request::Warm(WarmRequest::SetAllFrozen(false));
        while let Err(failure) = self.call(Slot::FIRST, &thaw) {
            if !self.is_running() || Instant::now() >= deadline {
                return self.end(&format!("the containers could not be thawed: {failure}"));
            }
            thread::sleep(THAW_RETRY_INTERVAL);
        }
    }

    /// Waits for input from the network or on a connection to init, and wakes the VM. It returns once the suspension with
    /// the number `count` is over, for whatever reason.
    fn wake_on_input(self: &Arc<Self>, count: u64) {
        let lock_if_suspended = || {
            let state = self.suspension.lock_settled();
            (state.count == count && matches!(state.phase, Phase::Suspended(..))).then_some(state)
        };
        let signal = &self.suspension.signal;
        // The lock keeps the vsock device stopped, which would otherwise miss the events that are taken here.
        while lock_if_suspended().is_some_and(|_state| signal.is_armed() && !self.vsock.has_input())
        {
            let sources = [signal.as_fd(), self.vsock.host_events()];
            let mut sources = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
            if retry_on_intr(|| poll(&mut sources, None)).is_err() {
                break;
            }
        }
        let mut has_warned = false;
        let is_suspended = || lock_if_suspended().is_some();
        while is_suspended()
            && let Err(failure) = self.wake(Reserve::Keep)
        {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("input waits: {failure}");
            }
            thread::sleep(ROOM_CHECK_INTERVAL);
        }
    }
}
