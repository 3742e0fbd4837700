//! Fuzzes the file server with FUSE requests, and checks that they change nothing but its writable shares.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let top = tempfile::tempdir().expect("create a directory");
    bulkhead_vmm::fuzz_file_server(top.path(), input).expect("serve the files");
});
