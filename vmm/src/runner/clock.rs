//! The runner's part in keeping its guest's wall clock with the host's. Init measures and corrects; the runner says
//! when, and tells the time.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use bulkhead_protocol::{Reply, Request, Slot, clock, frame};

use super::guest::Guest;
use crate::machine::GUEST_TIMEOUT;

/// The wall clock of one guest.
#[derive(Default)]
pub struct GuestClock {
    /// Whether init has turned out not to know [`Request::SyncClock`]. One in a checkpoint can be older than its runner.
    has_older_init: AtomicBool,
}

impl GuestClock {
    /// Has the init of `guest` correct its clock, and returns once it has.
    pub fn synchronize(&self, guest: &Arc<Guest>) -> Reply<()> {
        if !self.has_older_init.load(Ordering::SeqCst) {
            let (init, device_end) = UnixStream::pair()?;
            guest.connect(Slot::FIRST, device_end)?;
            match exchange(&init).map_err(|error| guest.explain(&error))? {
                Some(reply) => return reply,
                None => self.has_older_init.store(true, Ordering::SeqCst),
            }
        }
        guest.call(Slot::FIRST, &Request::SetClock(SystemTime::now()))
    }

    /// Does as [`synchronize`](Self::synchronize), for a caller that goes on either way.
    pub fn synchronize_or_log(&self, guest: &Arc<Guest>) {
        // This fails whenever the VM ends meanwhile.
        if let Err(failure) = self.synchronize(guest) {
            tracing::debug!("correct the guest's clock: {failure}");
        }
    }
}

/// Carries out a `SyncClock` request, and returns its result. It is `None` if init hung up without a reply, as it does
/// after a request that it does not know.
fn exchange(init: &UnixStream) -> io::Result<Option<Reply<()>>> {
    init.set_read_timeout(Some(GUEST_TIMEOUT))?;
    frame::send(init, &Request::SyncClock)?;
    match frame::receive::<Reply<()>>(init) {
        Ok(Ok(())) => clock::answer(init)?,
        Ok(refusal) => return Ok(Some(refusal)),
        Err(error) if crate::is_disconnect(&error) => return Ok(None),
        Err(error) => return Err(error),
    }
    frame::receive(init).map(Some)
}

#[cfg(test)]
mod tests {
    use bulkhead_protocol::frame::Kind;

    use super::*;

    /// Runs an exchange with an init that reads the request, does as `serve` does, and hangs up.
    fn exchange_with(serve: fn(&UnixStream)) -> io::Result<Option<Reply<()>>> {
        let (ours, theirs) = UnixStream::pair()?;
        std::thread::spawn(move || {
            frame::read(&theirs).unwrap();
            serve(&theirs);
        });
        exchange(&ours)
    }

    #[test]
    fn an_init_that_hangs_up_at_once_is_taken_for_an_older_one() {
        assert_eq!(exchange_with(|_| {}).unwrap(), None);
    }

    #[test]
    fn an_init_that_hangs_up_after_accepting_is_not() {
        assert!(exchange_with(|host| frame::send(host, &Reply::Ok(())).unwrap()).is_err());
    }

    #[test]
    fn the_second_reply_is_the_result() {
        let result = exchange_with(|host| {
            frame::send(host, &Reply::Ok(())).unwrap();
            clock::ask(host).unwrap();
            frame::write(host, Kind::End, &[]).unwrap();
            frame::send(host, &Reply::Ok(())).unwrap();
        });
        assert_eq!(result.unwrap(), Some(Ok(())));
    }
}
