//! The requests that come before a workload starts. A rehearsal makes them too.

use std::sync::Arc;

use bulkhead_protocol::{Interfaces, Preparation, Reply, Slot};

use crate::container::Container;
use crate::{clock, kernel, root};

/// Gives a guest that has no workload yet the time and entropy of its own. A clone has its template's until then.
pub fn refresh(preparation: &Preparation) -> Reply<()> {
    clock::set(preparation.time)?;
    kernel::add_entropy(preparation.entropy)
}

/// Mounts the container's root. The first container also brings the guest its time and entropy.
pub fn mount_root(container: &Arc<Container>, preparation: &Preparation) -> Reply<()> {
    if container.slot == Slot::FIRST {
        refresh(preparation)?;
    }
    root::mount(container, &preparation.files)
}

/// Replaces the container's interfaces, and the files in `/etc` that go with them.
pub fn set_network(container: &Container, wanted: &Interfaces) -> Reply<()> {
    container.network()?.configure(&wanted.interfaces)?;
    root::write_etc_files(container, &wanted.files)
}
