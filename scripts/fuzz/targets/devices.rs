//! Fuzzes the virtio devices and their MMIO transport, with a guest whose memory and register accesses are the input.

#![no_main]

libfuzzer_sys::fuzz_target!(
    |input: &[u8]| bulkhead_vmm::fuzz_devices(input).expect("set up a device")
);
