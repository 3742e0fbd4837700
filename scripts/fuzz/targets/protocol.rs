//! Fuzzes the frames and messages between host and guest. Decoding may fail but must not panic, so its results are
//! ignored, and a frame that was read must be written back as the same bytes.

#![no_main]

use std::io;

use bulkhead_protocol::frame::{self, DataReader, Frame, Kind};
use bulkhead_protocol::{Change, Exit, PathStatus, ProcessInfo, Reply, Request, Usage};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = io::copy(&mut DataReader::new(input), &mut io::sink());
    let mut rest = input;
    while let Ok(found) = frame::read(&mut rest) {
        let mut written = Vec::new();
        frame::write(&mut written, found.kind, &found.payload).expect("write what was read");
        assert!(input[..input.len() - rest.len()].ends_with(&written));
    }
    let message = Frame {
        kind: Kind::Message,
        payload: input.to_vec(),
    };
    let _ = message.message::<Request>();
    let _ = message.message::<Reply<Usage>>();
    let _ = message.message::<Reply<PathStatus>>();
    let _ = message.message::<ProcessInfo>();
    let _ = message.message::<Change>();
    let _ = message.message::<Exit>();
});
