//! A container's place in a VM that may hold several.
//!
//! Each slot has vsock ports, a window in each drive and a range of VLAN tags of its own. So a connection says which
//! container its request is about, and the first slot's are those that a VM with one container has always had.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::INIT_PORT;
use crate::mounts::FIRST_RELAY_PORT;

/// The size in bytes of one window in a drive, and so of the largest disk.
pub const WINDOW_SIZE: u64 = 64 << 30;

/// Init's port for a further slot is this plus the slot's number.
const FURTHER_INIT_PORTS: u32 = 1100;
/// The host's port for a slot's host network is this plus the slot's number.
const HOST_NETWORK_PORTS: u32 = 1200;
const RELAY_PORTS_PER_SLOT: u32 = 256;
/// Each further slot has this many VLAN tags, from the top of the range downwards.
const TAGS_PER_SLOT: u16 = 64;
/// The highest tag that IEEE 802.1Q allows.
const MAX_TAG: u16 = 4094;

/// The number of a slot, which is below [`Slot::COUNT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u8")]
pub struct Slot(u8);

impl Slot {
    /// How many containers a VM can hold, which is how many windows a drive has.
    pub const COUNT: u8 = 16;
    /// The slot of the container that the VM was started for.
    pub const FIRST: Self = Self(0);

    /// Returns the slots for containers that join a VM.
    pub fn further() -> impl Iterator<Item = Self> {
        (1..Self::COUNT).map(Self)
    }

    /// Returns the guest's vsock port for requests about this slot's container.
    pub fn init_port(self) -> u32 {
        match self.0 {
            0 => INIT_PORT,
            number => FURTHER_INIT_PORTS + u32::from(number),
        }
    }

    /// Returns the host's vsock port for the container's relayed socket with this number.
    pub fn relay_port(self, socket: u8) -> u32 {
        FIRST_RELAY_PORT + u32::from(self.0) * RELAY_PORTS_PER_SLOT + u32::from(socket)
    }

    /// Returns the host's vsock port over which a container on the host's network binds ports.
    pub fn host_network_port(self) -> u32 {
        HOST_NETWORK_PORTS + u32::from(self.0)
    }

    /// Whether the host's vsock port `port` is one of this slot's.
    pub fn has_host_port(self, port: u32) -> bool {
        port == self.host_network_port()
            || (self.relay_port(0)..=self.relay_port(u8::MAX)).contains(&port)
    }

    /// Returns the number of the window in which each drive has the container's disk.
    pub fn window(self) -> usize {
        self.0.into()
    }

    /// Returns where that window starts, in bytes.
    pub fn disk_offset(self) -> u64 {
        u64::from(self.0) * WINDOW_SIZE
    }

    /// Returns the tag that the container's `vlan` has on the VM's network device, unless it has too many networks.
    pub fn tag_of(self, vlan: u16) -> Option<u16> {
        match self.0 {
            0 => Some(vlan),
            number => (1..=TAGS_PER_SLOT)
                .contains(&vlan)
                .then(|| MAX_TAG - u16::from(number) * TAGS_PER_SLOT + vlan),
        }
    }

    /// Undoes [`tag_of`](Self::tag_of), if the tag is one of a further slot's.
    pub fn of_tag(tag: u16) -> Option<(Self, u16)> {
        let from_top = MAX_TAG.checked_sub(tag)?;
        let slot = u8::try_from(from_top / TAGS_PER_SLOT + 1).ok()?;
        let vlan = TAGS_PER_SLOT - from_top % TAGS_PER_SLOT;
        Some((slot.try_into().ok()?, vlan))
    }
}

impl TryFrom<u8> for Slot {
    type Error = &'static str;

    fn try_from(number: u8) -> Result<Self, Self::Error> {
        (number < Self::COUNT)
            .then_some(Self(number))
            .ok_or("a VM has no such slot")
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tag_of_a_further_slot_leads_back_to_it() {
        for slot in Slot::further() {
            for vlan in 1..=TAGS_PER_SLOT {
                assert_eq!(Slot::of_tag(slot.tag_of(vlan).unwrap()), Some((slot, vlan)));
            }
            assert_eq!(slot.tag_of(TAGS_PER_SLOT + 1), None);
        }
        assert_eq!([1, 3134, 4095].map(Slot::of_tag), [None; 3]);
    }
}
