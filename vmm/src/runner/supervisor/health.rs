//! Runs a health check's probe in the guest, and derives the health status from its results by Docker's rules.

use std::io;
use std::time::{Duration, SystemTime};

use bulkhead_protocol::frame::{self, Kind};
use bulkhead_protocol::{ExecRequest, Exit, Reply, Request};

use crate::runner::container::Container;
use crate::task::{Health, HealthCheck, HealthStatus, ProbeResult};

/// How many bytes of a probe's output are kept.
const MAX_OUTPUT: usize = 4096;
/// How many results are kept for `docker inspect`.
const KEPT_PROBES: usize = 5;
/// Init enforces a probe's timeout. This much later, the runner stops waiting for it to.
const TIMEOUT_GRACE: Duration = Duration::from_secs(10);

/// Runs the probe once, and waits for its result.
pub fn probe(container: &Container, check: &HealthCheck) -> ProbeResult {
    let start = SystemTime::now();
    let mut bytes = Vec::new();
    let exit = execute(container, check, &mut bytes);
    let mut output = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_OUTPUT)]).into_owned();
    if bytes.len() > MAX_OUTPUT {
        output.push_str("...");
    }
    let mut exit_code = None;
    match exit {
        Ok(exit) if exit.timed_out => {
            let separator = if output.is_empty() { "" } else { ": " };
            let timeout = check.timeout;
            output = format!("Health check exceeded timeout ({timeout:?}){separator}{output}");
        }
        Ok(exit) => exit_code = Some(exit.code),
        Err(failure) => output = failure.message.chars().take(MAX_OUTPUT).collect(),
    }
    ProbeResult {
        start,
        end: SystemTime::now(),
        exit_code,
        output,
    }
}

fn execute(container: &Container, check: &HealthCheck, output: &mut Vec<u8>) -> Reply<Exit> {
    let request = ExecRequest {
        id: "health-check".to_owned(),
        process: check.probe.clone(),
        timeout: Some(check.timeout),
    };
    let connection = container.open(&Request::Exec(Box::new(request)))?;
    connection.set_read_timeout(check.timeout.checked_add(TIMEOUT_GRACE))?;
    read_until_exit(&connection, output).map_err(|error| container.guest.explain(&error))
}

/// Collects output up to the first frame that takes it past [`MAX_OUTPUT`], and discards the rest.
fn read_until_exit(mut connection: impl io::Read, output: &mut Vec<u8>) -> io::Result<Exit> {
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

/// Whether failures do not count yet. The first probe that passes ends the start period early.
fn is_in_start_period(check: &HealthCheck, health: &Health, since_start: Duration) -> bool {
    health.verdict == HealthStatus::Starting && since_start < check.start_period
}

/// Returns how long to wait before the next probe.
pub fn interval(check: &HealthCheck, health: &Health, since_start: Duration) -> Duration {
    if is_in_start_period(check, health, since_start) {
        check.start_interval.min(check.start_period - since_start)
    } else {
        check.interval
    }
}

/// Updates `health` with the result of a probe that began `since_start` after the workload.
pub fn apply_result(
    check: &HealthCheck,
    health: &mut Health,
    result: ProbeResult,
    since_start: Duration,
) {
    if result.exit_code == Some(0) {
        health.verdict = HealthStatus::Healthy;
        health.failing_streak = 0;
    } else if !is_in_start_period(check, health, since_start) {
        health.failing_streak = health.failing_streak.saturating_add(1);
        if health.failing_streak >= check.retries {
            health.verdict = HealthStatus::Unhealthy;
        }
    }
    health.probes.push(result);
    health
        .probes
        .drain(..health.probes.len().saturating_sub(KEPT_PROBES));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the status after each of the probes with these exit codes at these seconds.
    fn statuses(probes: &[(u64, u8)]) -> Vec<HealthStatus> {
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
        let apply = |&(at, code): &(u64, u8)| {
            let now = SystemTime::now();
            let probe = ProbeResult {
                start: now,
                end: now,
                exit_code: Some(code),
                output: String::new(),
            };
            apply_result(&check, &mut health, probe, Duration::from_secs(at));
            health.verdict
        };
        probes.iter().map(apply).collect()
    }

    #[test]
    fn failures_in_the_start_period_do_not_count() {
        use HealthStatus::*;
        assert_eq!(
            statuses(&[(1, 1), (2, 1), (11, 1), (12, 1), (13, 0)]),
            [Starting, Starting, Starting, Unhealthy, Healthy]
        );
    }

    #[test]
    fn a_pass_ends_the_start_period() {
        use HealthStatus::*;
        assert_eq!(
            statuses(&[(1, 0), (2, 1), (3, 1)]),
            [Healthy, Healthy, Unhealthy]
        );
    }
}
