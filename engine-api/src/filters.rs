//! The filters of list, prune and event requests, such as `--filter status=exited`. An object passes if, for every key,
//! it matches any of that key's values; labels are the exception. Each kind of object gives the keys their meaning.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result};

/// The labels of a container, an image, a network or a volume.
pub type Labels = BTreeMap<String, String>;

/// The values that a request gives for each key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filters(pub BTreeMap<String, Vec<String>>);

/// Returns whether `labels` has `wanted`, which is `KEY=VALUE`, or `KEY` for any value.
fn has_label(labels: &Labels, wanted: &str) -> bool {
    match wanted.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|found| found == value),
        None => labels.contains_key(wanted),
    }
}

impl Filters {
    /// Fails if a key is not among the `known` ones. An unknown filter is never ignored, because clean-up tools delete
    /// whatever a filtered list returns.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        match self.0.keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) => Err(Error::Invalid(format!("invalid filter '{key}'"))),
            None => Ok(()),
        }
    }

    /// Returns the values of `key`, which are none if it is not used.
    pub fn values(&self, key: &str) -> &[String] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    /// Parses each value of `key`, and fails if `parse` rejects one.
    pub fn parsed<T>(&self, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let parse = |value: &String| {
            parse(value).ok_or_else(|| Error::Invalid(format!("invalid filter '{key}={value}'")))
        };
        self.values(key).iter().map(parse).collect()
    }

    /// Returns the last value of `key` as a boolean.
    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let parse = |value: &str| match value {
            "1" | "true" => Some(true),
            "0" | "false" => Some(false),
            _ => None,
        };
        Ok(self.parsed(key, parse)?.pop())
    }

    /// Returns the earliest of the times under `key`.
    pub fn time(&self, key: &str) -> Result<Option<SystemTime>> {
        Ok(self.parsed(key, parse_time)?.into_iter().min())
    }

    /// Returns whether `key` is not used, or one of its values passes.
    pub fn any(&self, key: &str, passes: impl Fn(&str) -> bool) -> bool {
        any_of(self.values(key), |value| passes(value))
    }

    /// Returns whether `labels` has every value of the filter `label`, and lacks at least one of `label!` if that is used.
    pub fn match_labels(&self, labels: &Labels) -> bool {
        self.values("label")
            .iter()
            .all(|wanted| has_label(labels, wanted))
            && self.any("label!", |unwanted| !has_label(labels, unwanted))
    }
}

/// Returns whether there are no values, or one passes. It is `Filters::any` for values that have been parsed.
pub fn any_of<T>(values: &[T], passes: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(passes)
}

/// Parses a time in any of Docker's forms: Unix seconds with an optional fraction, an RFC 3339 time, a date or time
/// without a zone (taken as UTC), or a duration before now such as `1h30m`.
pub fn parse_time(text: &str) -> Option<SystemTime> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, "0"));
    if let Ok(seconds) = seconds.parse()
        && fraction.bytes().all(|byte| byte.is_ascii_digit())
    {
        // The fraction is padded or cut to nine digits.
        let nanoseconds = format!("{fraction:0<9.9}").parse().ok()?;
        return UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds));
    }
    if let Ok(time) = text.parse::<jiff::Timestamp>() {
        return time.try_into().ok();
    }
    if let Ok(civil) = text.parse::<jiff::civil::DateTime>() {
        let time = jiff::tz::Offset::UTC.to_timestamp(civil).ok()?;
        return time.try_into().ok();
    }
    let ago: jiff::SignedDuration = text.parse().ok()?;
    SystemTime::now().checked_sub(ago.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn times_come_in_dockers_forms() {
        assert_eq!(
            parse_time("12.5"),
            Some(UNIX_EPOCH + Duration::from_millis(12_500))
        );
        assert_eq!(parse_time("1970-01-02"), parse_time("86400"));
        assert_eq!(parse_time("1970-01-01T01:00:01+01:00"), parse_time("1"));
        assert_eq!(
            parse_time("1h30m").unwrap().elapsed().unwrap().as_secs() / 600,
            9
        );
        assert_eq!(parse_time("yesterday"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn seconds_and_nanoseconds_are_exact_or_refused(seconds in any::<u64>(), nanos in 0..1_000_000_000_u32) {
            let expected = UNIX_EPOCH.checked_add(Duration::new(seconds, nanos));
            prop_assert_eq!(parse_time(&format!("{seconds}.{nanos:09}")), expected);
        }
    }
}
