//! The virtio-balloon device (5.5) of the KVM engine. It is used only for free page reporting, by which memory that the
//! guest frees goes back to the host.

use rustix::mm::{Advice, madvise};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::{GuestAddress, GuestMemory};

use super::{COMMON_FEATURES, Description, Device, DeviceError, Memory, Virtqueue};

/// The feature bit for free page reporting (5.5.3).
const VIRTIO_BALLOON_F_PAGE_REPORTING: u32 = 5;
/// The index of `reporting_vq`. It follows `inflateq` and `deflateq`, which stay empty because the balloon's target
/// size is always zero.
const REPORTING_QUEUE: usize = 2;
const PAGE_SIZE: usize = 4096;

/// The balloon device, which has no state.
pub struct Balloon;

impl Device for Balloon {
    fn describe(&self) -> Description {
        let features = COMMON_FEATURES | 1 << VIRTIO_BALLOON_F_PAGE_REPORTING;
        Description {
            kind: VIRTIO_ID_BALLOON,
            features,
            queues: REPORTING_QUEUE + 1,
            unused_queues: 0,
            config: Vec::new(),
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        for (index, queue) in queues.iter_mut().enumerate() {
            while let Some(chain) = queue.pop()? {
                if index == REPORTING_QUEUE {
                    for range in chain.clone() {
                        release(chain.memory(), range.addr(), range.len() as usize)?;
                    }
                }
                queue.complete(&chain, 0)?;
            }
        }
        Ok(())
    }
}

/// Gives a range of guest memory back to the host's kernel, which discards its content.
fn release(memory: &Memory, address: GuestAddress, length: usize) -> Result<(), DeviceError> {
    let is_whole_pages =
        address.0.is_multiple_of(PAGE_SIZE as u64) && length.is_multiple_of(PAGE_SIZE);
    let range = match memory.get_slice(address, length) {
        Ok(range) if is_whole_pages => range,
        _ => {
            return Err(DeviceError::Protocol(
                "a reported range is not whole pages of guest memory",
            ));
        }
    };
    // SAFETY: the range is whole pages of guest memory, which is only ever accessed as volatile bytes.
    unsafe {
        madvise(
            range.ptr_guard_mut().as_ptr().cast(),
            length,
            Advice::LinuxDontNeed,
        )
    }
    .map_err(|error| DeviceError::Io(error.into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use vm_memory::Bytes;

    use super::super::test_driver::{Driver, hostile_queue};
    use super::*;

    #[test]
    fn a_reported_page_is_given_back_and_its_neighbour_kept() {
        let mut driver = Driver::new(3);
        let page = driver.offer(REPORTING_QUEUE, &[], 4096);
        driver
            .memory
            .write_slice(&[1; PAGE_SIZE + 1], page)
            .unwrap();
        driver.run(&mut Balloon).unwrap();
        assert_eq!(
            driver
                .memory
                .read_obj::<[u8; 2]>(GuestAddress(page.0 + 4095))
                .unwrap(),
            [0, 1]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(400))]

        #[test]
        fn malformed_chains_do_no_harm(queues in [hostile_queue(), hostile_queue(), hostile_queue()]) {
            Driver::new(3).attack(&mut Balloon, &queues);
        }
    }
}
