//! Answers a registry's challenge, with a password or with a token from the service that it names.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Client, Response};
use serde::Deserialize;

use super::session::STALL;
use super::setback::{Attempt, Setback, read_document};
use crate::error::Error;
use crate::reference::{Repository, domain_of};

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Credentials {
    username: String,
    password: String,
    /// `username:password` in base64.
    auth: String,
    /// An OAuth refresh token.
    #[serde(rename = "identitytoken")]
    identity_token: String,
    /// A token for the registry itself.
    #[serde(rename = "registrytoken")]
    registry_token: String,
}

/// Credentials by the address of their registry, as clients keep them.
#[derive(Clone, Default)]
pub struct Keyring(pub BTreeMap<String, Credentials>);

impl Keyring {
    pub fn of(&self, repository: &Repository) -> Credentials {
        let found = self
            .0
            .iter()
            .find(|(address, _)| domain_of(address) == Ok(repository.domain()));
        found
            .map(|(_, credentials)| credentials.clone())
            .unwrap_or_default()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Grant {
    token: String,
    access_token: String,
}

fn header(scheme: &str, secret: &str) -> Attempt<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).map_err(|_| {
        Error::Unauthorized("the credentials hold characters that HTTP does not allow".to_owned())
    })?;
    value.set_sensitive(true);
    Ok(value)
}

impl Credentials {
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

    fn basic(&self) -> Attempt<Option<HeaderValue>> {
        let encoded = if self.username.is_empty() {
            self.auth.clone()
        } else {
            BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password))
        };
        (!encoded.is_empty())
            .then(|| header("Basic", &encoded))
            .transpose()
    }

    /// The `Authorization` header with which to repeat a request that got the 401 `refusal`.
    pub(super) async fn answer(
        &self,
        client: &Client,
        refusal: &Response,
        scope: Option<&str>,
    ) -> Attempt<HeaderValue> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
        let challenges: Vec<_> = headers
            .filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok())
            .flatten()
            .collect();
        let Some(bearer) = challenges
            .iter()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return self
                .basic()?
                .ok_or_else(|| Error::Unauthorized("no basic auth credentials".to_owned()).into());
        };
        if !self.registry_token.is_empty() {
            return header("Bearer", &self.registry_token);
        }
        let parameter = |name: &str| {
            bearer
                .params
                .iter()
                .find(|(key, _)| key.eq_ignore_ascii_case(name))
                .map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").unwrap_or_default();
        // The registry may ask for more than we foresaw, such as the repository that a blob is mounted from.
        let demanded = parameter("scope").unwrap_or_default();
        let scopes: BTreeSet<_> = demanded.split_whitespace().chain(scope).collect();
        let mut fields = Vec::from_iter(parameter("service").map(|service| ("service", service)));

        let request = if self.identity_token.is_empty() {
            fields.extend(scopes.into_iter().map(|scope| ("scope", scope.to_owned())));
            client.get(realm).query(&fields).headers(
                self.basic()?
                    .map(|basic| (AUTHORIZATION, basic))
                    .into_iter()
                    .collect(),
            )
        } else {
            let refresh = [
                ("grant_type", "refresh_token"),
                ("refresh_token", &self.identity_token),
                ("client_id", "bulkhead"),
                ("scope", &Vec::from_iter(scopes).join(" ")),
            ];
            fields.extend(refresh.map(|(name, value)| (name, value.to_owned())));
            client.post(realm).form(&fields)
        };
        let response = Setback::unless_success(request.timeout(STALL).send().await?).await?;
        let grant: Grant = super::parse(&read_document(response).await?, "token")?;
        header(
            "Bearer",
            if grant.token.is_empty() {
                &grant.access_token
            } else {
                &grant.token
            },
        )
    }
}
