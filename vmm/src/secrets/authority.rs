//! A container's own certificate authority, and the certificates that the proxy shows the guest.

use std::net::{Ipv4Addr, Ipv6Addr};

use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

use crate::egress::{Rule, Target};

/// The authority's name. Stored certificates have it, so it must never change.
const AUTHORITY_NAME: &str = "Bulkhead container authority";
const SERVER_NAME: &str = "Bulkhead secret proxy";
/// A domain that never exists (RFC 6761).
const NO_DOMAIN: &str = "invalid";

/// Both parts are in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    pub certificate: String,
    key: String,
}

fn params_named(name: &str, alternatives: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(alternatives)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

fn authority_params() -> Result<CertificateParams, rcgen::Error> {
    let mut params = params_named(AUTHORITY_NAME, Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

/// By RFC 5280 (4.2.1.10), a kind of name that the permitted ones do not mention is not limited at all.
fn constraints<'a>(hosts: impl Iterator<Item = &'a Rule>) -> NameConstraints {
    let subnet =
        |address, prefix| GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, prefix));
    let subtree = |rule: &Rule| match &rule.target {
        Target::Name(name) | Target::Suffix(name) => {
            GeneralSubtree::DnsName(name.trim_start_matches('.').to_owned())
        }
        Target::Network(network) => subnet(network.addr(), network.prefix_len()),
    };
    let mut permitted_subtrees: Vec<_> = hosts.map(subtree).collect();
    let is_name = |subtree: &GeneralSubtree| matches!(subtree, GeneralSubtree::DnsName(_));
    let mut excluded_subtrees = Vec::new();
    if permitted_subtrees.iter().all(is_name) {
        excluded_subtrees.push(subnet(Ipv4Addr::UNSPECIFIED.into(), 0));
        excluded_subtrees.push(subnet(Ipv6Addr::UNSPECIFIED.into(), 0));
    }
    if !permitted_subtrees.iter().any(is_name) {
        permitted_subtrees.push(GeneralSubtree::DnsName(NO_DOMAIN.to_owned()));
    }
    NameConstraints {
        permitted_subtrees,
        excluded_subtrees,
    }
}

impl Authority {
    pub fn generate<'a>(hosts: impl Iterator<Item = &'a Rule>) -> Result<Self, rcgen::Error> {
        let (key, mut params) = (KeyPair::generate()?, authority_params()?);
        params.name_constraints = Some(constraints(hosts));
        Ok(Self {
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// Makes a server's certificate and key for a name or an address.
    pub fn issue(
        &self,
        host: &str,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
        let issuer = Issuer::new(authority_params()?, KeyPair::from_pem(&self.key)?);
        let (key, mut params) = (
            KeyPair::generate()?,
            params_named(SERVER_NAME, vec![host.to_owned()])?,
        );
        // Python 3.13 refuses a certificate that lacks this.
        params.use_authority_key_identifier_extension = true;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key, &issuer)?;
        Ok((
            certificate.into(),
            PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;
    use rustls::pki_types::pem::PemObject;

    use super::*;
    use crate::tls::{Trust, Verifier};

    fn vouches(rules: &str, host: &str) -> bool {
        let rules: Vec<Rule> = rules.split(' ').map(|rule| rule.parse().unwrap()).collect();
        let authority = Authority::generate(rules.iter()).unwrap();
        let root = CertificateDer::from_pem_slice(authority.certificate.as_bytes()).unwrap();
        let (certificate, _) = authority.issue(host).unwrap();
        let verifier = Verifier::new(vec![root], Trust::Authorities);
        (verifier.verify_server_cert(
            &certificate,
            &[],
            &host.try_into().unwrap(),
            &[],
            UnixTime::now(),
        ))
        .is_ok()
    }

    #[test]
    fn an_authority_vouches_for_its_own_hosts_alone() {
        let names = "api.example.com *.example.org:8443";
        assert!(vouches(names, "api.example.com") && vouches(names, "a.b.example.org"));
        assert!(!vouches(names, "example.com") && !vouches(names, "192.0.2.1"));
        assert!(vouches("192.0.2.1", "192.0.2.1"));
        assert!(!vouches("192.0.2.1", "192.0.2.2") && !vouches("192.0.2.1", "example.com"));
    }
}
