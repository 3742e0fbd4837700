//! An HTTP client for one registry, which authenticates whenever the registry challenges it.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use oci_client::RegistryOperation;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};

use super::Credentials;
use super::endpoint::{Endpoint, is_loopback};
use super::retry::Attempt;
use crate::error::{Context, Result};
use crate::images::http_client;
use crate::lock;
use crate::reference::Repository;

/// How long a server may stay silent before the request fails.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// The access that a session asks the token service for. It is displayed in that service's syntax.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub repository: &'a Repository,
    pub operation: RegistryOperation,
}

impl fmt::Display for Scope<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let actions = match self.operation {
            RegistryOperation::Pull => "pull",
            RegistryOperation::Push => "pull,push",
        };
        write!(formatter, "repository:{}:{actions}", self.repository.path())
    }
}

/// The connections and credentials of one pull, push, login or search.
pub struct Session {
    client: Client,
    /// The URL of the registry's API, up to and including `/v2/`.
    pub root: Url,
    credentials: Credentials,
    scope: Option<String>,
    /// The answer to the latest challenge, which is sent with each request until the registry refuses it.
    authorization: Mutex<Option<HeaderValue>>,
}

fn build_client(endpoint: &Endpoint, root: &Url, scope: Option<Scope>) -> Result<Client> {
    let mut roots = endpoint.certificate_authorities()?;
    if !endpoint.insecure {
        roots.extend(http_client::host_roots());
    }
    let mut builder = http_client::builder(roots)
        .user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .tls_danger_accept_invalid_certs(endpoint.insecure);
    if is_loopback(root) {
        builder = builder.no_proxy();
    }
    // A read timeout would run while a long body is still going out, so a push's requests each set their own.
    if scope.is_none_or(|scope| scope.operation == RegistryOperation::Pull) {
        builder = builder.read_timeout(STALL_TIMEOUT);
    }
    builder.build().context("set up an HTTP client")
}

impl Session {
    /// Finds out whether the endpoint speaks HTTPS or plain HTTP, and fails at once if it cannot be reached.
    ///
    /// A login or a search has no `scope`, since it concerns no repository.
    pub async fn connect(
        endpoint: &Endpoint,
        scope: Option<Scope<'_>>,
        credentials: Credentials,
    ) -> Result<Self> {
        let mut root =
            Url::parse(&format!("{}v2/", endpoint.url)).context("read the registry's address")?;
        let client = build_client(endpoint, &root, scope)?;
        let ping = |root: &Url| client.get(root.clone()).timeout(STALL_TIMEOUT).send();
        let mut reached = ping(&root).await;
        if reached.is_err()
            && endpoint.insecure
            && root.scheme() == "https"
            && root.set_scheme("http").is_ok()
        {
            reached = ping(&root).await;
        }
        reached.context("reach the registry")?;
        Ok(Self {
            client,
            root,
            credentials,
            scope: scope.map(|scope| scope.to_string()),
            authorization: Mutex::default(),
        })
    }

    /// Sends the request that `build` makes, and once more with fresh authorization if the registry challenges it.
    ///
    /// Any request may be challenged, since tokens expire during a transfer.
    pub async fn send(&self, build: impl Fn(&Client) -> RequestBuilder) -> Attempt<Response> {
        let known = lock(&self.authorization).clone();
        let response = self.execute(build(&self.client), known).await?;
        if response.status() != StatusCode::UNAUTHORIZED || !self.is_registry(response.url()) {
            return Ok(response);
        }
        let fresh = self
            .credentials
            .authorize(&self.client, &response, self.scope.as_deref())
            .await?;
        *lock(&self.authorization) = Some(fresh.clone());
        self.execute(build(&self.client), Some(fresh)).await
    }

    async fn execute(
        &self,
        request: RequestBuilder,
        authorization: Option<HeaderValue>,
    ) -> Attempt<Response> {
        let mut request = request.build()?;
        if let Some(authorization) = authorization
            && self.is_registry(request.url())
        {
            request.headers_mut().insert(AUTHORIZATION, authorization);
        }
        Ok(self.client.execute(request).await?)
    }

    /// Tells the registry from any other host that it points or redirects to, which must get no credentials.
    fn is_registry(&self, url: &Url) -> bool {
        url.origin() == self.root.origin()
    }
}
