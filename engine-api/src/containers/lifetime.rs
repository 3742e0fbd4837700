//! Ends a container whose time is up, and stops one that nobody uses.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_vmm::task::EXPIRY_GRACE;

use super::{Container, Containers, Stop};
use crate::lock;

/// Timers stand still while the host sleeps, and the wall clock does not.
const CLOCK_CHECK: Duration = Duration::from_secs(60);

/// The execs, attached clients and copies under way, and when one last ended.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<(usize, Instant)>>);

/// While this lives, the container is not idle.
pub struct Busy(Activity);

impl Default for Activity {
    fn default() -> Self {
        Self(Arc::new(Mutex::new((0, Instant::now()))))
    }
}

impl Activity {
    pub fn begin(&self) -> Busy {
        lock(&self.0).0 += 1;
        Busy(self.clone())
    }

    fn quiet_for(&self) -> Duration {
        match *lock(&self.0) {
            (0, since) => since.elapsed(),
            _ => Duration::ZERO,
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        *state = (state.0 - 1, Instant::now());
    }
}

impl Containers {
    pub(super) fn watch_lifetime(self: &Arc<Self>, container: &Arc<Container>) {
        let policy = &container.view().policy;
        if let Some(expires) = policy.expires {
            let (containers, watched) = (self.clone(), container.clone());
            container.until_removed(async move { containers.expire(&watched, expires).await });
        }
        if let Some(timeout) = policy.idle_timeout {
            let watched = container.clone();
            container.until_removed(async move { watched.stop_when_idle(timeout.0).await });
        }
    }

    async fn expire(self: Arc<Self>, container: &Arc<Container>, time: SystemTime) {
        while let Ok(left) = time.duration_since(SystemTime::now()) {
            tokio::time::sleep(left.min(CLOCK_CHECK)).await;
        }
        container.announce("expire", []);
        let _ = container
            .stop(&Stop {
                signal: None,
                seconds: Some(EXPIRY_GRACE.as_secs().cast_signed()),
            })
            .await;
        let container = container.clone();
        // On a task of its own, since this one ends with the removal and the volumes come after.
        tokio::spawn(async move {
            if let Err(error) = self.remove_with_volumes(&container, true).await
                && !container.is_removed()
            {
                tracing::warn!("remove the expired container {}: {error}", container.id);
            }
        });
    }
}

impl Container {
    fn until_removed(&self, work: impl Future<Output = ()> + Send + 'static) {
        let commands = self.commands.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = work => {}
                () = commands.closed() => {}
            }
        });
    }

    async fn stop_when_idle(&self, timeout: Duration) {
        let mut views = self.views.clone();
        while views.wait_for(|view| view.status.is_active()).await.is_ok() {
            let inbound = match &self.view().runner {
                Some(runner) => runner.quiet_for().await.ok().flatten(),
                None => None,
            };
            let quiet = self
                .activity
                .quiet_for()
                .min(inbound.unwrap_or(Duration::MAX));
            if quiet < timeout {
                tokio::time::sleep(timeout - quiet).await;
            } else if self.view().status.is_active() {
                self.announce("idle", []);
                // A container that ignores the signal must not stay for ever.
                let seconds = self.view().stop_timeout().as_secs().cast_signed();
                let _ = self
                    .stop(&Stop {
                        signal: None,
                        seconds: Some(seconds),
                    })
                    .await;
            }
        }
    }
}
