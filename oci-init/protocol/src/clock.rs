//! The exchange by which init learns how far its wall clock is from the host's.
//!
//! After the reply to [`Request::SyncClock`](crate::Request::SyncClock), init sends an empty data frame for each reading
//! that it wants, and the host answers each with its time as a message. Init asks, and not the host, because it then
//! knows that the host's clock was read between two readings of its own. An end frame and a second reply follow.

use std::io::{self, Read, Write};
use std::time::SystemTime;

use crate::frame::{self, Kind};

/// The most readings that init may ask for in one exchange.
pub const MAX_READINGS: usize = 6;

/// Init's side: asks for the host's time, and waits for it.
pub fn ask(mut host: impl Read + Write) -> io::Result<SystemTime> {
    frame::write(&mut host, Kind::Data, &[])?;
    frame::receive(host)
}

/// The host's side: tells init the time whenever it asks, up to its end frame.
pub fn answer(mut init: impl Read + Write) -> io::Result<()> {
    let mut readings = 0;
    loop {
        match frame::read(&mut init)?.kind {
            Kind::Data if readings < MAX_READINGS => frame::send(&mut init, &SystemTime::now())?,
            Kind::End => return Ok(()),
            kind => {
                let message = format!("unexpected {kind:?} after {readings} readings of the clock");
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
        }
        readings += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::thread;

    use super::*;

    #[test]
    fn the_hosts_clock_is_read_between_the_question_and_the_answer() {
        let (init, host) = UnixStream::pair().unwrap();
        let host = thread::spawn(move || answer(host));
        let before = SystemTime::now();
        let told = ask(&init).unwrap();
        assert!((before..=SystemTime::now()).contains(&told));
        frame::write(&init, Kind::End, &[]).unwrap();
        host.join().unwrap().unwrap();
    }

    #[test]
    fn a_guest_that_keeps_asking_is_cut_off() {
        let (init, host) = UnixStream::pair().unwrap();
        let host = thread::spawn(move || answer(host));
        let answers = std::iter::from_fn(|| ask(&init).ok()).count();
        assert_eq!(answers, MAX_READINGS);
        assert!(host.join().unwrap().is_err());
    }
}
