//! The daemon's outgoing HTTP clients, for registries and for the URLs that a client has us fetch: whom they trust, and
//! which proxy they use.

mod certificates;
mod proxy;
mod verifier;

use std::sync::Arc;

use reqwest::{Client, ClientBuilder, Proxy, redirect};
use rustls::ClientConfig;

pub use self::certificates::Certificates;
use self::proxy::Proxies;
use self::verifier::Verifier;
use crate::error::{Context, Result};

/// Which servers' certificates a client accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// Those that the host's authorities, or the client's own, vouch for.
    Authorities,
    Anyone,
}

/// Starts a client that has `certificates` besides the host's. It follows no redirect, since each caller has its own
/// rules for where a request may go.
pub fn builder(mut certificates: Certificates, trust: Trust) -> Result<ClientBuilder> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but the other provider would add a second crypto library"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    if trust == Trust::Authorities {
        certificates.add_host_authorities();
    }
    let identities = certificates.identities(&provider)?;
    let verifier = Verifier::new(certificates.authorities, trust, &provider);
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
