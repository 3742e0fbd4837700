//! Keeps the guest's wall clock a few milliseconds ahead of the host's. [`correction`] says why, and by which rules.

mod correction;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bulkhead_protocol::clock::{self, MAX_READINGS};
use bulkhead_protocol::frame::{self, Kind};
use bulkhead_protocol::{Failure, Reply};
use rustix::time::{ClockId, Timespec, clock_settime};
use socket2::Socket;

use self::correction::{ClockState, Correction, Lead};
use crate::error::{Context, check};

const MICROSECONDS_PER_SECOND: i64 = 1_000_000;
/// How long the host may take to tell the time. An exchange that hangs would hold up every later one.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether an exchange has corrected the clock since it was last set.
static IS_SYNCHRONIZED: AtomicBool = AtomicBool::new(false);
/// Held throughout an exchange. Two at once would each correct the same error.
static EXCHANGE: Mutex<()> = Mutex::new(());

/// Sets the clock to a time that the host has sent. That can take it back, so this is for a guest with no workload.
pub fn set(time: SystemTime) -> Reply<()> {
    IS_SYNCHRONIZED.store(false, Ordering::SeqCst);
    let since_epoch = time.duration_since(UNIX_EPOCH).map_err(Failure::other)?;
    clock_settime(
        ClockId::Realtime,
        Timespec::try_from(since_epoch).map_err(Failure::other)?,
    )
    .context("set the clock")
}

/// Steps the clock forward to a time that the host has sent, unless it is past that already.
pub fn advance_to(time: SystemTime) -> Reply<()> {
    IS_SYNCHRONIZED.store(false, Ordering::SeqCst);
    let lag = microseconds(time).saturating_sub(now());
    apply(Correction::Step(lag.max(0)))
}

/// Serves a `SyncClock` request: measures the clock against the host's, and corrects it.
pub fn synchronize(host: &Socket) -> io::Result<()> {
    let _exchange = EXCHANGE.lock().unwrap_or_else(PoisonError::into_inner);
    host.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    frame::send(host, &Reply::Ok(()))?;
    let lead = measure(host)?;
    let state = if IS_SYNCHRONIZED.swap(true, Ordering::SeqCst) {
        ClockState::Synchronized
    } else {
        ClockState::Set
    };
    let corrected = apply(lead.correction(state));
    frame::write(host, Kind::End, &[])?;
    frame::send(host, &corrected)
}

/// Asks the host for its time until the lead is known well enough, or no more readings are allowed.
fn measure(host: &Socket) -> io::Result<Lead> {
    let read = || -> io::Result<Lead> {
        let asked = now();
        let told = clock::ask(host)?;
        Ok(Lead::from_reading(asked, microseconds(told), now()))
    };
    let mut lead = read()?;
    for _ in 1..MAX_READINGS {
        if lead.is_precise() {
            break;
        }
        lead = lead.narrowed(read()?);
    }
    Ok(lead)
}

/// Has the kernel correct the clock. Either kind of correction ends a slew that is under way.
fn apply(correction: Correction) -> Reply<()> {
    // SAFETY: `timex` holds only integers, for which zero is valid.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    match correction {
        // The step is relative, so no time is lost between reading the clock and changing it.
        Correction::Step(amount) => {
            request.modes = libc::ADJ_SETOFFSET;
            request.time.tv_sec = amount.div_euclid(MICROSECONDS_PER_SECOND);
            request.time.tv_usec = amount.rem_euclid(MICROSECONDS_PER_SECOND);
        }
        Correction::Slew(amount) => {
            request.modes = libc::ADJ_OFFSET_SINGLESHOT;
            request.offset = amount;
        }
    }
    // SAFETY: the call reads and writes only `request`.
    check(unsafe { libc::adjtimex(&mut request) }).context("correct the clock")
}

fn now() -> i64 {
    microseconds(SystemTime::now())
}

/// Returns the microseconds since the epoch. Linux's clock cannot be set to before it.
fn microseconds(time: SystemTime) -> i64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_micros().try_into().unwrap_or(i64::MAX)
}
