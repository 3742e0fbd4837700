//! The credentials for registries that clients send in headers, as JSON in base64.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::de::DeserializeOwned;

use super::request::Request;
use crate::go_json;
use crate::images::{Credentials, Keyring};

/// Decodes the header `name`. Returns `None` if it is missing or malformed, which makes the request anonymous. Clients
/// differ in base64's alphabet and padding, so any is accepted.
fn decode_header<T: DeserializeOwned>(request: &Request, name: &str) -> Option<T> {
    let text = request.headers.get(name)?.to_str().ok()?;
    let url_safe = text.replace('+', "-").replace('/', "_");
    let json = BASE64_URL_SAFE_NO_PAD
        .decode(url_safe.trim_end_matches('='))
        .ok()?;
    go_json::from_slice(&json).ok()
}

/// Reads `X-Registry-Auth`, which is for the one registry that the request names.
pub fn credentials(request: &Request) -> Credentials {
    decode_header(request, "x-registry-auth").unwrap_or_default()
}

/// Reads `X-Registry-Config`, which has credentials for each registry. Clients send it with a build, since a Dockerfile
/// may pull from several.
pub fn credentials_by_registry(request: &Request) -> Keyring {
    decode_header(request, "x-registry-config")
        .map(Keyring)
        .unwrap_or_default()
}
