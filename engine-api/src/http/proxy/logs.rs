//! Follows a container's log through restarts of the daemon. The daemon is asked for timestamps, by which the log is taken up
//! again with no line lost or repeated.

use http_body_util::BodyExt;
use hyper::Response;
use hyper::header::CONTENT_TYPE;
use hyper::http::request::Parts;
use jiff::Timestamp;

use super::{Daemon, ask_again, param, resumable};
use crate::error::{Context, Result};
use crate::http::framing::{HEADER_LENGTH, RAW_STREAM};
use crate::http::request::is_on;
use crate::http::response::Body;

/// Whether a request follows the log, and is for lines without timestamps. A tail may start among lines that have one
/// time, so it gives no place to go on from.
pub fn can_resume(head: &Parts) -> bool {
    let flag = |key| param(head, key).is_some_and(|value| is_on(&value));
    let has_tail = param(head, "tail").is_some_and(|lines| lines.parse::<u64>().is_ok());
    flag("follow") && !flag("timestamps") && !has_tail
}

/// Returns `head` with these parameters in place of those that have their names.
fn with_params(head: &Parts, params: &[(&str, &str)]) -> Result<Parts> {
    let given = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given.filter(|(key, _)| params.iter().all(|(name, _)| name != key)))
        .extend_pairs(params)
        .finish();
    let mut changed = head.clone();
    changed.uri = format!("{}?{query}", head.uri.path())
        .parse()
        .context("word the request")?;
    Ok(changed)
}

fn from_time(head: &Parts, time: Timestamp) -> Result<Parts> {
    let since = format!("{}.{:09}", time.as_second(), time.subsec_nanosecond());
    with_params(head, &[("since", &since)])
}

/// How far a multiplexed log has been passed on.
#[derive(Default)]
struct Position {
    /// The time of the last line, and how many lines have had that time.
    last: Option<(Timestamp, usize)>,
    /// How many lines of that time the current answer has yet to repeat.
    repeats: usize,
    /// The start of a frame.
    partial: Vec<u8>,
}

impl Position {
    /// Returns the new frames among those that `bytes` completes, without their timestamps.
    fn advance(&mut self, bytes: &[u8]) -> Vec<u8> {
        let input = [&std::mem::take(&mut self.partial), bytes].concat();
        let (mut rest, mut output) = (&input[..], Vec::new());
        while let Some(([stream, _, _, _, length @ ..], after)) =
            rest.split_first_chunk::<HEADER_LENGTH>()
            && let Some((frame, after)) =
                after.split_at_checked(u32::from_be_bytes(*length) as usize)
        {
            rest = after;
            let mut parts = frame.splitn(2, |byte| *byte == b' ');
            let time = parts
                .next()
                .and_then(|stamp| str::from_utf8(stamp).ok()?.parse().ok());
            let line = parts.next().unwrap_or_default();
            match &mut self.last {
                Some((last, _)) if Some(*last) == time && self.repeats > 0 => {
                    self.repeats -= 1;
                    continue;
                }
                Some((last, count)) if Some(*last) == time => *count += 1,
                last => (*last, self.repeats) = (time.map(|time| (time, 1)), 0),
            }
            output.extend([*stream, 0, 0, 0]);
            output.extend(u32::try_from(line.len()).unwrap_or(u32::MAX).to_be_bytes());
            output.extend(line);
        }
        self.partial = rest.to_vec();
        output
    }

    /// Readies for a new answer, and returns the time that it is to start from.
    fn rewind(&mut self) -> Option<Timestamp> {
        self.partial.clear();
        let (time, count) = self.last?;
        self.repeats = count;
        Some(time)
    }
}

/// Answers a request that [`can_resume`].
pub async fn follow(daemon: Daemon, given: Parts) -> Result<Response<Body>> {
    let mut head = with_params(&given, &[("timestamps", "1")])?;
    let mut first = daemon.ask(&head).await;
    // A terminal's output has no frames to find timestamps by. It goes on from when its last bytes came.
    let is_raw = first
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind == RAW_STREAM);
    if is_raw {
        head = given;
        first = daemon.ask(&head).await;
    }
    Ok(resumable(first, async move |mut body, sink| {
        let (mut position, mut last_read) = (Position::default(), None);
        while let Some(frame) = body.frame().await {
            match frame.map(|frame| frame.into_data().unwrap_or_default()) {
                Ok(bytes) if is_raw => {
                    last_read = Some(Timestamp::now());
                    sink.send(bytes).await;
                }
                Ok(bytes) => sink.send(position.advance(&bytes)).await,
                Err(_) => {
                    if let Some(time) = last_read.or(position.rewind()) {
                        head = from_time(&head, time)?;
                    }
                    body = ask_again(&daemon, &head).await?;
                }
            }
        }
        Ok(())
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame(text: &str) -> Vec<u8> {
        [
            &[1, 0, 0, 0, 0, 0, 0, text.len().try_into().unwrap()],
            text.as_bytes(),
        ]
        .concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_log_that_breaks_off_anywhere_is_passed_on_once(cuts in prop::collection::vec(0..200_usize, 0..4)) {
            let lines = [(1, "a b\n"), (2, "c\n"), (2, "c\n"), (2, "d"), (3, "\n")];
            let answer = |since: Option<Timestamp>| -> Vec<u8> {
                let stamped = lines.map(|(second, line)| (Timestamp::from_second(second).unwrap(), line));
                let wanted = stamped.iter().filter(|(time, _)| Some(*time) >= since);
                wanted.flat_map(|(time, line)| frame(&format!("{time:.9} {line}"))).collect()
            };
            let (mut position, mut output) = (Position::default(), Vec::new());
            for cut in cuts.into_iter().chain([usize::MAX]) {
                let bytes = answer(position.rewind());
                bytes[..cut.min(bytes.len())].chunks(7).for_each(|piece| output.extend(position.advance(piece)));
            }
            prop_assert_eq!(output, lines.map(|(_, line)| frame(line)).concat());
        }
    }
}
