//! Checks that today's types still speak the last release's protocols.
//!
//! A runner and its guest's init outlive an upgrade, so a new daemon exchanges messages with old ones.
//! `released.json` has every request, reply and journal entry in the release's encoding. Each must decode, and encode
//! again with nothing lost or renamed. Keys may be added, since the release ignores those that it does not know.

use std::time::Duration;

use bulkhead_protocol::{self as init, Reply, frame};
use bulkhead_vmm::{runner, task};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Lists of messages, by the name of their kind.
const MESSAGES: &str = include_str!("released.json");

/// Whether `today` has all that `released` has, under the same keys.
fn contains(today: &Value, released: &Value) -> bool {
    match (today, released) {
        (Value::Object(today), Value::Object(released)) => released
            .iter()
            .all(|(key, old)| today.get(key).is_some_and(|new| contains(new, old))),
        (Value::Array(today), Value::Array(released)) => {
            today.len() == released.len()
                && std::iter::zip(today, released).all(|(new, old)| contains(new, old))
        }
        _ => today == released,
    }
}

/// Decodes each message of this kind as a `T`, and asserts that encoding it gives the message back.
fn assert_round_trips<T: Serialize + DeserializeOwned>(kind: &str) {
    let all: Value = serde_json::from_str(MESSAGES).expect("released.json is JSON");
    let messages = all[kind].as_array().expect("released.json has this kind");
    for released in messages {
        let decoded: T = serde_json::from_str(&released.to_string())
            .unwrap_or_else(|error| panic!("this {kind} does not decode: {error}\n{released}"));
        let today = serde_json::to_value(decoded).expect("what was decoded encodes");
        assert!(
            contains(&today, released),
            "this {kind} has changed\nreleased: {released}\ntoday:    {today}"
        );
    }
}

#[test]
fn requests_to_a_runner_keep_their_released_encoding() {
    assert_round_trips::<runner::protocol::Request>("runner request");
}

#[test]
fn requests_to_init_keep_their_released_encoding() {
    assert_round_trips::<init::Request>("init request");
}

#[test]
fn replies_keep_their_released_encoding() {
    assert_round_trips::<Reply<()>>("empty reply");
    assert_round_trips::<Reply<u64>>("reply to Output");
    assert_round_trips::<Reply<Option<Duration>>>("reply to Quiet");
    assert_round_trips::<Reply<bulkhead_vmm::disk::BuildId>>("reply to Checkpoint");
    assert_round_trips::<Reply<init::Usage>>("reply to Usage");
    assert_round_trips::<Reply<init::PathStatus>>("reply to StatPath");
    assert_round_trips::<init::ProcessInfo>("item of Processes");
    assert_round_trips::<init::Change>("item of Changes");
    assert_round_trips::<init::Exit>("exit");
}

#[test]
fn journal_entries_keep_their_released_encoding() {
    assert_round_trips::<task::JournalEntry>("journal entry");
}

#[test]
fn a_message_keeps_its_released_frame() {
    // The kind 3, a big-endian length of 4, and the JSON.
    let released = b"\x03\x00\x00\x00\x04true";
    assert!(frame::receive::<bool>(&released[..]).unwrap());
    let mut today = Vec::new();
    frame::send(&mut today, &true).unwrap();
    assert_eq!(today, released);
}
