//! Adopts runners of several ages, each played by a thread that listens in a directory of the test's own.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};

use bulkhead_protocol::frame;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::directory::SOCKET_NAME;
use super::*;
use crate::runner::handshake::{answer_hello, receive_request};
use crate::runner::protocol::{Hello, OPENING_BYTE, PROTOCOL_VERSION};

struct Adopted {
    runner: Runner,
    _watch: Watch,
    directory: TempDir,
}

/// Adopts a runner that has not accepted a connection yet, as one that is stopped, and returns its listener too.
async fn adopt_stopped() -> (Adopted, UnixListener) {
    let directory = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(directory.path().join(SOCKET_NAME)).unwrap();
    let adoption = Runner::adopt(directory.path(), std::process::id());
    let (runner, _watch) = adoption.await.unwrap();
    let adopted = Adopted {
        runner,
        _watch,
        directory,
    };
    (adopted, listener)
}

fn serve(listener: UnixListener, handle: fn(&UnixStream)) {
    std::thread::spawn(move || {
        for daemon in listener.incoming() {
            handle(&daemon.unwrap());
        }
    });
}

async fn adopt(handle: fn(&UnixStream)) -> Adopted {
    let (adopted, listener) = adopt_stopped().await;
    serve(listener, handle);
    adopted
}

fn receive_json(daemon: &UnixStream) -> Value {
    assert_eq!(descriptors::receive(daemon).unwrap().0, 1);
    frame::receive(daemon).unwrap()
}

/// Answers as a runner of version 1 does. It hangs up on `Connect` as if its VM had ended.
fn released_runner(daemon: &UnixStream) {
    let reply = match receive_json(daemon).as_str() {
        Some("Watch") => return,
        Some("Pause" | "Connect") => json!({"Ok": null}),
        _ => json!({"Err": {
            "kind": "Other",
            "message": "this runner speaks version 1, and cannot read this request of version 1: unknown variant",
        }}),
    };
    frame::send(daemon, &reply).unwrap();
}

/// Answers with the code of today's runner, as far as that needs no VM.
fn current_runner(daemon: &UnixStream) {
    match receive_request(daemon) {
        Ok((Request::Hello(theirs), _)) => {
            assert_eq!(theirs, Hello::current());
            answer_hello(daemon, &theirs).unwrap();
        }
        Ok((Request::ConsoleTail, _)) => {
            frame::send(daemon, &Reply::Ok("soft\x1b lockup")).unwrap();
        }
        _ => {}
    }
}

/// Answers with an ability and a field that nobody knows yet, and without most of today's abilities.
fn future_runner(daemon: &UnixStream) {
    if receive_json(daemon).get("Hello").is_some() {
        let hello = json!({"version": 9, "abilities": ["Lifecycle", "Fork"], "more": true});
        frame::send(daemon, &json!({"Ok": hello})).unwrap();
    }
}

#[tokio::test]
async fn a_released_runner_is_version_1_with_the_released_abilities() {
    let Adopted { runner, .. } = &adopt(released_runner).await;
    assert_eq!(runner.version().await, Ok(1));
    for ability in Hello::current().abilities {
        let is_new = !Ability::VERSION_1.contains(&ability);
        assert_eq!(runner.require(ability).await.is_err(), is_new, "{ability}");
    }
    assert_eq!(runner.set_paused(true).await, Ok(()));
}

#[tokio::test]
async fn a_new_request_of_a_released_runner_names_the_feature_and_the_remedy() {
    let Adopted { runner, .. } = &adopt(released_runner).await;
    let message = runner.console_tail().await.unwrap_err().message;
    assert!(
        message.contains("does not support reading the guest's console; restart the container")
    );
    let timeout = runner.guest_timed_out().await;
    assert_eq!(timeout.message, "the guest did not answer");
}

#[tokio::test]
async fn a_current_runner_states_its_version_and_serves_a_new_request() {
    let Adopted { runner, .. } = &adopt(current_runner).await;
    assert_eq!(runner.version().await, Ok(PROTOCOL_VERSION));
    assert_eq!(
        runner.guest_timed_out().await.message,
        "the guest did not answer; the console ended with:\nsoft lockup"
    );
}

#[tokio::test]
async fn unknown_abilities_are_tolerated_and_requests_of_init_are_checked() {
    let Adopted { runner, .. } = &adopt(future_runner).await;
    assert_eq!(runner.version().await, Ok(9));
    assert_eq!(runner.require(Ability::Lifecycle).await, Ok(()));
    let refusal = runner.call_init::<()>(&InitRequest::Export).await.err();
    assert!(refusal.unwrap().message.contains("support copying files"));
}

#[tokio::test]
async fn a_stopped_runner_is_adopted_and_answers_once_it_continues() {
    let (adopted, listener) = adopt_stopped().await;
    assert_eq!(adopted.runner.require(Ability::Lifecycle).await, Ok(()));
    serve(listener, current_runner);
    assert_eq!(adopted.runner.version().await, Ok(PROTOCOL_VERSION));
}

#[tokio::test]
async fn a_broken_connection_to_init_fails_with_the_cause_in_the_log() {
    let Adopted {
        runner, directory, ..
    } = &adopt(released_runner).await;
    let failure = async || runner.call_init::<()>(&InitRequest::Export).await.err();
    assert_eq!(
        failure().await.unwrap().message,
        "the VM ended unexpectedly"
    );
    let log = "2026-01-01T00:00:00.0Z FATAL runner: the guest panicked\n\tKernel panic\n";
    fs::write(directory.path().join(logging::FILE_NAME), log).unwrap();
    assert_eq!(
        failure().await.unwrap().message,
        "the guest panicked\nKernel panic"
    );
}

#[test]
fn a_runner_refuses_an_unknown_request_and_says_what_to_do() {
    let (daemon, runner) = UnixStream::pair().unwrap();
    descriptors::send(&daemon, OPENING_BYTE, &[]).unwrap();
    frame::send(&daemon, &json!({"Teleport": 2})).unwrap();
    assert!(receive_request(&runner).is_err());
    let reply: Reply<()> = frame::receive(&daemon).unwrap();
    let message = reply.unwrap_err().message;
    assert!(message.contains("restart the container") && message.contains("`Teleport`"));
}
