//! The filters of list, prune and event requests: keys, each with values of which any may match.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filters(pub BTreeMap<String, Vec<String>>);

fn has_label(labels: &Labels, wanted: &str) -> bool {
    match wanted.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|found| found == value),
        None => labels.contains_key(wanted),
    }
}

impl Filters {
    /// Reapers delete whatever a filtered list returns, so a filter that we do not know is never passed over.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        let unknown = self.0.keys().find(|key| !known.contains(&key.as_str()));
        unknown.map_or(Ok(()), |key| {
            Err(Error::Invalid(format!("invalid filter '{key}'")))
        })
    }

    pub fn values(&self, key: &str) -> &[String] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    /// Each value of `key`, parsed.
    pub fn parsed<T>(&self, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let parse = |value: &String| {
            parse(value).ok_or_else(|| Error::Invalid(format!("invalid filter '{key}={value}'")))
        };
        self.values(key).iter().map(parse).collect()
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let parse = |value: &str| match value {
            "1" | "true" => Some(true),
            "0" | "false" => Some(false),
            _ => None,
        };
        Ok(self.parsed(key, parse)?.pop())
    }

    /// The earliest time under `key`.
    pub fn time(&self, key: &str) -> Result<Option<SystemTime>> {
        Ok(self.parsed(key, parse_time)?.into_iter().min())
    }

    /// Whether `key` is not used, or one of its values passes.
    pub fn any(&self, key: &str, passes: impl Fn(&str) -> bool) -> bool {
        any_of(self.values(key), |value| passes(value))
    }

    /// All of `label` must be there, and not all of `label!`.
    pub fn match_labels(&self, labels: &Labels) -> bool {
        self.values("label")
            .iter()
            .all(|wanted| has_label(labels, wanted))
            && self.any("label!", |unwanted| !has_label(labels, unwanted))
    }
}

/// Whether there are no values, or one passes.
pub fn any_of<T>(values: &[T], passes: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(passes)
}

/// Unix seconds with an optional fraction, a date, an RFC 3339 time, or a duration before now such as `1h30m`.
pub fn parse_time(text: &str) -> Option<SystemTime> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, "0"));
    if let (Ok(seconds), true) = (
        seconds.parse(),
        fraction.bytes().all(|byte| byte.is_ascii_digit()),
    ) {
        return UNIX_EPOCH.checked_add(Duration::new(
            seconds,
            format!("{fraction:0<9.9}").parse().ok()?,
        ));
    }
    if let Ok(time) = text.parse::<jiff::Timestamp>() {
        return time.try_into().ok();
    }
    if let Ok(civil) = text.parse::<jiff::civil::DateTime>() {
        return jiff::tz::Offset::UTC
            .to_timestamp(civil)
            .ok()?
            .try_into()
            .ok();
    }
    SystemTime::now().checked_sub(text.parse::<jiff::SignedDuration>().ok()?.try_into().ok()?)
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
