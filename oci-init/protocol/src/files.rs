//! The messages about a container's files: those of `docker cp`, `docker diff` and a Dockerfile's file steps.

use serde::{Deserialize, Serialize};

/// What `lstat` says of a path in the container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathStatus {
    /// The path's last component, as the request spelled it.
    pub name: String,
    /// The file's size in bytes.
    pub size: u64,
    /// The file's `st_mode`, which includes its type.
    pub mode: u32,
    /// The time of the last modification, as seconds and nanoseconds since the epoch.
    pub modified: (i64, u32),
    /// For a symbolic link, the absolute path that it leads to.
    pub link_target: Option<String>,
}

/// Where and how to unpack the tar of a `docker cp` into a container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extraction {
    /// The directory to unpack into, which must exist.
    pub destination: String,
    /// Whether a directory may replace a file, and a file a directory.
    pub allow_type_change: bool,
    /// A `user[:group]` that owns every entry, in place of the owners in the tar.
    pub owner: Option<String>,
    /// Whether only the container's mounts and its workspace may be written to.
    #[serde(default)]
    pub is_root_read_only: bool,
}

/// What decides which directories make up a container's workspace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkspaceRequest {
    /// The container's `user[:group]`.
    pub user: String,
    /// `HOME`, if the container's environment sets it.
    pub home: Option<String>,
    /// The absolute path that the workload starts in.
    pub working_directory: String,
}

/// One difference between a container's files and its image's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// The absolute path in the container.
    pub path: String,
    /// How the path differs from the image.
    pub kind: ChangeKind,
    /// The number of bytes that the container's own disk holds for the path.
    pub size: u64,
}

/// How a path differs from the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    /// Both the image and the container have the path, and the container has changed it.
    Modified,
    /// Only the container has the path.
    Added,
    /// Only the image has the path.
    Deleted,
}

/// The file, in the root directory, from which a build runs a script. It never counts as a change.
pub const BUILD_SCRIPT: &str = ".dockerfile-script";

/// What a `COPY`, `ADD` or `WORKDIR` step does to an image: where its sources go, and with which owner and mode.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    /// The absolute path that the sources go to. It is taken for a directory, unless the only source is a file, the
    /// path has no final slash, and the image has no directory there.
    pub destination: String,
    /// A `user[:group]` that owns the files, and the directories that are made for them.
    pub owner: Option<String>,
    /// The mode to give every file and directory of the sources, in place of their own.
    pub mode: Option<u32>,
    /// The kind of each source, in the order in which their tars follow the request.
    pub sources: Vec<SourceKind>,
}

/// What the tar of a source holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SourceKind {
    /// The tar holds one file, under its base name.
    File,
    /// The tar holds the contents of the destination directory.
    Tree,
}
