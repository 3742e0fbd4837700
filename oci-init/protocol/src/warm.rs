//! What a guest does before it has a container, and around a snapshot.

use serde::{Deserialize, Serialize};

/// A step of readying a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Warming {}
