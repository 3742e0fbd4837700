//! Times, durations, sizes and addresses as Docker writes them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;

use super::models::int64;

/// Converts a time for formatting. One that is out of range becomes the Unix epoch.
pub fn timestamp(time: SystemTime) -> Timestamp {
    time.try_into().unwrap_or_default()
}

/// Writes a time in RFC 3339. One that is not set is written as Go's zero time.
pub fn time(time: Option<SystemTime>) -> String {
    time.map_or_else(
        || "0001-01-01T00:00:00Z".to_owned(),
        |time| timestamp(time).to_string(),
    )
}

/// Returns how long after the Unix epoch `time` is, or zero if it is before.
pub fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Returns the whole seconds since the Unix epoch, which is how lists give times.
pub fn unix_seconds(time: SystemTime) -> i64 {
    int64(since_epoch(time).as_secs())
}

/// Words the time since `then` as `docker ps` does, such as `About a minute`.
pub fn age(then: Option<SystemTime>) -> String {
    // These are in seconds.
    const MINUTE: u64 = 60;
    const HOUR: u64 = 60 * MINUTE;
    // These are in hours.
    const DAY: u64 = 24;
    const WEEK: u64 = 7 * DAY;
    const MONTH: u64 = 30 * DAY;
    const YEAR: u64 = 365 * DAY;

    let elapsed = then.and_then(|then| then.elapsed().ok());
    let seconds = elapsed.unwrap_or_default().as_secs();
    let hours = (seconds + HOUR / 2) / HOUR;
    match seconds {
        0 => "Less than a second".to_owned(),
        1 => "1 second".to_owned(),
        _ if seconds < MINUTE => format!("{seconds} seconds"),
        _ if seconds < 2 * MINUTE => "About a minute".to_owned(),
        _ if seconds < HOUR => format!("{} minutes", seconds / MINUTE),
        _ if hours == 1 => "About an hour".to_owned(),
        _ if hours < 2 * DAY => format!("{hours} hours"),
        _ if hours < 2 * WEEK => format!("{} days", hours / DAY),
        _ if hours < 2 * MONTH => format!("{} weeks", hours / WEEK),
        _ if hours < 2 * YEAR => format!("{} months", hours / MONTH),
        _ => format!("{} years", hours / YEAR),
    }
}

/// Writes a MAC address as `02:42:ac:11:00:02`.
pub fn mac_address(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// Writes a size with four significant digits, in decimal units, such as `32.77kB`.
pub fn size(bytes: u64) -> String {
    let exponent = bytes.max(1).ilog10();
    let scaled = bytes as f64 / 1000_u64.pow(exponent / 3) as f64;
    let number = format!("{scaled:.*}", 3 - exponent as usize % 3);
    let unit = ["B", "kB", "MB", "GB", "TB", "PB", "EB"][exponent as usize / 3];
    format!(
        "{}{unit}",
        number.trim_end_matches('0').trim_end_matches('.')
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_dockers_do() {
        assert_eq!(
            [0, 500, 32_768, 1_036_174, 20_000_000].map(size),
            ["0B", "500B", "32.77kB", "1.036MB", "20MB"]
        );
    }
}
