//! Adaptive busy-polling for a device's worker thread.
//!
//! Sleeping and being woken costs a thread more than most file requests do. So a thread whose last wait was short polls
//! for the next event without sleeping, and yields to anything else that wants the core.

use std::time::{Duration, Instant};

/// Decides, from the length of the last wait, whether to spin before blocking.
pub struct BusyPoll {
    /// How long to spin at most. A wait that ends sooner counts as short.
    window: Duration,
    last_wait_was_short: bool,
}

impl BusyPoll {
    /// Creates a poller that spins for at most `window`. With zero it always blocks.
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            last_wait_was_short: false,
        }
    }

    /// Waits for an event for at most `timeout`, and returns whether there was one. `poll` does the same by blocking.
    pub fn wait<E>(
        &mut self,
        timeout: Option<Duration>,
        mut poll: impl FnMut(Option<Duration>) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let start = Instant::now();
        while self.last_wait_was_short && start.elapsed() < self.window {
            std::thread::yield_now();
            if poll(Some(Duration::ZERO))? {
                return Ok(true);
            }
        }
        let found = poll(timeout.map(|timeout| timeout.saturating_sub(start.elapsed())))?;
        self.last_wait_was_short = found && start.elapsed() < self.window;
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits for an event that is already there, and returns the timeout that `poll` was given.
    fn poll_timeout(busy_poll: &mut BusyPoll) -> Option<Duration> {
        let mut given = None;
        let poll = |timeout| {
            given = timeout;
            Ok::<_, ()>(true)
        };
        assert_eq!(busy_poll.wait(None, poll), Ok(true));
        given
    }

    #[test]
    fn it_stays_awake_only_after_a_brief_wait() {
        let mut busy_poll = BusyPoll::new(Duration::from_hours(1));
        assert_eq!(poll_timeout(&mut busy_poll), None);
        assert_eq!(poll_timeout(&mut busy_poll), Some(Duration::ZERO));

        let mut sleeper = BusyPoll::new(Duration::ZERO);
        assert_eq!(poll_timeout(&mut sleeper), None);
        assert_eq!(poll_timeout(&mut sleeper), None);
    }

    #[test]
    fn it_goes_back_to_sleeping_when_nothing_comes() {
        let mut busy_poll = BusyPoll {
            window: Duration::from_millis(1),
            last_wait_was_short: true,
        };
        let only_in_sleep = |timeout: Option<Duration>| Ok::<_, ()>(timeout.is_none());
        assert_eq!(busy_poll.wait(None, only_in_sleep), Ok(true));
        assert_eq!(poll_timeout(&mut busy_poll), None);
    }
}
