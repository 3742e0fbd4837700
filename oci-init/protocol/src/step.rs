//! The mounts of a Dockerfile's `RUN --mount`.

use serde::{Deserialize, Serialize};

use crate::SourceKind;

/// All that a step gets beside its image. It goes straight to init, so no record, journal or log on the host has it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StepMounts {
    /// The mounts. Of two with the same target, the later one covers the earlier.
    pub mounts: Vec<StepMount>,
    /// The name and value of each secret that is an environment variable.
    pub secrets: Vec<(String, String)>,
}

/// Leaves the secrets out.
impl std::fmt::Debug for StepMounts {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.mounts.fmt(formatter)
    }
}

/// One mount of a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepMount {
    /// The absolute path in the container.
    pub target: String,
    /// What is mounted.
    pub source: StepSource,
    /// Whether the mount is read-only.
    pub read_only: bool,
    /// The user id, group id and mode to give what is mounted, in place of its own.
    pub access: Option<(u32, u32, u32)>,
}

/// What a step's mount leads to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum StepSource {
    /// The files of a tar that the host sends. They are kept on the container's disk, apart from its changes.
    Files(SourceKind),
    /// The one file of a tar that the host sends. It is kept in memory only.
    Secret,
    /// An empty tmpfs, which may have a limit in bytes.
    Tmpfs(Option<u64>),
    /// The ext4 file system at this offset in the drive that has the container's disk.
    Cache(u64),
    /// The unix socket that the host relays under this number.
    Socket(u8),
}
