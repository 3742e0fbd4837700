//! Sizes, durations and numbers of CPUs, as the settings and the labels write them. They are stored in that form too.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const NANO: f64 = 1e9;

/// Bytes, written in binary units as for `docker run -m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(pub u64);

/// A duration above zero, written like `90s` or `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TimeSpan(pub Duration);

/// A number of CPUs, in billionths of one, like Docker's `NanoCpus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Cpus(pub u64);

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .ok()
            .filter(|bytes| (1..1 << 60).contains(bytes));
        bytes
            .map(Self)
            .ok_or_else(|| Error::Invalid(format!("{text:?} is not a size such as 512m or 4GiB")))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let power = (self.0.trailing_zeros() / 10).min(4);
        write!(
            formatter,
            "{}{}",
            self.0 >> (10 * power),
            ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
        )
    }
}

impl FromStr for TimeSpan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let century = Duration::from_hours(100 * 365 * 24);
        let span = text
            .parse::<jiff::SignedDuration>()
            .ok()
            .and_then(|span| Duration::try_from(span).ok());
        let span = span.filter(|span| !span.is_zero() && *span < century);
        span.map(Self).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not a duration such as 90s, 10m or 1h30m"
            ))
        })
    }
}

impl fmt::Display for TimeSpan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let span = jiff::SignedDuration::try_from(self.0).unwrap_or_default();
        formatter.write_str(&format!("{span:#}").replace(' ', ""))
    }
}

macro_rules! stored_as_text {
    ($($unit:ty),*) => {$(
        impl TryFrom<String> for $unit {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }

        impl From<$unit> for String {
            fn from(value: $unit) -> Self {
                value.to_string()
            }
        }
    )*};
}
stored_as_text!(Size, TimeSpan);

impl Cpus {
    /// The number of whole CPUs that hold this share.
    pub fn rounded_up(self) -> u64 {
        self.0.div_ceil(1_000_000_000)
    }
}

impl TryFrom<f64> for Cpus {
    type Error = Error;

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the range is checked"
    )]
    fn try_from(count: f64) -> Result<Self> {
        let cpus = (0.01..=4096.0)
            .contains(&count)
            .then(|| Self((count * NANO).round() as u64));
        cpus.ok_or_else(|| Error::Invalid(format!("{count} is not a number of CPUs from 0.01 up")))
    }
}

impl From<Cpus> for f64 {
    fn from(cpus: Cpus) -> Self {
        cpus.0 as f64 / NANO
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        f64::from(*self).fmt(formatter)
    }
}

/// Returns "; did you mean WORD?" with the known word that is most like `unknown`, to end a message with.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let unknown = unknown.to_lowercase().replace('_', "-");
    let likeness = |word: &&str| {
        strsim::normalized_damerau_levenshtein(&unknown, word)
            + strsim::jaro_winkler(&unknown, word)
    };
    let nearest = known
        .into_iter()
        .max_by(|first, second| likeness(first).total_cmp(&likeness(second)));
    nearest.map_or_else(String::new, |word| format!("; did you mean {word}?"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_read_is_stored_exactly(text in "-?[0-9]{0,7}(\\.[0-9]{1,3})? ?(|ms|s|m|h|g|KiB|é)([0-9]{1,2}s)?") {
            if let Ok(size) = text.parse::<Size>() {
                prop_assert_eq!(size.to_string().parse(), Ok(size));
            }
            if let Ok(span) = text.parse::<TimeSpan>() {
                prop_assert_eq!(span.to_string().parse(), Ok(span));
            }
        }
    }
}
