//! Credentials, and how they answer a registry's challenge: as they are, or with a token from the service it names.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use http_auth::ChallengeRef;
use oci_client::token_cache::RegistryToken;
use reqwest::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Client, Request, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::redirect;
use super::response::{check_status, parse, read_document};
use super::retry::Attempt;
use super::session::STALL_TIMEOUT;
use crate::error::{Context, Error, Result};
use crate::reference::{Repository, domain_of};

/// Docker's `AuthConfig`, as a client sends it in `X-Registry-Auth`. A field that is not given is empty.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Credentials {
    username: String,
    password: String,
    /// `username:password` in base64, which is used if `username` is empty.
    auth: String,
    /// An OAuth refresh token, which the token service takes in place of a password.
    #[serde(rename = "identitytoken")]
    identity_token: String,
    /// A bearer token that is sent to the registry as it is.
    #[serde(rename = "registrytoken")]
    registry_token: String,
}

impl Credentials {
    /// Takes the credentials as a BuildKit client gives them, where a secret without a user is an identity token.
    pub fn from_secret(username: String, secret: String) -> Self {
        let mut credentials = Self::default();
        if username.is_empty() {
            credentials.identity_token = secret;
        } else {
            credentials.username = username;
            credentials.password = secret;
        }
        credentials
    }
}

/// Credentials by the address of their registry, as clients keep them and send them with a build.
#[derive(Clone, Default)]
pub struct Keyring(pub BTreeMap<String, Credentials>);

impl Keyring {
    /// Returns the credentials for a repository's registry, which are anonymous if there are none.
    pub fn of(&self, repository: &Repository) -> Credentials {
        self.0
            .iter()
            .find(|(address, _)| domain_of(address) == Ok(repository.domain()))
            .map(|(_, credentials)| credentials.clone())
            .unwrap_or_default()
    }
}

/// A `WWW-Authenticate: Bearer` challenge, which says where to get a token.
struct BearerChallenge {
    /// The URL of the token service.
    realm: String,
    /// The registry's name at that service.
    service: Option<String>,
    /// The access that the refused request needs, as scopes separated by spaces.
    scope: String,
}

impl BearerChallenge {
    fn find(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter();
        let challenge: ChallengeRef = headers
            .filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |name: &str| {
            let mut parameters = challenge.params.iter();
            let (_, value) = parameters.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
            Some(value.to_unescaped())
        };
        Some(Self {
            realm: parameter("realm").unwrap_or_default(),
            service: parameter("service"),
            scope: parameter("scope").unwrap_or_default(),
        })
    }
}

/// Whether a 401 names a token service.
pub(super) fn offers_token(refusal: &Response) -> bool {
    BearerChallenge::find(refusal).is_some()
}

/// Parses the token service's answer, which has a `token`, an `access_token` or both.
fn parse_token(body: &[u8]) -> Result<RegistryToken> {
    let mut fields: Map<String, Value> = parse(body, "token")?;
    // oci-client would prefer an empty `token` to a real `access_token`.
    fields.retain(|_, value| value != "");
    serde_json::from_value(fields.into()).context("read the registry's token")
}

fn authorization_header(scheme: &str, secret: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).map_err(|_| {
        Error::Unauthorized("the credentials hold characters that HTTP does not allow".to_owned())
    })?;
    value.set_sensitive(true);
    Ok(value)
}

impl Credentials {
    /// Makes credentials of a user's name and password.
    pub(super) fn password(username: &str, password: &str) -> Self {
        Self {
            username: username.to_owned(),
            password: password.to_owned(),
            ..Self::default()
        }
    }

    pub(super) fn is_anonymous(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the header for HTTP Basic authentication, if these credentials have a password.
    fn basic_header(&self) -> Result<Option<HeaderValue>> {
        let encoded = if self.username.is_empty() {
            self.auth.clone()
        } else {
            BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password))
        };
        if encoded.is_empty() {
            return Ok(None);
        }
        authorization_header("Basic", &encoded).map(Some)
    }

    /// Returns the `Authorization` header with which to repeat a request that got the 401 `refusal`.
    pub(super) async fn authorize(
        &self,
        client: &Client,
        refusal: &Response,
        scope: Option<&str>,
    ) -> Attempt<HeaderValue> {
        let Some(challenge) = BearerChallenge::find(refusal) else {
            let missing = || Error::Unauthorized("no basic auth credentials".to_owned());
            return Ok(self.basic_header()?.ok_or_else(missing)?);
        };
        if !self.registry_token.is_empty() {
            return Ok(authorization_header("Bearer", &self.registry_token)?);
        }
        let service = Url::parse(&challenge.realm)
            .context("read the address of the registry's token service")?;
        let build = || {
            Ok(self
                .token_request(client, &challenge, scope)?
                .timeout(STALL_TIMEOUT))
        };
        let keep_credentials_home = |request: &mut Request| {
            if request.url().origin() != service.origin() {
                request.headers_mut().remove(AUTHORIZATION);
                if request.body().is_some() {
                    return Err(Error::Unauthorized(
                        "the token service redirects to another host, which may not have the identity token".to_owned(),
                    ));
                }
            }
            Ok(())
        };
        let response =
            check_status(redirect::send(client, build, keep_credentials_home).await?).await?;
        let granted = parse_token(&read_document(response).await?)?;
        Ok(authorization_header("Bearer", granted.token())?)
    }

    /// Builds the request to the token service: OAuth's POST for a refresh token, and otherwise a GET.
    fn token_request(
        &self,
        client: &Client,
        challenge: &BearerChallenge,
        scope: Option<&str>,
    ) -> Result<RequestBuilder> {
        // The registry may ask for more than the session's scope, such as the repository that a blob is mounted from.
        let scopes: BTreeSet<_> = challenge.scope.split_whitespace().chain(scope).collect();
        let mut fields = Vec::new();
        if let Some(service) = &challenge.service {
            fields.push(("service", service.as_str()));
        }
        if !self.identity_token.is_empty() {
            let scopes = Vec::from_iter(scopes).join(" ");
            fields.extend([
                ("grant_type", "refresh_token"),
                ("refresh_token", &self.identity_token),
                ("client_id", "bulkhead"),
                ("scope", &scopes),
            ]);
            return Ok(client.post(&challenge.realm).form(&fields));
        }
        fields.extend(scopes.into_iter().map(|scope| ("scope", scope)));
        let request = client.get(&challenge.realm).query(&fields);
        Ok(match self.basic_header()? {
            Some(basic) => request.header(AUTHORIZATION, basic),
            None => request,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_may_have_either_name() {
        for body in [
            r#"{"token": "granted", "expires_in": 60}"#,
            r#"{"access_token": "granted"}"#,
            r#"{"token": "", "access_token": "granted"}"#,
            r#"{"token": null, "access_token": "granted"}"#,
        ] {
            assert_eq!(parse_token(body.as_bytes()).unwrap().token(), "granted");
        }
    }
}
