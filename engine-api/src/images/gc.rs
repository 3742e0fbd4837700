//! Garbage collection: deletes the layers and disk deltas that no image has and nobody has leased.
//!
//! Marking is done in memory under the catalog's lock, which is also where leases are taken, and reserves all that it
//! marks. The sweep then deletes those things without the lock. Whoever wants a layer or a delta takes a lease first,
//! and waits for any reservation on it before looking for it. So either the lease came before the marking and the
//! thing is spared, or its user finds it gone and fetches or builds it again.

use std::collections::HashSet;

use super::layers::DeletedLayer;
use super::{Images, LayerLease};
use crate::digest::Digest;
use crate::error::Result;
use crate::lock;
use crate::store::Table;

impl Images {
    /// Collects garbage, and returns the layers that were deleted. A failure is logged, and the next call tries again.
    pub fn collect_garbage(&self) -> Vec<DeletedLayer> {
        self.mark_and_sweep().unwrap_or_else(|error| {
            tracing::warn!("collect unused layers: {error}");
            Vec::new()
        })
    }

    /// Ends a container's lease, which may have been the last use of a removed image's layers.
    pub fn release(&self, image: &Digest, lease: LayerLease) {
        drop(lease);
        if self.get(image).is_none() {
            self.collect_garbage();
        }
    }

    fn mark_and_sweep(&self) -> Result<Vec<DeletedLayer>> {
        self.store
            .damaged
            .check_none_in(&[Table::Containers, Table::Images, Table::Layers])?;
        let delta_files = self.roots.list_files()?;
        let layer_files = self.layers.list_files()?;

        let catalog = lock(&self.catalog);
        let leases = catalog.leases();
        let mut in_use: HashSet<&[Digest]> = leases.iter().map(|lease| &lease[..]).collect();
        in_use.extend(catalog.images.values().map(|image| image.diff_ids()));
        let deltas = self.roots.mark(delta_files, in_use.iter().copied());
        let layers_in_use = in_use.into_iter().flatten().collect();
        let layers = self.layers.mark(layer_files, &layers_in_use);
        // These are clones. Kept any longer, they would make a concurrent collection spare what was just released.
        drop(leases);
        drop(catalog);

        deltas.sweep()?;
        layers.sweep()
    }
}
