//! Writes the files by which a container's clients trust its own certificate authority, beside those that they would have
//! trusted anyway.

use std::fs;
use std::io;
use std::path::Path;

use bulkhead_protocol::TrustRequest;

use crate::users::read_text;

/// Where Debian and Alpine, Fedora, and SUSE keep the system's authorities.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

/// The calling process's root must be the container's, with all of its mounts.
pub fn write_bundles(request: &TrustRequest) -> io::Result<()> {
    let system = SYSTEM_BUNDLES
        .into_iter()
        .map(read_text)
        .find(|text| !text.is_empty());
    let system = system.as_ref().unwrap_or(&request.fallback);
    for bundle in &request.bundles {
        let own = bundle
            .base
            .as_deref()
            .map(read_text)
            .filter(|text| !text.is_empty());
        let base = own.as_ref().or(bundle.needs_system.then_some(system));
        if let Some(directory) = Path::new(&bundle.path).parent() {
            fs::create_dir_all(directory)?;
        }
        fs::write(
            &bundle.path,
            format!("{}{}", request.authority, base.map_or("", String::as_str)),
        )?;
    }
    Ok(())
}
