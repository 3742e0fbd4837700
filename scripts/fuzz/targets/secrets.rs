//! Fuzzes the secret proxy with a guest's handshakes and headers, and a server's bodies.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| bulkhead_vmm::fuzz_secrets(input));
