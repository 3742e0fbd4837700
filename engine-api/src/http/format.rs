//! Times, durations and sizes as Docker writes them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;

pub fn timestamp(time: SystemTime) -> Timestamp {
    time.try_into().unwrap_or_default()
}

/// RFC 3339, where a time that is not set is Go's zero.
pub fn time(time: Option<SystemTime>) -> String {
    time.map_or_else(
        || "0001-01-01T00:00:00Z".to_owned(),
        |time| timestamp(time).to_string(),
    )
}

pub fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// The time since `then`, as in `docker ps`.
pub fn age(then: Option<SystemTime>) -> String {
    let seconds = then
        .and_then(|then| then.elapsed().ok())
        .unwrap_or_default()
        .as_secs();
    match (seconds, (seconds + 1800) / 3600) {
        (0, _) => "Less than a second".to_owned(),
        (1, _) => "1 second".to_owned(),
        (..60, _) => format!("{seconds} seconds"),
        (..120, _) => "About a minute".to_owned(),
        (..3600, _) => format!("{} minutes", seconds / 60),
        (_, 1) => "About an hour".to_owned(),
        (_, hours @ ..48) => format!("{hours} hours"),
        (_, hours @ ..336) => format!("{} days", hours / 24),
        (_, hours @ ..1440) => format!("{} weeks", hours / 168),
        (_, hours @ ..17_520) => format!("{} months", hours / 720),
        (_, hours) => format!("{} years", hours / 8760),
    }
}

/// Four significant digits, in decimal units.
pub fn size(bytes: u64) -> String {
    let digits = bytes.max(1).ilog10();
    let scaled = bytes as f64 / 1000_u64.pow(digits / 3) as f64;
    let number = format!("{scaled:.*}", 3 - digits as usize % 3);
    let unit = ["B", "kB", "MB", "GB", "TB", "PB", "EB"][digits as usize / 3];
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
