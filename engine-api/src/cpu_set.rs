//! A set of CPUs, as `--cpuset-cpus` and Linux's `cpuset.cpus` write it: `0-2,4`.

use std::collections::BTreeSet;
use std::fmt;

/// The most CPUs that `sched_setaffinity` is told of.
const MAX_CPUS: usize = rustix::thread::CpuSet::MAX_CPU;

/// CPUs by their numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuSet(pub BTreeSet<usize>);

impl CpuSet {
    /// Returns `None` for malformed text, and the empty set for empty text.
    pub fn parse(text: &str) -> Option<Self> {
        let mut cpus = BTreeSet::new();
        for range in text.split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = first.parse::<usize>().ok()?..=last.parse().ok()?;
            if range.is_empty() || *range.end() >= MAX_CPUS {
                return None;
            }
            cpus.extend(range);
        }
        Some(Self(cpus))
    }

    /// Returns the CPUs that this process may run on.
    pub fn of_this_process() -> rustix::io::Result<Self> {
        let allowed = rustix::thread::sched_getaffinity(None)?;
        Ok(Self(
            (0..MAX_CPUS).filter(|cpu| allowed.is_set(*cpu)).collect(),
        ))
    }

    /// Returns the set that stands for these of the host's CPUs in a guest that has `count`: the same numbers if it has
    /// them all, and otherwise as many from its first on.
    pub fn in_guest(&self, count: usize) -> Self {
        match self.0.last() {
            Some(last) if *last >= count => Self((0..self.0.len().min(count)).collect()),
            _ => self.clone(),
        }
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let cpus = Vec::from_iter(&self.0);
        let show = |run: &[&usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let runs = cpus.chunk_by(|one, next| **one + 1 == **next);
        formatter.write_str(&Vec::from_iter(runs.map(show)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_guest_keeps_the_hosts_numbers_only_if_it_has_them_all() {
        let in_guest = |text, count| CpuSet::parse(text).unwrap().in_guest(count).to_string();
        assert_eq!(in_guest("1,3-4", 8), "1,3-4");
        assert_eq!(in_guest("12,40-41", 8), "0-2");
        assert_eq!(in_guest("0-63", 8), "0-7");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_set_reads_back_as_it_is_shown(text in "([0-9]{0,4}(-[0-9]{0,4})?,){0,4}") {
            if let Some(set) = CpuSet::parse(&text) {
                prop_assert_eq!(CpuSet::parse(&set.to_string()), Some(set));
            }
        }
    }
}
