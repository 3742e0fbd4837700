//! Decides how the guest's clock is corrected. Nothing here reads or changes a clock, and all times are microseconds.
//!
//! The guest's *lead* is how far its clock is ahead of the host's. Files on mounts get the host's time, so with a
//! negative lead a file that was just written would be dated in the future.

/// The lead that is aimed for. It lasts through the 15 s between two exchanges at a drift of up to 333 ppm.
const TARGET_LEAD: i64 = 5_000;
/// The greatest lead that is slewed away, which at Linux's 500 ppm takes about an hour. A greater one means that someone
/// has set one of the two clocks.
const MAX_SLEWED_LEAD: i64 = 2_000_000;
/// Bounds that are this close together need no further reading.
const PRECISION: i64 = 2_000;

/// What is known of the lead: it is at least `min` and at most `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lead {
    pub min: i64,
    pub max: i64,
}

/// A change to the guest's clock, by an amount that is positive for forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Correction {
    /// The clock jumps.
    Step(i64),
    /// The clock runs slightly faster or slower until it has gained that much. It never goes back.
    Slew(i64),
}

/// How the clock got its present time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockState {
    /// From a one-way message, so it lags by that message's delay.
    Set,
    /// From an earlier exchange, so it is off by no more than its drift, unless the host has slept or been set.
    Synchronized,
}

impl Lead {
    /// The bounds from one reading: the `host`'s time was taken between the guest's times `asked` and `answered`.
    pub fn from_reading(asked: i64, host: i64, answered: i64) -> Self {
        Self {
            min: asked.saturating_sub(host),
            max: answered.saturating_sub(host),
        }
    }

    /// Narrows the bounds by a `later` reading. If the two contradict each other, a clock was set between them, and only
    /// the later one holds.
    pub fn narrowed(self, later: Self) -> Self {
        let (min, max) = (self.min.max(later.min), self.max.min(later.max));
        if min <= max { Self { min, max } } else { later }
    }

    pub fn is_precise(self) -> bool {
        self.max.saturating_sub(self.min) <= PRECISION
    }

    /// Returns the correction for this lead. It goes by the lower bound, so a delayed message can make the clock early
    /// but never late.
    pub fn correction(self, state: ClockState) -> Correction {
        let shortfall = TARGET_LEAD.saturating_sub(self.min);
        let is_behind = self.max < 0 || (state == ClockState::Set && shortfall > 0);
        if is_behind || self.min > MAX_SLEWED_LEAD {
            Correction::Step(shortfall)
        } else {
            // A lower bound below zero may show only that the host was busy, so it earns no more than the usual lead.
            Correction::Slew(shortfall.min(TARGET_LEAD))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::ClockState::{Set, Synchronized};
    use super::Correction::{Slew, Step};
    use super::*;

    /// What Linux can slew in the 15 s between two exchanges.
    const SLEW_PER_INTERVAL: i64 = 7_500;

    fn lead(min: i64, max: i64) -> Lead {
        Lead { min, max }
    }

    #[test]
    fn a_clock_that_is_ahead_is_slewed_toward_the_target() {
        assert_eq!(lead(3_000, 4_000).correction(Synchronized), Slew(2_000));
        for state in [Set, Synchronized] {
            assert_eq!(lead(185_000, 186_000).correction(state), Slew(-180_000));
        }
    }

    #[test]
    fn only_seconds_of_lead_are_stepped_back() {
        assert_eq!(
            lead(3_000_000, 3_001_000).correction(Synchronized),
            Step(-2_995_000)
        );
        assert_eq!(lead(5_000, 60_000_000).correction(Synchronized), Slew(0));
    }

    #[test]
    fn a_clock_that_is_behind_is_stepped_past_the_hosts() {
        assert_eq!(lead(-9_000, -8_000).correction(Synchronized), Step(14_000));
    }

    #[test]
    fn a_reading_that_proves_nothing_steps_only_a_clock_that_was_never_synchronized() {
        let vague = lead(-180_000, 40_000);
        assert_eq!(vague.correction(Set), Step(185_000));
        assert_eq!(vague.correction(Synchronized), Slew(TARGET_LEAD));
    }

    #[test]
    fn readings_narrow_the_bounds_unless_they_contradict_each_other() {
        assert_eq!(lead(-50, 10).narrowed(lead(5, 90)), lead(5, 10));
        assert_eq!(lead(-50, 10).narrowed(lead(70, 90)), lead(70, 90));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        /// The drift of up to 4.5 ms in an interval is 300 ppm.
        #[test]
        fn a_drifting_clock_stays_ahead_and_is_never_stepped_back(
            lag in 0..500_000_i64,
            drift in -4_500..=4_500_i64,
            delays in vec((prop_oneof![0..2_000_i64, 0..500_000_i64], 0..500_000_i64), 1..200),
        ) {
            let (mut actual, mut state) = (-lag, Set);
            for (question, answer) in delays {
                let measured = Lead::from_reading(actual, question, actual + question + answer);
                match measured.correction(state) {
                    Step(amount) => {
                        prop_assert!(state == Set && amount > 0);
                        actual += amount;
                    }
                    Slew(amount) => actual += amount.clamp(-SLEW_PER_INTERVAL, SLEW_PER_INTERVAL),
                }
                actual += drift;
                state = Synchronized;
                prop_assert!((0..MAX_SLEWED_LEAD).contains(&actual), "{actual}");
            }
        }
    }
}
