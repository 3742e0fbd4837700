//! Enforces a container's `ttl`, which removes it, and its `idle-timeout`, which stops it. `suspension` has its
//! `suspend-after`.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_vmm::task::{EXPIRY_GRACE, StopReason};

use super::index::Index;
use super::suspension::suspend_when_idle;
use super::{Container, Force, Stop};
use crate::lock;

/// How often a wait for the expiry looks at the wall clock. Timers stand still while the host sleeps, and it does not.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// Tracks the uses of a container that pass through the daemon: execs, attached clients and copies.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Uses>>);

struct Uses {
    under_way: usize,
    /// How many of those are copies.
    copies: usize,
    last_ended: Instant,
    /// When the container was last seen computing, or was woken or signalled. That puts off a suspension, but not a stop.
    last_work: Instant,
}

/// One use. While it lives, the container is not idle.
pub struct Busy {
    activity: Activity,
    is_copy: bool,
}

impl Default for Activity {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Uses {
            under_way: 0,
            copies: 0,
            last_ended: Instant::now(),
            last_work: Instant::now(),
        })))
    }
}

impl Activity {
    pub fn begin(&self) -> Busy {
        lock(&self.0).under_way += 1;
        Busy {
            activity: self.clone(),
            is_copy: false,
        }
    }

    /// Begins a use that reads or writes the container's files, and that a suspension would hold up.
    pub fn begin_copy(&self) -> Busy {
        let mut busy = self.begin();
        lock(&self.0).copies += 1;
        busy.is_copy = true;
        busy
    }

    pub fn is_copying(&self) -> bool {
        lock(&self.0).copies > 0
    }

    /// Counts this moment as a use.
    pub fn touch(&self) {
        lock(&self.0).last_ended = Instant::now();
    }

    pub fn note_work(&self) {
        lock(&self.0).last_work = Instant::now();
    }

    pub fn time_since_work(&self) -> Duration {
        lock(&self.0).last_work.elapsed()
    }

    fn idle_time(&self) -> Duration {
        let uses = lock(&self.0);
        if uses.under_way == 0 {
            uses.last_ended.elapsed()
        } else {
            Duration::ZERO
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut uses = lock(&self.activity.0);
        uses.copies -= usize::from(self.is_copy);
        uses.under_way -= 1;
        uses.last_ended = Instant::now();
    }
}

impl Container {
    /// How long it has gone unused, through the daemon or the network.
    pub(super) async fn idle_time(&self) -> Duration {
        // Traffic does not pass through the daemon, so the runner is asked about that.
        let since_traffic = match &self.view().runner {
            Some(runner) => runner.idle_time().await.ok().flatten(),
            None => None,
        };
        self.activity
            .idle_time()
            .min(since_traffic.unwrap_or(Duration::MAX))
    }
}

/// Starts a task for each time limit that the container's policy has, or may get.
pub(super) fn enforce(container: &Arc<Container>, index: &Arc<Index>) {
    let policy = &container.view().policy;
    spawn_until_removed(container, expire(container.clone()));
    if let Some(timeout) = policy.idle_timeout {
        spawn_until_removed(container, stop_when_idle(container.clone(), timeout.0));
    }
    if let Some(after) = policy
        .suspend_after
        .filter(|_| !container.view().is_temporary)
    {
        spawn_until_removed(
            container,
            suspend_when_idle(container.clone(), index.clone(), after.0),
        );
    }
}

fn spawn_until_removed(container: &Container, work: impl Future<Output = ()> + Send + 'static) {
    let commands = container.commands.clone();
    tokio::spawn(async move {
        tokio::select! {
            () = work => {}
            () = commands.closed() => {}
        }
    });
}

/// Returns once the container's time is up. That time can move meanwhile.
async fn wait_for_expiry(container: &Container) {
    let mut views = container.views.clone();
    loop {
        let expires = container.view().policy.expires;
        let left = match expires.map(|time| time.duration_since(SystemTime::now())) {
            Some(Ok(left)) => left.min(CLOCK_CHECK_INTERVAL),
            Some(Err(_)) => return,
            None => Duration::MAX,
        };
        let moved = views.wait_for(|view| view.policy.expires != expires);
        if matches!(tokio::time::timeout(left, moved).await, Ok(Err(_))) {
            break;
        }
    }
    // The container has been removed.
    std::future::pending().await
}

async fn expire(container: Arc<Container>) {
    wait_for_expiry(&container).await;
    container.emit_event("expire", []);
    stop_within(&container, EXPIRY_GRACE, StopReason::Expired).await;
    // This task ends with the container's removal, and the volumes go after that, so they need a task of their own.
    tokio::spawn(async move {
        if let Err(error) = container
            .remove(Force::Yes, super::AnonymousVolumes::Remove)
            .await
            && !container.is_removed()
        {
            tracing::warn!("remove the expired container {}: {error}", container.id);
        }
    });
}

async fn stop_when_idle(container: Arc<Container>, timeout: Duration) {
    let mut views = container.views.clone();
    while views.wait_for(|view| view.status.is_active()).await.is_ok() {
        let idle = container.idle_time().await;
        if idle < timeout {
            tokio::time::sleep(timeout - idle).await;
        } else if container.view().status.is_active() {
            container.emit_event("idle", []);
            stop_within(
                &container,
                container.view().stop_timeout(),
                StopReason::Idle,
            )
            .await;
        }
    }
}

/// Stops a container, with SIGKILL after `grace`.
async fn stop_within(container: &Container, grace: Duration, reason: StopReason) {
    let stop = Stop {
        reason: Some(reason),
        signal: None,
        seconds: Some(grace.as_secs().cast_signed()),
    };
    if let Err(error) = container.stop(&stop).await
        && !container.is_removed()
    {
        tracing::warn!("stop container {}: {error}", container.id);
    }
}
