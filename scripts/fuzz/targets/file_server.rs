//! FUSE messages at the file server.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let top = tempfile::tempdir().expect("create a directory");
    bulkhead_vmm::fuzz_file_server(top.path(), input).expect("serve the files");
});
