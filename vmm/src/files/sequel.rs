//! The guest keeps no attributes, so in each walk of a path it asks for those that a lookup has just given it. The
//! device repeats them, which spares over a quarter of all requests the trip to the file server.

use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::wire::opcode::{GETATTR, LOOKUP};
use super::wire::{Entry, ReplyHeader, RequestHeader};

/// The question belongs to the lookup's own system call, unless that was an open with `O_PATH`. This bounds how old
/// an answer can be even then.
const FRESH: Duration = Duration::from_millis(1);

/// What the latest lookup found. It is good for the very next request only.
pub struct Sequel {
    thread: u32,
    entry: Entry,
    since: Instant,
}

impl Sequel {
    pub fn of(request: &RequestHeader, reply: &[u8]) -> Option<Self> {
        let body = reply
            .get(size_of::<ReplyHeader>()..)
            .filter(|_| request.opcode == LOOKUP)?;
        Some(Self {
            thread: request.thread,
            entry: Entry::read_from_bytes(body).ok()?,
            since: Instant::now(),
        })
    }

    /// The whole reply, if `request` is that question.
    pub fn answer(self, request: &RequestHeader) -> Option<Vec<u8>> {
        if (request.opcode, request.node, request.thread) != (GETATTR, self.entry.node, self.thread)
            || self.since.elapsed() > FRESH
        {
            return None;
        }
        let body = self.entry.attributes.with_no_timeout();
        let length = (size_of::<ReplyHeader>() + body.len()).try_into().ok()?;
        Some(
            [
                ReplyHeader {
                    length,
                    error: 0,
                    unique: request.unique,
                }
                .as_bytes(),
                &body,
            ]
            .concat(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::opcode::OPEN;
    use super::*;

    #[test]
    fn only_the_same_threads_prompt_question_about_that_file_is_answered() {
        let request = |opcode, node, thread| {
            let mut header = RequestHeader::default();
            (header.opcode, header.node, header.thread) = (opcode, node, thread);
            header
        };
        let mut entry = Entry {
            node: 7,
            ..Entry::default()
        };
        entry.attributes.size = 99;
        let reply = [ReplyHeader::default().as_bytes(), entry.as_bytes()].concat();
        let answer = |next, since| {
            Sequel {
                since,
                ..Sequel::of(&request(LOOKUP, 1, 5), &reply).unwrap()
            }
            .answer(&next)
        };
        let (prompt, late) = (
            Instant::now() + Duration::from_hours(1),
            Instant::now() - 2 * FRESH,
        );
        assert!(
            answer(request(GETATTR, 7, 5), prompt)
                .unwrap()
                .ends_with(entry.attributes.as_bytes())
        );
        for (next, since) in [
            (request(GETATTR, 7, 5), late),
            (request(GETATTR, 8, 5), prompt),
            (request(GETATTR, 7, 6), prompt),
            (request(OPEN, 7, 5), prompt),
        ] {
            assert_eq!(answer(next, since), None);
        }
        assert!(Sequel::of(&request(LOOKUP, 1, 5), ReplyHeader::default().as_bytes()).is_none());
    }
}
