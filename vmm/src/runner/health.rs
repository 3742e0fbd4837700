//! Runs a health check's probe, and draws Docker's conclusions from it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bulkhead_protocol::frame::{self, Kind};
use bulkhead_protocol::{ExecRequest, Exit, Request};

use super::guest::Guest;
use crate::task::{Health, HealthCheck, Probe, Verdict};

const MAX_OUTPUT: usize = 4096;
const KEPT_PROBES: usize = 5;
/// Init enforces the timeout. This much later, we stop waiting for it to.
const GRACE: Duration = Duration::from_secs(10);

pub fn probe(guest: &Arc<Guest>, check: &HealthCheck) -> Probe {
    let start = SystemTime::now();
    let request = ExecRequest {
        id: "health-check".to_owned(),
        process: check.probe.clone(),
        timeout: Some(check.timeout),
    };
    let mut output = Vec::new();
    let exit = guest
        .call(&Request::Exec(Box::new(request)))
        .and_then(|connection| {
            connection.set_read_timeout(check.timeout.checked_add(GRACE))?;
            collect(&connection, &mut output).map_err(|error| guest.explain(&error))
        });
    let cut = if output.len() > MAX_OUTPUT { "..." } else { "" };
    let output = format!(
        "{}{cut}",
        String::from_utf8_lossy(&output[..output.len().min(MAX_OUTPUT)])
    );
    let (exit_code, output) = match exit {
        Ok(Exit {
            timed_out: true, ..
        }) => {
            let separator = if output.is_empty() { "" } else { ": " };
            (
                None,
                format!(
                    "Health check exceeded timeout ({:?}){separator}{output}",
                    check.timeout
                ),
            )
        }
        Ok(exit) => (Some(exit.code), output),
        Err(failure) => (None, failure.message.chars().take(MAX_OUTPUT).collect()),
    };
    Probe {
        start,
        end: SystemTime::now(),
        exit_code,
        output,
    }
}

fn collect(mut connection: impl io::Read, output: &mut Vec<u8>) -> io::Result<Exit> {
    loop {
        let frame = frame::read(&mut connection)?;
        if frame.kind == Kind::Message {
            return frame.message();
        }
        if output.len() <= MAX_OUTPUT {
            output.extend(frame.payload);
        }
    }
}

fn is_warming_up(check: &HealthCheck, health: &Health, since_start: Duration) -> bool {
    health.verdict == Verdict::Starting && since_start < check.start_period
}

/// How long to wait before the next probe.
pub fn interval(check: &HealthCheck, health: &Health, since_start: Duration) -> Duration {
    if is_warming_up(check, health, since_start) {
        check.start_interval.min(check.start_period - since_start)
    } else {
        check.interval
    }
}

/// Takes in a probe that began `since_start` after the workload.
pub fn conclude(check: &HealthCheck, health: &mut Health, probe: Probe, since_start: Duration) {
    if probe.exit_code == Some(0) {
        (health.verdict, health.failing_streak) = (Verdict::Healthy, 0);
    } else if !is_warming_up(check, health, since_start) {
        health.failing_streak = health.failing_streak.saturating_add(1);
        if health.failing_streak >= check.retries {
            health.verdict = Verdict::Unhealthy;
        }
    }
    health.probes.push(probe);
    health
        .probes
        .drain(..health.probes.len().saturating_sub(KEPT_PROBES));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts after probes with these exit codes at these seconds.
    fn verdicts(probes: &[(u64, u8)]) -> Vec<Verdict> {
        let second = Duration::from_secs(1);
        let check = HealthCheck {
            probe: Default::default(),
            interval: second,
            timeout: second,
            start_period: 10 * second,
            start_interval: second,
            retries: 2,
        };
        let mut health = Health::default();
        let take_in = |&(at, code): &(u64, u8)| {
            let now = SystemTime::now();
            let probe = Probe {
                start: now,
                end: now,
                exit_code: Some(code),
                output: String::new(),
            };
            conclude(&check, &mut health, probe, Duration::from_secs(at));
            health.verdict
        };
        probes.iter().map(take_in).collect()
    }

    #[test]
    fn failures_in_the_start_period_do_not_count() {
        use Verdict::*;
        assert_eq!(
            verdicts(&[(1, 1), (2, 1), (11, 1), (12, 1), (13, 0)]),
            [Starting, Starting, Starting, Unhealthy, Healthy]
        );
    }

    #[test]
    fn a_pass_ends_the_start_period() {
        use Verdict::*;
        assert_eq!(
            verdicts(&[(1, 0), (2, 1), (3, 1)]),
            [Healthy, Healthy, Unhealthy]
        );
    }
}
