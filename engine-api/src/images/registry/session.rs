//! An HTTP client for one registry, which authenticates whenever the registry challenges it.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use oci_client::RegistryOperation;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, Request, RequestBuilder, Response, StatusCode, Url};

use super::endpoint::Endpoint;
use super::retry::{Attempt, RetryError};
use super::{Credentials, auth, redirect};
use crate::error::{Context, Error, Result};
use crate::images::http_client::{self, Trust};
use crate::lock;
use crate::reference::Repository;

/// How long a server may stay silent where it has nothing to fetch or compute.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a server may take to begin a manifest or a blob. A pull-through cache first fetches all of it.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// How many hosts may challenge one request: the registry, and one that it redirects to.
const MAX_CHALLENGES: usize = 2;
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
    /// The answer to each host's latest challenge, with a URL of that host. It is sent there until it is refused.
    authorizations: Mutex<Vec<(Url, HeaderValue)>>,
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
        let trust = endpoint.trust(&root).await;
        let client = http_client::builder(endpoint.certificates()?, trust)?
            .connect_timeout(CONNECT_TIMEOUT)
            .build()
            .context("set up an HTTP client")?;
        let ping = |root: &Url| client.get(root.clone()).timeout(STALL_TIMEOUT).send();
        let mut reached = ping(&root).await;
        if reached.is_err()
            && trust == Trust::Anyone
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
            authorizations: Mutex::default(),
        })
    }

    /// Sends the request that `build` makes, and once more with fresh authorization for each host that challenges it.
    ///
    /// Any request may be challenged, since tokens expire during a transfer.
    pub async fn send(&self, build: impl Fn(&Client) -> RequestBuilder) -> Attempt<Response> {
        let mut challengers = Vec::new();
        loop {
            let authorize = |request: &mut Request| {
                self.add_authorization(request);
                Ok(())
            };
            let response =
                redirect::send(&self.client, || Ok(build(&self.client)), authorize).await?;
            let (url, status) = (response.url().clone(), response.status());
            let is_new = challengers.len() < MAX_CHALLENGES && !challengers.contains(&url.origin());
            let is_challenge = status == StatusCode::UNAUTHORIZED && is_new;
            let fresh = if self.is_registry(&url) {
                if !is_challenge {
                    return Ok(response);
                }
                self.credentials
                    .authorize(&self.client, &response, self.scope.as_deref())
                    .await?
            } else if is_challenge && auth::offers_token(&response) {
                // Some registries redirect to another, which wants a token of its own. It gets an anonymous one.
                Credentials::default()
                    .authorize(&self.client, &response, None)
                    .await?
            } else if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status) {
                // A signed URL may have expired, and the registry gives the next attempt a new one.
                return Err(RetryError::transient(Error::Internal(format!(
                    "the registry redirects to {}, which answered {status}",
                    url.host_str().unwrap_or_default()
                ))));
            } else {
                return Ok(response);
            };
            challengers.push(url.origin());
            let mut authorizations = lock(&self.authorizations);
            authorizations.retain(|(other, _)| other.origin() != url.origin());
            authorizations.push((url, fresh));
        }
    }

    /// Does as [`send`](Self::send) for a request that has no body, and gives up on a server that does not answer.
    pub async fn fetch(&self, build: impl Fn(&Client) -> RequestBuilder) -> Attempt<Response> {
        tokio::time::timeout(ANSWER_TIMEOUT, self.send(build))
            .await
            .map_err(|_| {
                Error::Internal(format!(
                    "the registry did not answer in {} s",
                    ANSWER_TIMEOUT.as_secs()
                ))
            })?
    }

    fn add_authorization(&self, request: &mut Request) {
        let authorizations = lock(&self.authorizations);
        if let Some((_, value)) = authorizations
            .iter()
            .find(|(url, _)| url.origin() == request.url().origin())
        {
            request.headers_mut().insert(AUTHORIZATION, value.clone());
        }
    }

    /// Tells the registry from any other host that it points or redirects to, which must get no credentials.
    fn is_registry(&self, url: &Url) -> bool {
        url.origin() == self.root.origin()
    }
}
