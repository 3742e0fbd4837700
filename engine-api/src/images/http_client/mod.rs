//! The daemon's outgoing HTTP clients, for registries and for the URLs that a client has us fetch: whom they trust, and
//! which proxy they use.

mod certificates;
mod proxy;

use std::sync::Arc;

pub use bulkhead_vmm::tls::Trust;
use bulkhead_vmm::tls::{self, Verifier};
use reqwest::{Client, ClientBuilder, Proxy, redirect};
use rustls::ClientConfig;

pub use self::certificates::{Certificates, host_authorities, read_certificates};
use self::proxy::Proxies;
use crate::error::{Context, Result};

/// Starts a client that has `certificates` besides the host's. It follows no redirect, since each caller has its own
/// rules for where a request may go.
pub fn builder(mut certificates: Certificates, trust: Trust) -> Result<ClientBuilder> {
    let provider = tls::provider();
    if trust == Trust::Authorities {
        certificates.add_host_authorities();
    }
    let identities = certificates.identities(&provider)?;
    let verifier = Verifier::new(certificates.authorities, trust);
    let tls = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .context("set up TLS")?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(Arc::new(identities));
    let proxies = Proxies::new(|name| std::env::var(name).ok())?;
    Ok(Client::builder()
        .tls_backend_preconfigured(tls)
        .proxy(Proxy::custom(move |url| proxies.for_url(url)))
        .redirect(redirect::Policy::none())
        .user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION"))))
}
