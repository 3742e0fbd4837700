//! What the gateway records about a guest's traffic, shared between its own thread, its DNS threads and the runner: the
//! addresses that names have resolved to, the destinations that the egress policy refused, the uses of secrets, and when traffic
//! last came in, for the idle timeout.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::egress::{Egress, is_private};
use crate::lock;
use crate::secrets::SecretUse;
use crate::wake::WakeSignal;

/// The most pairs of a name and an address that are kept. Programs use an address long past its DNS time to live, so a pair
/// never expires: it lasts until newer ones need its place.
const MAX_RESOLUTIONS: usize = 4096;
/// In any period of this length, at most `MAX_REPORTS` refusals are reported, each for another destination.
const REPORT_WINDOW: Duration = Duration::from_secs(10);
const MAX_REPORTS: usize = 10;
/// The most uses of secrets that are reported in such a period.
const MAX_REPORTED_USES: usize = 50;

/// What the runner records in its journal.
pub enum Report {
    /// The egress policy has refused this name or address.
    Refusal(String),
    SecretUse(SecretUse),
}

/// The records of one gateway.
#[derive(Default)]
pub struct Monitor {
    /// Each address that the guest has been told, with the name that it asked for, and when it was last told.
    resolutions: Mutex<BTreeMap<(IpAddr, String), Instant>>,
    reporter: OnceLock<Box<dyn Fn(Report) + Send + Sync>>,
    /// The refusals that were reported in the last `REPORT_WINDOW`.
    recent_refusals: Mutex<Vec<Refusal>>,
    recent_uses: Mutex<RecentUses>,
    inbound: Mutex<InboundActivity>,
    wake_signal: OnceLock<Arc<WakeSignal>>,
}

#[derive(Default)]
struct RecentUses {
    /// When those of the last `REPORT_WINDOW` were reported.
    times: Vec<Instant>,
    unreported: u64,
}

struct Refusal {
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
    /// Notes that `name` has resolved to `address`. If there are too many such notes, the oldest goes.
    pub fn record_resolution(&self, name: &str, address: IpAddr) {
        let mut resolutions = lock(&self.resolutions);
        resolutions.insert((address, name.to_owned()), Instant::now());
        if resolutions.len() > MAX_RESOLUTIONS
            && let Some((oldest, _)) = resolutions.iter().min_by_key(|(_, told)| **told)
        {
            let oldest = oldest.clone();
            resolutions.remove(&oldest);
        }
    }

    /// Returns whether `egress` allows this destination, in its own right or by a name that has resolved to it. `port` is
    /// `None` for ping. A private address is reached only by its own rule, on that rule's port.
    pub fn allows(&self, egress: &Egress, address: IpAddr, port: Option<u16>) -> bool {
        let is_allowed_by_name = || {
            (lock(&self.resolutions).range((address, String::new())..))
                .take_while(|((other, _), _)| *other == address)
                .flat_map(|((_, name), _)| egress.ports_of(name))
                .any(|allowed| allowed.is_none() || allowed == port)
        };
        egress.allows_address(address, port) || (!is_private(address) && is_allowed_by_name())
    }

    /// Sets the callback for reports, which must not block. Only the first call has an effect.
    pub fn report_to(&self, reporter: impl Fn(Report) + Send + Sync + 'static) {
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
        let mut recent = lock(&self.recent_refusals);
        recent.retain(|report| report.time.elapsed() < REPORT_WINDOW);
        let is_repeat = recent
            .iter()
            .any(|report| report.destination == destination);
        if is_repeat || recent.len() >= MAX_REPORTS {
            return;
        }
        recent.push(Refusal {
            time: Instant::now(),
            destination: destination.clone(),
        });
        self.report(Report::Refusal(destination));
    }

    /// Reports a request that has carried a secret, within the rate limit.
    pub fn report_secret_use(&self, mut used: SecretUse) {
        let mut recent = lock(&self.recent_uses);
        recent.times.retain(|time| time.elapsed() < REPORT_WINDOW);
        if recent.times.len() >= MAX_REPORTED_USES {
            recent.unreported += 1;
            return;
        }
        recent.times.push(Instant::now());
        used.unreported = std::mem::take(&mut recent.unreported);
        self.report(Report::SecretUse(used));
    }

    fn report(&self, report: Report) {
        if let Some(reporter) = self.reporter.get() {
            reporter(report);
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
