//! The versions of the Engine API that are served, and the `/v1.51` prefix by which a request's path asks for one.

use crate::error::{Error, Result};

/// The newest version that is served.
pub const API_VERSION: &str = "1.51";
/// The oldest version that is served.
pub const MIN_API_VERSION: &str = "1.24";

/// A version of the API, in a form that can be compared: 1.9 is older than 1.24.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ApiVersion {
    major: u32,
    minor: u32,
}

impl ApiVersion {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
        Some(Self::new(major.parse().ok()?, minor.parse().ok()?))
    }
}

/// A path that starts with a version.
struct VersionedPath<'a> {
    version: ApiVersion,
    /// The version as the client wrote it, for error messages.
    text: &'a str,
    /// The path after the version, from its slash on.
    rest: &'a str,
}

fn split(path: &str) -> Option<VersionedPath<'_>> {
    let path = path.strip_prefix("/v")?;
    let (text, rest) = path.split_at(path.find('/')?);
    Some(VersionedPath {
        version: ApiVersion::parse(text)?,
        text,
        rest,
    })
}

/// Returns the version that `path` starts with, if any.
pub fn of_path(path: &str) -> Option<ApiVersion> {
    split(path).map(|path| path.version)
}

/// Returns `path` without its version, or Docker's error if that version is not served.
pub fn strip_prefix(path: &str) -> Result<&str> {
    let Some(VersionedPath {
        version,
        text,
        rest,
    }) = split(path)
    else {
        return Ok(path);
    };
    if Some(version) > ApiVersion::parse(API_VERSION) {
        return Err(Error::Invalid(format!(
            "client version {text} is too new. Maximum supported API version is {API_VERSION}"
        )));
    }
    if Some(version) < ApiVersion::parse(MIN_API_VERSION) {
        return Err(Error::Invalid(format!(
            "client version {text} is too old. Minimum supported API version is {MIN_API_VERSION}, \
             please upgrade your client to a newer version"
        )));
    }
    Ok(rest)
}
