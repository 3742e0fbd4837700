//! What the daemon's and the runners' uses of TLS share: the cryptography, and the check of a server's certificate.
//!
//! That check differs from rustls's own verifier in two ways, which are Docker's: a host may have
//! no authorities at all, and a trusted certificate may be a server's even if it calls itself an authority's, as those
//! of `openssl req -x509` do.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Returns the cryptography for all of TLS.
pub fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but the other provider would add a second crypto library"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Which servers' certificates a client accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// Those that the host's authorities, or the client's own, vouch for.
    Authorities,
    /// Any, for a registry that the operator calls insecure.
    Anyone,
}

/// The certificates that one client trusts.
#[derive(Debug)]
pub struct Verifier {
    accepts_any: bool,
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Makes a verifier whose authorities are `trusted`.
    pub fn new(trusted: Vec<CertificateDer<'static>>, trust: Trust) -> Self {
        let mut roots = RootCertStore::empty();
        // Stores often hold an old certificate that cannot be parsed.
        roots.add_parsable_certificates(trusted.iter().cloned());
        Self {
            accepts_any: trust == Trust::Anyone,
            trusted,
            roots,
            algorithms: provider().signature_verification_algorithms,
        }
    }
}

/// Whether a certificate was refused for being an authority's. webpki checks that only after its dates.
fn is_authority_as_server(error: &Error) -> bool {
    let Error::InvalidCertificate(CertificateError::Other(cause)) = error else {
        return false;
    };
    matches!(
        cause.0.downcast_ref(),
        Some(webpki::Error::CaUsedAsEndEntity)
    )
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.accepts_any {
            let parsed = ParsedCertificate::try_from(end_entity)?;
            match verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            ) {
                Err(error)
                    if is_authority_as_server(&error) && self.trusted.contains(end_entity) => {}
                verified => verified?,
            }
            verify_server_name(&parsed, server_name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.accepts_any {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.accepts_any {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
