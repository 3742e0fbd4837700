//! The client side of the OCI distribution protocol. Nothing that it returns is unbounded or unverified.
//!
//! [`Registries`] knows where registries and their mirrors are. A [`RepositoryClient`] reads from or writes to one
//! repository at one of them. docs/internals/architecture.md says why the requests are not made through oci-client.

mod auth;
mod client;
mod download;
mod endpoint;
mod inspect;
mod login;
mod manifest;
mod redirect;
mod response;
mod retry;
mod search;
mod session;
mod upload;

pub use self::auth::{Credentials, Keyring};
pub use self::client::{RepositoryClient, TransferProgress};
pub use self::endpoint::Registries;
pub use self::manifest::{Descriptor, Manifest, ManifestOrIndex, SCHEMA_VERSION};
pub use self::response::MAX_DOCUMENT;
pub use self::upload::UploadOutcome;
