//! Anonymous volumes that would be left behind if the daemon were killed now.
//!
//! Such a volume is made before its container's record, and removed after it. For both stretches it has a mark in the
//! database, which is written and deleted in the same transactions as the two records. A new daemon removes the
//! volumes that it finds marked.

use super::{VolumeName, Volumes};
use crate::error::{Error, Result};
use crate::store::{Table, Write};

/// Returns the write that marks a volume as having no container.
pub fn mark(name: &VolumeName) -> Result<Write> {
    Write::put(Table::OrphanVolumes, name, name)
}

/// Returns the write that takes that mark away.
pub fn unmark(name: &VolumeName) -> Write {
    Write::delete(Table::OrphanVolumes, name)
}

impl Volumes {
    /// Removes a marked volume, unless another container has it through `--volumes-from`.
    pub fn remove_orphan(&self, name: &VolumeName) {
        let removed = match self.remove(name.as_str()) {
            Err(Error::Conflict(_) | Error::NotFound(_)) => self.store.commit([unmark(name)]),
            other => other,
        };
        if let Err(error) = removed {
            tracing::warn!("remove the anonymous volume {name}: {error}");
        }
    }

    /// Removes the volumes that an earlier daemon left marked. Every container must have claimed its volumes by now.
    pub fn remove_orphans(&self) -> Result<()> {
        if self
            .store
            .damaged
            .check_none_in(&[Table::Containers])
            .is_ok()
        {
            for (_, name) in self.store.load(Table::OrphanVolumes)? {
                self.remove_orphan(&name);
            }
        }
        Ok(())
    }
}
