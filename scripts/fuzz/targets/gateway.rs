//! Frames, packets and DNS queries at the gateway.

#![no_main]

libfuzzer_sys::fuzz_target!(
    |input: &[u8]| bulkhead_vmm::fuzz_gateway(input).expect("run the gateway")
);
