//! A cache of one lookup's attributes, which the virtio-fs device keeps in the runner.
//!
//! The guest may cache no attributes, so in each walk of a path it sends `FUSE_GETATTR` for those that `FUSE_LOOKUP`
//! has just given it. The device repeats them, which spares over a quarter of all requests the trip to the file server.

use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::wire::{AttrOut, EntryOut, FUSE_GETATTR, FUSE_LOOKUP, InHeader, OutHeader};

/// How old the attributes may be. The `FUSE_GETATTR` normally belongs to the same system call as the lookup, but after
/// an open with `O_PATH` it can come at any later time.
const MAX_AGE: Duration = Duration::from_millis(1);

/// What the latest lookup found. It is valid only for the very next request.
pub struct LookupAttrCache {
    /// The guest's thread that made the lookup.
    pid: u32,
    entry: EntryOut,
    since: Instant,
}

impl LookupAttrCache {
    /// Keeps the file server's `reply` to `request`, if that was a lookup and succeeded.
    pub fn from_reply(request: &InHeader, reply: &[u8]) -> Option<Self> {
        if request.opcode != FUSE_LOOKUP {
            return None;
        }
        let body = reply.get(size_of::<OutHeader>()..)?;
        Some(Self {
            pid: request.pid,
            entry: EntryOut::read_from_bytes(body).ok()?,
            since: Instant::now(),
        })
    }

    /// Returns the whole reply to `request`, if that is the same thread's prompt `FUSE_GETATTR` for the same file.
    pub fn reply_to(self, request: &InHeader) -> Option<Vec<u8>> {
        let is_hit = request.opcode == FUSE_GETATTR
            && request.nodeid == self.entry.nodeid
            && request.pid == self.pid
            && self.since.elapsed() <= MAX_AGE;
        if !is_hit {
            return None;
        }
        let body = AttrOut::uncached(self.entry.attr);
        let header = OutHeader::success(request.unique, body.as_bytes());
        Some([header.as_bytes(), body.as_bytes()].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::FUSE_OPEN;
    use super::*;

    #[test]
    fn only_the_same_threads_prompt_question_about_that_file_is_answered() {
        let request = |opcode, nodeid, pid| InHeader {
            opcode,
            nodeid,
            pid,
            ..InHeader::default()
        };
        let mut entry = EntryOut {
            nodeid: 7,
            ..EntryOut::default()
        };
        entry.attr.size = 99;
        let reply = [OutHeader::default().as_bytes(), entry.as_bytes()].concat();
        let answer = |next, since| {
            LookupAttrCache {
                since,
                ..LookupAttrCache::from_reply(&request(FUSE_LOOKUP, 1, 5), &reply).unwrap()
            }
            .reply_to(&next)
        };
        let prompt = Instant::now() + Duration::from_hours(1);
        let late = Instant::now() - 2 * MAX_AGE;
        assert!(
            answer(request(FUSE_GETATTR, 7, 5), prompt)
                .unwrap()
                .ends_with(entry.attr.as_bytes())
        );
        for (next, since) in [
            (request(FUSE_GETATTR, 7, 5), late),
            (request(FUSE_GETATTR, 8, 5), prompt),
            (request(FUSE_GETATTR, 7, 6), prompt),
            (request(FUSE_OPEN, 7, 5), prompt),
        ] {
            assert_eq!(answer(next, since), None);
        }
        assert!(
            LookupAttrCache::from_reply(
                &request(FUSE_LOOKUP, 1, 5),
                OutHeader::default().as_bytes()
            )
            .is_none()
        );
    }
}
