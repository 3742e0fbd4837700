//! The TLS setup of the daemon's outgoing HTTP clients, for registries and for the URLs that a client has us fetch.

use reqwest::{Certificate, Client, ClientBuilder};
use rustls::RootCertStore;

/// Starts a client that trusts exactly the certificate authorities in `roots`.
///
/// reqwest's default verifier is not used because it fails on a host with no certificate store, where plain HTTP
/// must still work.
pub fn builder(roots: Vec<Certificate>) -> ClientBuilder {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but the other provider would add a second crypto library"
    )]
    let provider = rustls::crypto::ring::default_provider();
    // This fails only if an earlier call has installed the provider.
    let _ = provider.install_default();
    Client::builder().tls_certs_only(roots)
}

/// Reads the host's certificate authorities, from its store or from `SSL_CERT_FILE` and `SSL_CERT_DIR`.
pub fn host_roots() -> Vec<Certificate> {
    let found = tokio::task::block_in_place(rustls_native_certs::load_native_certs);
    for error in found.errors {
        tracing::debug!("read the host's certificate authorities: {error}");
    }
    // Stores often hold an old certificate that rustls cannot parse, and reqwest would refuse them all for it.
    let mut parsed = RootCertStore::empty();
    found
        .certs
        .into_iter()
        .filter(|der| parsed.add(der.clone()).is_ok())
        .filter_map(|der| Certificate::from_der(&der).ok())
        .collect()
}
