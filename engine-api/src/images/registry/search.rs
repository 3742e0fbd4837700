//! `docker search`, through the one endpoint of Docker's version 1 registry API that is still in use.

use reqwest::Client;
use serde::{Deserialize, Serialize};

use super::response::{check_status, parse, read_document};
use super::retry::{MAX_QUICK_ATTEMPTS, retry};
use super::session::Session;
use super::{Credentials, Registries};
use crate::error::{Context, Error, Result};
use crate::filters::Filters;
use crate::reference::{DOCKER_HUB, OFFICIAL_PREFIX, domain_of, split_domain};

const DEFAULT_LIMIT: usize = 25;
const MAX_LIMIT: usize = 100;

/// A repository that a search has found. The registry's answer and the API's have the same fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SearchResult {
    name: String,
    description: String,
    star_count: u64,
    is_official: bool,
    /// This is always false, because Docker no longer passes on what the registry says.
    #[serde(skip_deserializing)]
    is_automated: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SearchResponse {
    results: Vec<SearchResult>,
}

impl Registries {
    /// Searches Docker Hub, or the registry whose address `term` starts with. The filters are applied here.
    pub async fn search(
        &self,
        term: &str,
        limit: Option<usize>,
        filters: &Filters,
        credentials: &Credentials,
    ) -> Result<Vec<SearchResult>> {
        filters.allow_only(&["is-automated", "is-official", "stars"])?;
        let automated = filters.flag("is-automated")?;
        let official = filters.flag("is-official")?;
        let stars = filters.parsed("stars", |stars| stars.parse().ok())?;
        let min_stars = stars.into_iter().max().unwrap_or(0);
        let limit = limit.filter(|limit| *limit > 0).unwrap_or(DEFAULT_LIMIT);
        if limit > MAX_LIMIT {
            return Err(Error::Invalid(format!(
                "limit {limit} is outside the range of [1, {MAX_LIMIT}]"
            )));
        }
        let mut results = self.fetch_results(term, limit, credentials).await?;
        results.retain(|result| {
            automated.is_none_or(|automated| automated == result.is_automated)
                && official.is_none_or(|official| official == result.is_official)
                && result.star_count >= min_stars
        });
        Ok(results)
    }

    async fn fetch_results(
        &self,
        term: &str,
        limit: usize,
        credentials: &Credentials,
    ) -> Result<Vec<SearchResult>> {
        let (domain, mut query) = split_domain(term);
        if domain == DOCKER_HUB {
            query = query.strip_prefix(OFFICIAL_PREFIX).unwrap_or(query);
        }
        let endpoint = self.search_endpoint(domain_of(domain)?);
        let session = Session::connect(&endpoint, None, endpoint.credentials(credentials)?).await?;
        let url = session
            .root
            .join("../v1/search")
            .context("read the registry's address")?;
        let request =
            |client: &Client| client.get(url.clone()).query(&(("q", query), ("n", limit)));
        let attempt =
            || async { read_document(check_status(session.fetch(request).await?).await?).await };
        let body = retry(MAX_QUICK_ATTEMPTS, attempt)
            .await
            .map_err(|error| error.prefixed(format_args!("search {domain}")))?;
        Ok(parse::<SearchResponse>(&body, "search results")?.results)
    }
}
