//! Measures the frequency of the host's TSC. A guest under QEMU reads that counter, and cannot calibrate it against
//! emulated timers.

use std::time::{Duration, Instant};

/// How long the counter is watched.
const CALIBRATION_TIME: Duration = Duration::from_millis(20);

/// Returns the frequency in kHz. It blocks for a moment.
pub fn measure_khz() -> u64 {
    let start = TscReading::take();
    std::thread::sleep(CALIBRATION_TIME);
    let end = TscReading::take();
    let ticks = u128::from(end.ticks.wrapping_sub(start.ticks));
    let khz = ticks * 1_000_000 / (end.time - start.time).as_nanos().max(1);
    khz.try_into().unwrap_or(u64::MAX)
}

/// The host's TSC and its clock at one moment.
struct TscReading {
    ticks: u64,
    time: Instant,
    /// The ticks that passed while the clock was read.
    uncertainty: u64,
}

impl TscReading {
    /// Returns the most precise of several readings, which is one that was not preempted.
    fn take() -> Self {
        const READINGS: usize = 16;
        let mut best = Self::take_once();
        for _ in 1..READINGS {
            best = std::cmp::min_by_key(best, Self::take_once(), |reading| reading.uncertainty);
        }
        best
    }

    fn take_once() -> Self {
        // SAFETY: every x86-64 CPU has RDTSC.
        let read_tsc = || unsafe { std::arch::x86_64::_rdtsc() };
        let ticks = read_tsc();
        let time = Instant::now();
        Self {
            ticks,
            time,
            uncertainty: read_tsc().wrapping_sub(ticks),
        }
    }
}
