//! What a BuildKit build asks of its client while it runs. The front end provides this over the client's session.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::net::UnixStream;

use super::BuildContext;
use crate::error::Result;
use crate::images::Credentials;

/// Selects files in one of the client's folders.
pub struct FolderRequest<'a> {
    /// The name by which the client offers the folder.
    pub name: &'a str,
    /// The paths to send, which may have wildcards. With none, the whole folder is sent.
    pub paths: &'a [String],
    /// The rules of a `.dockerignore`.
    pub excludes: &'a [String],
}

/// The files of a folder, and how many of their bytes had to be sent.
pub struct Transferred {
    pub files: BuildContext,
    pub bytes: u64,
}

/// The client of one build. Nothing that it returns is trusted.
pub trait Client: Send + Sync {
    /// Fetches files, apart from those that have not changed since an earlier build fetched them.
    fn folder<'a>(&'a self, request: FolderRequest<'a>) -> BoxFuture<'a, Result<Transferred>>;

    /// Reads the tar that the client offers under this URL, or returns `None` if the URL is not one of the client's.
    fn upload<'a>(&'a self, url: &'a str) -> BoxFuture<'a, Result<Option<BuildContext>>>;

    /// Returns a secret, or `None` if the client does not have it.
    fn secret<'a>(&'a self, id: &'a str) -> BoxFuture<'a, Result<Option<Vec<u8>>>>;

    /// Whether the client offers an SSH agent with this id.
    fn has_agent<'a>(&'a self, id: &'a str) -> BoxFuture<'a, bool>;

    /// Relays one connection to an SSH agent, until it ends.
    fn relay_to_agent(
        self: Arc<Self>,
        id: String,
        step: UnixStream,
    ) -> BoxFuture<'static, Result<()>>;

    /// Returns the credentials for a registry, which are anonymous if the client has none.
    fn credentials<'a>(&'a self, domain: &'a str) -> BoxFuture<'a, Result<Credentials>>;
}
