//! What the gateway records about a guest's traffic, shared between its own thread, its DNS threads and the runner: the
//! addresses that allowed names have resolved to, the destinations that the egress policy refused, and when traffic
//! last came in, for the idle timeout.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::lock;
use crate::wake::WakeSignal;

/// The most grants that are kept. Programs use an address long past its DNS time to live, so a grant never expires: it
/// lasts until newer ones need its place.
const MAX_GRANTS: usize = 4096;
/// In any period of this length, at most `MAX_REPORTS` refusals are reported, each for another destination.
const REPORT_WINDOW: Duration = Duration::from_secs(10);
const MAX_REPORTS: usize = 10;

/// A destination that the guest may reach because an allowed name resolved to it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Grant {
    pub address: IpAddr,
    /// The port of the name's rule, or `None` for all ports and ping.
    pub port: Option<u16>,
}

/// The records of one gateway.
#[derive(Default)]
pub struct Monitor {
    /// Each grant, with when it was last given.
    grants: Mutex<HashMap<Grant, Instant>>,
    /// The callback that takes each refused destination.
    reporter: OnceLock<Box<dyn Fn(String) + Send + Sync>>,
    /// The refusals that were reported in the last `REPORT_WINDOW`.
    recent_reports: Mutex<Vec<Report>>,
    inbound: Mutex<InboundActivity>,
    wake_signal: OnceLock<Arc<WakeSignal>>,
}

struct Report {
    time: Instant,
    destination: String,
}

#[derive(Default)]
struct InboundActivity {
    open_connections: usize,
    /// When a connection last closed or a packet last came.
    last_seen: Option<Instant>,
}

/// Counts as an open connection to a published port until it is dropped.
pub struct InboundConnection(Arc<Monitor>);

impl Drop for InboundConnection {
    fn drop(&mut self) {
        let mut inbound = lock(&self.0.inbound);
        inbound.open_connections -= 1;
        inbound.last_seen = Some(Instant::now());
    }
}

impl Monitor {
    /// Adds or renews a grant. If there are too many, the one that was given longest ago goes.
    pub fn grant(&self, grant: Grant) {
        let mut grants = lock(&self.grants);
        grants.insert(grant, Instant::now());
        if grants.len() > MAX_GRANTS
            && let Some((&oldest, _)) = grants.iter().min_by_key(|(_, given)| **given)
        {
            grants.remove(&oldest);
        }
    }

    /// Returns whether a grant covers this destination. `port` is `None` for ping.
    pub fn is_granted(&self, address: IpAddr, port: Option<u16>) -> bool {
        let grants = lock(&self.grants);
        grants.contains_key(&Grant { address, port })
            || grants.contains_key(&Grant {
                address,
                port: None,
            })
    }

    /// Sets the callback for refused destinations, which must not block. Only the first call has an effect.
    pub fn report_to(&self, reporter: impl Fn(String) + Send + Sync + 'static) {
        self.reporter.get_or_init(|| Box::new(reporter));
    }

    /// Sets the signal that wakes the guest. Only the first call has an effect.
    pub fn wake_through(&self, signal: Arc<WakeSignal>) {
        self.wake_signal.get_or_init(|| signal);
    }

    /// Wakes the guest if it is suspended and `has_news` says that it has something to act on.
    pub fn wake_if(&self, has_news: impl FnOnce() -> bool) {
        if let Some(signal) = self.wake_signal.get()
            && signal.is_armed()
            && has_news()
        {
            signal.raise();
        }
    }

    /// Reports a name or an address that the egress policy refused, within the rate limit.
    pub fn report_refusal(&self, destination: String) {
        let mut recent = lock(&self.recent_reports);
        recent.retain(|report| report.time.elapsed() < REPORT_WINDOW);
        let is_repeat = recent
            .iter()
            .any(|report| report.destination == destination);
        if is_repeat || recent.len() >= MAX_REPORTS {
            return;
        }
        recent.push(Report {
            time: Instant::now(),
            destination: destination.clone(),
        });
        if let Some(reporter) = self.reporter.get() {
            reporter(destination);
        }
    }

    /// Records a new connection to a published port. The container is not idle while the result lives.
    pub fn record_inbound_connection(self: &Arc<Self>) -> InboundConnection {
        lock(&self.inbound).open_connections += 1;
        InboundConnection(self.clone())
    }

    /// Records a packet from a peer, or a datagram to a published port.
    pub fn record_inbound_packet(&self) {
        lock(&self.inbound).last_seen = Some(Instant::now());
    }

    /// Returns how long there has been no inbound traffic: zero while a connection is open, and `None` if there has
    /// never been any.
    pub fn idle_time(&self) -> Option<Duration> {
        let inbound = lock(&self.inbound);
        if inbound.open_connections > 0 {
            return Some(Duration::ZERO);
        }
        inbound.last_seen.map(|time| time.elapsed())
    }
}
