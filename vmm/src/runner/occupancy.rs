//! Which slots of a VM have containers, and what follows from that for the VM as a whole: whether its CPUs run, how far
//! its memory may grow, and when it ends.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_protocol::{Failure, Reply, Slot};

use crate::machine::memory_mib_for;

/// What the VM needs to know of one container.
struct Occupant {
    is_paused: bool,
    is_leaving: bool,
    /// The limit on its memory, in bytes. It is zero until the container has a task.
    memory_limit: Option<u64>,
}

const ARRIVED: Occupant = Occupant {
    is_paused: false,
    is_leaving: false,
    memory_limit: Some(0),
};

/// What a container that wants to leave has to do.
#[derive(Debug, PartialEq, Eq)]
pub enum Departure {
    /// It is the last, and takes the VM with it.
    EndVm,
    /// It has to be taken out of a VM that goes on.
    Release,
}

/// The slots of one VM.
pub struct Occupancy {
    occupants: BTreeMap<Slot, Occupant>,
    /// The slots in which something of an earlier container is left, so that no other may have them.
    retired: BTreeSet<Slot>,
    /// The open connections to init that keep the CPUs running whatever the containers' state.
    pub connections: usize,
    /// Whether the guest's memory is out of the VM, or on its way.
    pub is_suspended: bool,
}

impl Occupancy {
    /// A VM has its first slot taken from the start, also while it waits for that container.
    pub fn new() -> Self {
        Self {
            occupants: [(Slot::FIRST, ARRIVED)].into(),
            retired: BTreeSet::new(),
            connections: 0,
            is_suspended: false,
        }
    }

    /// Returns the number of containers that are not leaving.
    pub fn count(&self) -> usize {
        self.occupants
            .values()
            .filter(|one| !one.is_leaving)
            .count()
    }

    /// Returns the slots that have a container.
    pub fn occupied(&self) -> Vec<Slot> {
        self.occupants.keys().copied().collect()
    }

    /// Takes a slot for a container that joins.
    pub fn occupy(&mut self) -> Reply<Slot> {
        if self.count() == 0 {
            return Err(Failure::not_running());
        }
        let is_free =
            |slot: &Slot| !self.occupants.contains_key(slot) && !self.retired.contains(slot);
        let slot = Slot::further().find(is_free).ok_or_else(|| {
            let most = Slot::COUNT;
            Failure::other(format!(
                "its VM is full: at most {most} containers can share namespaces"
            ))
        })?;
        self.occupants.insert(slot, ARRIVED);
        Ok(slot)
    }

    /// Notes that the container in `slot` is about to leave.
    pub fn begin_leaving(&mut self, slot: Slot) -> Departure {
        let leaving = Occupant {
            is_leaving: true,
            ..ARRIVED
        };
        self.occupants.insert(slot, leaving);
        match self.count() {
            0 => Departure::EndVm,
            _ => Departure::Release,
        }
    }

    /// Lets another container have `slot`.
    pub fn free(&mut self, slot: Slot) {
        self.occupants.remove(&slot);
    }

    /// Empties `slot` for good.
    pub fn retire(&mut self, slot: Slot) {
        self.free(slot);
        self.retired.insert(slot);
    }

    pub fn set_paused(&mut self, slot: Slot, is_paused: bool) {
        if let Some(occupant) = self.occupants.get_mut(&slot).filter(|one| !one.is_leaving) {
            occupant.is_paused = is_paused;
        }
    }

    pub fn set_memory_limit(&mut self, slot: Slot, limit: Option<u64>) {
        if let Some(occupant) = self.occupants.get_mut(&slot) {
            occupant.memory_limit = limit;
        }
    }

    /// Whether a connection to `slot` could find the CPUs stopped, now or once the other containers are paused too.
    pub fn may_halt_for(&self, slot: Slot) -> bool {
        self.occupants.get(&slot).is_none_or(|one| one.is_paused)
    }

    /// Whether the CPUs stand still. They do in a suspended VM, and while every container is paused and no request needs init.
    pub fn is_halted(&self) -> bool {
        self.is_suspended
            || (self.connections == 0 && self.occupants.values().all(|one| one.is_paused))
    }

    /// Returns the most memory that the containers' limits let the VM have.
    pub fn allowed_memory_mib(&self) -> u32 {
        let mut limits = self.occupants.values().map(|one| one.memory_limit);
        let total = limits.try_fold(0, |sum: u64, limit| sum.checked_add(limit?));
        total.map_or(u32::MAX, memory_mib_for)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_ends_with_its_last_container_and_takes_no_other_then() {
        let mut vm = Occupancy::new();
        let second = vm.occupy().unwrap();
        assert_eq!(vm.begin_leaving(Slot::FIRST), Departure::Release);
        assert_eq!(vm.begin_leaving(second), Departure::EndVm);
        assert!(vm.occupy().is_err());
    }

    #[test]
    fn a_freed_slot_is_used_again_and_a_retired_one_is_not() {
        let mut vm = Occupancy::new();
        let slots: Vec<_> = std::iter::from_fn(|| vm.occupy().ok()).collect();
        assert_eq!(slots.len(), 15);
        vm.retire(slots[0]);
        vm.free(slots[1]);
        assert_eq!(vm.occupy(), Ok(slots[1]));
        assert!(vm.occupy().unwrap_err().message.contains("at most 16"));
    }

    #[test]
    fn the_cpus_stop_only_while_every_container_is_paused() {
        let mut vm = Occupancy::new();
        vm.set_paused(Slot::FIRST, true);
        assert!(vm.is_halted());
        let second = vm.occupy().unwrap();
        assert!(!vm.is_halted());
        vm.set_paused(second, true);
        assert!(vm.is_halted());
    }

    #[test]
    fn memory_may_grow_to_the_sum_of_the_limits() {
        let mut vm = Occupancy::new();
        let second = vm.occupy().unwrap();
        vm.set_memory_limit(Slot::FIRST, Some(4 << 30));
        vm.set_memory_limit(second, Some(4 << 30));
        assert_eq!(vm.allowed_memory_mib(), 8192 + 512);
        vm.set_memory_limit(second, None);
        assert_eq!(vm.allowed_memory_mib(), u32::MAX);
    }
}
