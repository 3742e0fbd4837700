//! Fuzzes the receiver of BuildKit's file protocol. The input is a series of packets, each after its length. No entry
//! may lie outside the tree, and no byte outside the range that was set aside for the requested files.

#![no_main]

use bulkhead_filesync::{Event, Packet, Receiver};
use prost::Message;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    let mut receiver = Receiver::default();
    let mut end = 0_u64;
    while let Ok(packet) = Packet::decode_length_delimited(&mut rest) {
        match receiver.accept(packet) {
            Ok(Some(Event::Entry { entry, .. })) => {
                let cleaned = bulkhead_tar::rooted(&entry.path);
                assert_eq!(cleaned.as_os_str(), entry.path.as_os_str());
                if let Some(new_end) = end.checked_add(entry.size) {
                    receiver.request(end);
                    end = new_end;
                }
            }
            Ok(Some(Event::Data { offset, bytes })) => assert!(offset + bytes.len() as u64 <= end),
            Ok(None) => {}
            Err(_) => return,
        }
    }
});
