//! A connection to a registry, which proves who we are whenever the registry asks.

use std::sync::Mutex;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};

use super::Credentials;
use super::endpoint::{Endpoint, is_loopback};
use super::setback::Attempt;
use crate::error::{Context, Result};
use crate::images::{Repository, http_client};
use crate::lock;

/// How long a server may stay silent.
pub const STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum Intent<'a> {
    Ask,
    Pull(&'a Repository),
    Push(&'a Repository),
}

pub struct Session {
    client: Client,
    /// Up to and including `/v2/`.
    pub root: Url,
    credentials: Credentials,
    scope: Option<String>,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Session {
    /// Finds the scheme that the endpoint speaks, and fails at once if it cannot be reached.
    pub async fn connect(
        endpoint: &Endpoint,
        intent: Intent<'_>,
        credentials: Credentials,
    ) -> Result<Self> {
        let mut root =
            Url::parse(&format!("{}v2/", endpoint.url)).context("read the registry's address")?;
        let mut roots = endpoint.authorities()?;
        if !endpoint.insecure {
            roots.extend(http_client::host_roots());
        }
        let builder = http_client::builder(roots)
            .user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(STALL / 2)
            .tls_danger_accept_invalid_certs(endpoint.insecure);
        let builder = if is_loopback(&root) {
            builder.no_proxy()
        } else {
            builder
        };
        let (builder, scope) = match intent {
            Intent::Ask => (builder.read_timeout(STALL), None),
            Intent::Pull(from) => (
                builder.read_timeout(STALL),
                Some(format!("repository:{}:pull", from.path())),
            ),
            // A read timeout would run while a long body is still going out, so these requests bring their own.
            Intent::Push(to) => (builder, Some(format!("repository:{}:pull,push", to.path()))),
        };
        let client = builder.build().context("set up an HTTP client")?;

        let mut reached = client.get(root.clone()).timeout(STALL).send().await;
        if reached.is_err()
            && endpoint.insecure
            && root.scheme() == "https"
            && root.set_scheme("http").is_ok()
        {
            reached = client.get(root.clone()).timeout(STALL).send().await;
        }
        reached.context("reach the registry")?;
        Ok(Self {
            client,
            root,
            credentials,
            scope,
            authorization: Mutex::default(),
        })
    }

    /// One request, repeated with fresh credentials if it is challenged: tokens expire during a transfer. Another host,
    /// to which the registry points or redirects us, has no claim on them.
    pub async fn send(&self, build: impl Fn(&Client) -> RequestBuilder) -> Attempt<Response> {
        let is_ours = |url: &Url| url.origin() == self.root.origin();
        let send = |authorization: Option<HeaderValue>| {
            let mut request = build(&self.client).build()?;
            let authorization = authorization.filter(|_| is_ours(request.url()));
            request
                .headers_mut()
                .extend(authorization.map(|value| (AUTHORIZATION, value)));
            Attempt::Ok(self.client.execute(request))
        };
        let known = lock(&self.authorization).clone();
        let response = send(known)?.await?;
        if response.status() != StatusCode::UNAUTHORIZED || !is_ours(response.url()) {
            return Ok(response);
        }
        let answer = self
            .credentials
            .answer(&self.client, &response, self.scope.as_deref())
            .await?;
        *lock(&self.authorization) = Some(answer.clone());
        Ok(send(Some(answer))?.await?)
    }
}
