//! What a registry is asked without an image changing hands: login, search, and what a name stands for.

use serde::{Deserialize, Serialize};

use super::session::{Intent, Session};
use super::setback::{Setback, persevere, read_document};
use super::{Credentials, Descriptor, Registries, Registry, parse};
use crate::error::{Context, Error, Result};
use crate::filters::Filters;
use crate::images::{Platform, Reference};
use crate::reference::{DOCKER_HUB, domain_of, split_domain};

/// Somebody is waiting for the answer.
const ATTEMPTS: u32 = 2;
const DEFAULT_HITS: usize = 25;
const MAX_HITS: usize = 100;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hit {
    name: String,
    description: String,
    star_count: u64,
    is_official: bool,
    /// Docker no longer passes this on.
    #[serde(skip_deserializing)]
    is_automated: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hits {
    results: Vec<Hit>,
}

impl Registries {
    /// Checks the credentials, and keeps nothing: the client sends them again with each request.
    pub async fn login(&self, address: &str, credentials: Credentials) -> Result<()> {
        let domain = if address.is_empty() {
            DOCKER_HUB
        } else {
            domain_of(address)?
        };
        let session = Session::connect(&self.origin(domain), Intent::Ask, credentials).await?;
        let attempt = || async {
            Setback::unless_success(
                session
                    .send(|client| client.get(session.root.clone()))
                    .await?,
            )
            .await
        };
        let outcome = persevere(ATTEMPTS, drop, attempt).await;
        outcome.map(drop).map_err(|error| {
            error.prefixed(format_args!("login attempt to {} failed", session.root))
        })
    }

    /// A `term` that starts with a registry's address is looked for there.
    pub async fn search(
        &self,
        term: &str,
        limit: Option<usize>,
        filters: &Filters,
        given: &Credentials,
    ) -> Result<Vec<Hit>> {
        filters.allow_only(&["is-automated", "is-official", "stars"])?;
        let (automated, official) = (filters.flag("is-automated")?, filters.flag("is-official")?);
        let stars = filters
            .parsed("stars", |stars| stars.parse().ok())?
            .into_iter()
            .max()
            .unwrap_or(0);
        let limit = limit.filter(|limit| *limit > 0).unwrap_or(DEFAULT_HITS);
        if limit > MAX_HITS {
            return Err(Error::Invalid(format!(
                "limit {limit} is outside the range of [1, {MAX_HITS}]"
            )));
        }
        let (domain, words) = split_domain(term);
        let words = words
            .strip_prefix("library/")
            .filter(|_| domain == DOCKER_HUB)
            .unwrap_or(words);
        let endpoint = self.search_endpoint(domain_of(domain)?);
        let session =
            Session::connect(&endpoint, Intent::Ask, endpoint.credentials(given)?).await?;
        let url = session
            .root
            .join("../v1/search")
            .context("read the registry's address")?;
        let attempt = || async {
            let answer = session
                .send(|client| client.get(url.clone()).query(&(("q", words), ("n", limit))))
                .await?;
            read_document(Setback::unless_success(answer).await?).await
        };
        let body = persevere(ATTEMPTS, drop, attempt)
            .await
            .map_err(|error| error.prefixed(format_args!("search {domain}")))?;
        let mut hits = parse::<Hits>(&body, "search results")?.results;
        hits.retain(|hit| {
            automated != Some(true)
                && official.is_none_or(|official| official == hit.is_official)
                && hit.star_count >= stars
        });
        Ok(hits)
    }

    /// What the name leads to, and the platforms that it has images for. Mirrors are asked first.
    pub async fn inspect(
        &self,
        name: &Reference,
        given: &Credentials,
    ) -> Result<(Descriptor, Vec<Platform>)> {
        let mut endpoints = self.endpoints(name.repository.domain()).into_iter();
        let mut outcome = Err(Error::Internal("there is no registry to ask".to_owned()));
        while outcome.is_err()
            && let Some(endpoint) = endpoints.next()
        {
            let attempt = async {
                Registry::to_pull(&endpoint, &name.repository, given)
                    .await?
                    .inspect(name)
                    .await
            };
            outcome = attempt.await;
        }
        outcome
    }
}

impl Registry<'_> {
    async fn inspect(&self, name: &Reference) -> Result<(Descriptor, Vec<Platform>)> {
        let (descriptor, mut document) = self.manifest(name, &name.version).await?;
        let platforms = match document.manifests.take() {
            Some(entries) => entries
                .into_iter()
                .filter_map(|entry| entry.platform)
                .collect(),
            None => vec![parse(
                self.config(&document.into_manifest()?.config)
                    .await?
                    .as_bytes(),
                "image configuration",
            )?],
        };
        Ok((descriptor, platforms))
    }
}
