//! What a client asks of a build, apart from its context and its Dockerfile.

use std::collections::BTreeMap;

use crate::containers::{Caller, Options, Resources};
use crate::images::{Keyring, Platform};
use crate::networks::Attachment;
use crate::reference::Reference;

/// The options of `docker build`.
pub struct BuildRequest {
    /// The names to give the result of a classic build.
    pub tags: Vec<Reference>,
    /// The values of `--build-arg`, by name. They may be secrets, so they are never logged.
    pub arguments: BTreeMap<String, String>,
    /// The platform of base images whose `FROM` names none.
    pub platform: Option<Platform>,
    /// Whether to ask the registry even for a base image that we have.
    pub pull: bool,
    /// The credentials with which a classic build pulls base images.
    pub keyring: Keyring,
    pub cache: CacheUse,
    pub run_options: RunOptions,
    pub cleanup: Cleanup,
}

/// Which earlier steps a build may reuse. Whatever this says, the steps that it runs are added to the cache.
pub enum CacheUse {
    /// None are reused (`--no-cache`).
    Off,
    /// Any step in the cache is reused.
    On,
    /// Only the steps in the histories of these images are, which may have been built elsewhere (the classic builder's
    /// `--cache-from`).
    Only(Vec<String>),
    /// BuildKit's finer choice.
    Selected {
        /// The steps in the histories of these images are reused too (`--cache-from`).
        imports: Vec<String>,
        /// No step is reused in the stages with these names, in lower case (`--no-cache-filter`).
        uncached_stages: Vec<String>,
    },
}

/// How the container of each `RUN` step is created. The fields are those of a request to create a container.
#[derive(Clone)]
pub struct RunOptions {
    /// The client that asked for the build. Its policy also applies to the build's pulls and downloads.
    pub caller: Caller,
    pub options: Options,
    pub resources: Resources,
    pub attachments: Vec<Attachment>,
    /// Whether the client lets the Dockerfile ask for `RUN --network=host`.
    pub allows_host_network: bool,
}

/// When the container of a `RUN` step is removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cleanup {
    /// It is left for the user (`--rm=false`).
    Never,
    /// It is left only if its step fails, which is the default.
    OnSuccess,
    /// It is removed even then (`--force-rm`).
    Always,
}
