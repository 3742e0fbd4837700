//! Reads certificate authorities and client certificates: the host's, and those in a folder of Docker's `certs.d`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use tokio::task::block_in_place;

use crate::error::{Context, Error, Result};

/// What a client trusts, and what it can identify itself with.
#[derive(Default)]
pub struct Certificates {
    pub(super) authorities: Vec<CertificateDer<'static>>,
    /// The `.cert` files, each of which has its `.key` beside it.
    client_files: Vec<PathBuf>,
}

/// Reads the certificates of a file in PEM, which must have one at least.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text =
        block_in_place(|| fs::read(path)).context(format_args!("read {}", path.display()))?;
    let certificates: std::result::Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&text).collect();
    certificates
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| Error::Invalid(format!("{} holds no certificate in PEM", path.display())))
}

/// Whether the daemon's user may not read this. Root's Docker keeps its keys so, and they are then not meant for us.
fn is_closed(path: &Path) -> bool {
    let is_closed =
        fs::File::open(path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    if is_closed {
        tracing::warn!(
            "{} is not used, since this user may not read it",
            path.display()
        );
    }
    is_closed
}

/// Returns the host's authorities in PEM.
pub fn host_authorities() -> String {
    let mut host = Certificates::default();
    host.add_host_authorities();
    let blocks = host
        .authorities
        .iter()
        .map(|der| pem::Pem::new("CERTIFICATE", der.as_ref()));
    pem::encode_many(&blocks.collect::<Vec<_>>())
}

impl Certificates {
    /// Trusts the authorities in a file.
    pub fn add_authorities(&mut self, path: &Path) -> Result<()> {
        self.authorities.extend(read_certificates(path)?);
        Ok(())
    }

    /// Trusts the host's authorities, from its store or from `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub(super) fn add_host_authorities(&mut self) {
        let found = block_in_place(rustls_native_certs::load_native_certs);
        for error in found.errors {
            tracing::debug!("read the host's certificate authorities: {error}");
        }
        self.authorities.extend(found.certs);
    }

    /// Adds a registry's folder of `certs.d`, if it exists: `*.crt` are authorities, and each `*.cert` is a client
    /// certificate with the `*.key` of the same name.
    pub fn add_directory(&mut self, directory: &Path) -> Result<()> {
        block_in_place(|| {
            if is_closed(directory) {
                return Ok(());
            }
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
            paths.sort();
            paths.into_iter().try_for_each(|path| self.add_file(path))
        })
    }

    fn add_file(&mut self, path: PathBuf) -> Result<()> {
        let (certificate, key) = (path.with_extension("cert"), path.with_extension("key"));
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("crt") if !is_closed(&path) => self.add_authorities(&path)?,
            Some("cert" | "key") if !certificate.exists() || !key.exists() => {
                return Err(Error::Invalid(format!(
                    "a client certificate needs both {} and {}; an authority's file ends in .crt",
                    certificate.display(),
                    key.display()
                )));
            }
            Some("cert") if !is_closed(&path) && !is_closed(&key) => self.client_files.push(path),
            _ => {}
        }
        Ok(())
    }

    /// Loads the client certificates with their keys.
    pub(super) fn identities(&self, provider: &CryptoProvider) -> Result<Identities> {
        let load = |path: &PathBuf| {
            let key_path = path.with_extension("key");
            let action = format!("read {}", key_path.display());
            let key =
                block_in_place(|| PrivateKeyDer::from_pem_file(&key_path)).context(&action)?;
            let identity =
                CertifiedKey::from_der(read_certificates(path)?, key, provider).context(action)?;
            Ok(Arc::new(identity))
        };
        self.client_files
            .iter()
            .map(load)
            .collect::<Result<_>>()
            .map(Identities)
    }
}

/// The client certificates that a server may ask for.
#[derive(Debug)]
pub(super) struct Identities(Vec<Arc<CertifiedKey>>);

impl ResolvesClientCert for Identities {
    /// Chooses the first that comes from an authority which the server names, or else the first.
    fn resolve(&self, authorities: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let is_from_named = |certificate: &CertificateDer| {
            // A server's list has each name with its DER header, and webpki gives it without.
            webpki::EndEntityCert::try_from(certificate).is_ok_and(|parsed| {
                authorities
                    .iter()
                    .any(|name| name.ends_with(parsed.issuer()))
            })
        };
        let named = self
            .0
            .iter()
            .find(|identity| identity.cert.iter().any(is_from_named));
        named.or(self.0.first()).cloned()
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}
