use serde::{Deserialize, Serialize};

/// What `lstat` says of a path in the container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathStatus {
    /// The last component, as it was asked for.
    pub name: String,
    /// In bytes.
    pub size: u64,
    /// `st_mode`, with the file type.
    pub mode: u32,
    /// Seconds and nanoseconds since the epoch.
    pub modified: (i64, u32),
    /// For a symbolic link, the absolute path that it leads to.
    pub link_target: Option<String>,
}

/// Where and how to unpack a tar.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extraction {
    /// An existing directory.
    pub destination: String,
    /// Whether a directory may replace a file, and a file a directory.
    pub allow_type_change: bool,
    /// A `user[:group]` that owns every entry, in place of the owners in the tar.
    pub owner: Option<String>,
}

/// One difference between a container's files and its image's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// Absolute.
    pub path: String,
    /// How it differs.
    pub kind: ChangeKind,
    /// The bytes that the container holds for it.
    pub size: u64,
}

/// How a path differs from the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    /// Both have it.
    Modified,
    /// Only the container has it.
    Added,
    /// Only the image has it.
    Deleted,
}

/// The file, in the root directory, from which a build runs a script. It never counts as a change.
pub const BUILD_SCRIPT: &str = ".dockerfile-script";

/// What `COPY`, `ADD` or `WORKDIR` does to an image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    /// Absolute. It names a file only if there is one source, a file, and neither a final slash nor a directory.
    pub destination: String,
    /// A `user[:group]` that owns the files, and the directories that are made for them.
    pub owner: Option<String>,
    /// The mode of all that the sources hold.
    pub mode: Option<u32>,
    /// One for each tar that follows.
    pub sources: Vec<SourceKind>,
}

/// What the tar of a source holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SourceKind {
    /// One file, under its base name.
    File,
    /// What is to be in the destination.
    Tree,
}
