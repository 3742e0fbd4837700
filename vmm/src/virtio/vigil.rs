//! Waiting for what comes in quick succession. To sleep and be woken costs a thread more than most file requests do,
//! so one whose last wait was brief stays awake for the next, and gives way to anything else that wants the core.

use std::time::{Duration, Instant};

pub struct Vigil {
    /// The longest that it stays awake for nothing.
    window: Duration,
    was_brief: bool,
}

impl Vigil {
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            was_brief: false,
        }
    }

    /// `poll` waits for at most the time that it is given, and says whether there is anything. So does this.
    pub fn wait<E>(
        &mut self,
        patience: Option<Duration>,
        mut poll: impl FnMut(Option<Duration>) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let start = Instant::now();
        while self.was_brief && start.elapsed() < self.window {
            std::thread::yield_now();
            if poll(Some(Duration::ZERO))? {
                return Ok(true);
            }
        }
        let found = poll(patience.map(|patience| patience.saturating_sub(start.elapsed())))?;
        self.was_brief = found && start.elapsed() < self.window;
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long the one poll that found something was allowed to take.
    fn allowance(vigil: &mut Vigil) -> Option<Duration> {
        let mut given = None;
        let poll = |patience| {
            given = patience;
            Ok::<_, ()>(true)
        };
        assert_eq!(vigil.wait(None, poll), Ok(true));
        given
    }

    #[test]
    fn it_stays_awake_only_after_a_brief_wait() {
        let mut vigil = Vigil::new(Duration::from_hours(1));
        assert_eq!(allowance(&mut vigil), None);
        assert_eq!(allowance(&mut vigil), Some(Duration::ZERO));

        let mut sleeper = Vigil::new(Duration::ZERO);
        assert_eq!(allowance(&mut sleeper), None);
        assert_eq!(allowance(&mut sleeper), None);
    }

    #[test]
    fn it_goes_back_to_sleeping_when_nothing_comes() {
        let mut vigil = Vigil {
            window: Duration::from_millis(1),
            was_brief: true,
        };
        let only_in_sleep = |patience: Option<Duration>| Ok::<_, ()>(patience.is_none());
        assert_eq!(vigil.wait(None, only_in_sleep), Ok(true));
        assert_eq!(allowance(&mut vigil), None);
    }
}
