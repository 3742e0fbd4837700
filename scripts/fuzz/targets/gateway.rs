//! Fuzzes the gateway with the frames, packets and DNS queries of a guest and of a peer.

#![no_main]

libfuzzer_sys::fuzz_target!(
    |input: &[u8]| bulkhead_vmm::fuzz_gateway(input).expect("run the gateway")
);
