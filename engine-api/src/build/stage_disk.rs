//! The image disk of a stage, which grows by a layer with each step that changes files.
//!
//! One VM applies all of a stage's layers, and is started when the first is needed. It is not the VM that does the
//! stage's file steps (`file_ops.rs`): it writes a cache that other images share, so it may see nothing but the layers.

use std::fs::File;

use crate::digest::Digest;
use crate::error::Result;
use crate::images::Images;
use crate::images::derive::DeltaStack;

/// The disk of a stage, which is brought up to date only when a step needs it.
pub struct StageDisk<'a> {
    images: &'a Images,
    /// `None` until a step needs the disk.
    stack: Option<DeltaStack<'a>>,
    /// How many layers `stack` has.
    applied_layers: usize,
}

impl<'a> StageDisk<'a> {
    pub fn new(images: &'a Images) -> Self {
        Self {
            images,
            stack: None,
            applied_layers: 0,
        }
    }

    /// Applies those of `layers` that the disk does not have yet. They must begin with the layers of the last call.
    pub async fn update(&mut self, layers: &[Digest]) -> Result<&DeltaStack<'a>> {
        let stack = match self.stack.take() {
            Some(stack) => stack,
            None => self.images.empty_stack().await?,
        };
        let stack = self.stack.insert(stack);
        for diff_id in layers.iter().skip(self.applied_layers) {
            stack.push(diff_id, |_progress| ()).await?;
            self.applied_layers += 1;
        }
        Ok(stack)
    }

    /// Brings the disk up to `layers`, and returns its deltas, bottom first, for a VM to read.
    pub async fn open(&mut self, layers: &[Digest]) -> Result<Vec<File>> {
        self.update(layers).await?.deltas()
    }

    /// Applies the last of `layers` now if the VM for that is running, which saves a boot later. Otherwise they wait
    /// until a container needs the disk.
    pub async fn finish(mut self, layers: &[Digest]) -> Result<()> {
        if self.stack.as_ref().is_some_and(DeltaStack::has_builder) {
            self.update(layers).await?;
        }
        Ok(())
    }
}
