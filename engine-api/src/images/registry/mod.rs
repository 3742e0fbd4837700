//! A client of one repository in one registry. Nothing that it returns is unbounded or unverified.

mod auth;
mod endpoint;
mod manifest;
mod questions;
mod session;
mod setback;
mod upload;

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use reqwest::header::{ACCEPT, CONTENT_RANGE, LINK, RANGE};
use reqwest::{Client, Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use self::auth::{Credentials, Keyring};
use self::endpoint::Endpoint;
pub use self::endpoint::Registries;
use self::manifest::Choice;
pub use self::manifest::{Descriptor, Document, Manifest};
use self::session::{Intent, Session};
pub use self::setback::MAX_DOCUMENT;
use self::setback::{Attempt, Setback, persevere, read_document};
pub use self::upload::Delivery;
use super::{Platform, Reference, Version};
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};
use crate::go_json;
use crate::reference::Repository;

const MAX_INDEX_DEPTH: usize = 4;
const MAX_TAG_PAGES: usize = 1000;
const ATTEMPTS: u32 = 5;

pub enum Transfer {
    /// The bytes so far.
    Moved(u64),
    Retrying(Duration),
}

fn parse<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T> {
    go_json::from_slice(body).context(format_args!("read the registry's {what}"))
}

fn verify(found: &Digest, expected: &Digest, what: &str) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Internal(format!(
        "{what} verification failed for digest {expected}: the registry sent {found}"
    )))
}

pub struct Registry<'a> {
    session: Session,
    /// Up to and including `/v2/NAME/`.
    base: Url,
    pub repository: &'a Repository,
    /// A mirror that is in trouble is not waited for long, since there is somewhere else to go.
    document_attempts: u32,
}

impl<'a> Registry<'a> {
    pub async fn to_pull(
        endpoint: &Endpoint,
        repository: &'a Repository,
        given: &Credentials,
    ) -> Result<Self> {
        Self::connect(endpoint, repository, Intent::Pull(repository), given).await
    }

    pub async fn to_push(
        endpoint: &Endpoint,
        repository: &'a Repository,
        given: &Credentials,
    ) -> Result<Self> {
        Self::connect(endpoint, repository, Intent::Push(repository), given).await
    }

    async fn connect(
        endpoint: &Endpoint,
        repository: &'a Repository,
        intent: Intent<'_>,
        given: &Credentials,
    ) -> Result<Self> {
        let session = Session::connect(endpoint, intent, endpoint.credentials(given)?).await?;
        let base = session
            .root
            .join(&format!("{}/", repository.path()))
            .context("read the repository's address")?;
        let document_attempts = if endpoint.is_mirror { 2 } else { ATTEMPTS };
        Ok(Self {
            session,
            base,
            repository,
            document_attempts,
        })
    }

    fn url(&self, path: &str) -> Result<Url> {
        let url = self
            .base
            .join(path)
            .ok()
            .filter(|url| url.origin() == self.base.origin());
        url.ok_or_else(|| Error::Internal(format!("the registry points outside itself, to {path}")))
    }

    /// One GET from byte `offset`.
    async fn get(&self, path: &str, offset: u64) -> Attempt<Response> {
        let url = self.url(path)?;
        let request = |client: &Client| {
            let request = client.get(url.clone()).header(ACCEPT, manifest::ACCEPTED);
            if offset > 0 {
                request.header(RANGE, format!("bytes={offset}-"))
            } else {
                request
            }
        };
        Setback::unless_success(self.session.send(request).await?).await
    }

    /// The body, and where the next page is.
    async fn document(&self, path: &str) -> Result<(Vec<u8>, Option<String>)> {
        let attempt = || async {
            let response = self.get(path, 0).await?;
            let link = response
                .headers()
                .get(LINK)
                .and_then(|link| link.to_str().ok()?.strip_prefix('<')?.split_once('>'));
            let next = link.map(|(next, _)| next.to_owned());
            Ok((read_document(response).await?, next))
        };
        persevere(self.document_attempts, drop, attempt).await
    }

    /// Registries do not tell a private repository from a missing one.
    fn explain_refusal(&self, error: Error, name: &str) -> Error {
        match error {
            Error::NotFound(_) => error.prefixed(format_args!("manifest for {name} not found")),
            Error::Unauthorized(said) => Error::NotFound(format!(
                "pull access denied for {}, repository does not exist or may require 'docker login': {said}",
                self.repository.familiar()
            )),
            other => other,
        }
    }

    pub async fn tags(&self) -> Result<Vec<Version>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Page {
            tags: Vec<String>,
        }
        let (mut tags, mut next) = (Vec::new(), Some("tags/list".to_owned()));
        for _ in 0..MAX_TAG_PAGES {
            let Some(path) = next else { return Ok(tags) };
            let page = self
                .document(&path)
                .await
                .map_err(|error| self.explain_refusal(error, &self.repository.familiar()))?;
            tags.extend(
                parse::<Page>(&page.0, "tag list")?
                    .tags
                    .iter()
                    .map(|tag| tag.parse())
                    .collect::<Result<Vec<_>>>()?,
            );
            next = page.1;
        }
        Err(Error::Internal(format!(
            "the tag list is over the limit of {MAX_TAG_PAGES} pages"
        )))
    }

    /// A manifest or index that `reference` has led to.
    async fn manifest(
        &self,
        reference: &Reference,
        version: &Version,
    ) -> Result<(Descriptor, Document)> {
        let fetched = self.document(&format!("manifests/{version}")).await;
        let (body, _) =
            fetched.map_err(|error| self.explain_refusal(error, &reference.familiar()))?;
        let document: Document = parse(&body, "manifest")?;
        let descriptor = Descriptor::of(document.media_type(), &body);
        if let Version::Digest(expected) = version {
            verify(&descriptor.digest, expected, "manifest")?;
        }
        Ok((descriptor, document))
    }

    /// The digest that the name leads to, and the manifest for `platform` under it.
    pub async fn resolve(
        &self,
        reference: &Reference,
        platform: &Platform,
    ) -> Result<(Digest, Manifest)> {
        let (mut version, mut outermost) = (reference.version.clone(), None);
        for _ in 0..MAX_INDEX_DEPTH {
            let (found, document) = self.manifest(reference, &version).await?;
            let outermost = outermost.get_or_insert(found.digest);
            match document.choose(platform)? {
                Choice::Image(manifest) => return Ok((outermost.clone(), manifest)),
                Choice::Follow(digest) => version = Version::Digest(digest),
            }
        }
        Err(Error::Internal(format!(
            "the image's indexes are nested over the limit of {MAX_INDEX_DEPTH}"
        )))
    }

    pub async fn config(&self, config: &Descriptor) -> Result<String> {
        let (body, _) = self
            .document(&format!("blobs/{}", config.digest))
            .await
            .map_err(|error| error.prefixed("fetch the image's configuration"))?;
        verify(&Digest::of(&body), &config.digest, "image config")?;
        String::from_utf8(body).context("read the image's configuration")
    }

    /// Writes a blob to `file`, going on from where a broken connection left off.
    pub async fn download(
        &self,
        blob: &Descriptor,
        file: &mut File,
        report: impl Fn(Transfer),
    ) -> Result<()> {
        let (mut hasher, mut failures) = (Hasher::default(), 0);
        loop {
            let before = hasher.length;
            let Err(setback) = self.download_rest(blob, file, &mut hasher, &report).await else {
                break;
            };
            // A transfer that gets somewhere is worth keeping up, however often it breaks.
            failures = if hasher.length > before {
                1
            } else {
                failures + 1
            };
            let wait = setback
                .wait(failures, ATTEMPTS)
                .map_err(|error| error.prefixed(format_args!("download layer {}", blob.digest)))?;
            report(Transfer::Retrying(wait));
            tokio::time::sleep(wait).await;
        }
        verify(&hasher.finish(), &blob.digest, "filesystem layer")
    }

    async fn download_rest(
        &self,
        blob: &Descriptor,
        file: &mut File,
        hasher: &mut Hasher,
        report: &impl Fn(Transfer),
    ) -> Attempt<()> {
        let mut response = self
            .get(&format!("blobs/{}", blob.digest), hasher.length)
            .await?;
        // A server may ignore the range, and start again from the first byte.
        let range = response
            .headers()
            .get(CONTENT_RANGE)
            .and_then(|range| range.to_str().ok()?.strip_prefix("bytes ")?.split_once('-'));
        let mut repeated = hasher
            .length
            .saturating_sub(range.and_then(|(start, _)| start.parse().ok()).unwrap_or(0));
        while hasher.length < blob.size {
            let Some(chunk) = response.chunk().await? else {
                return Err(Setback::Passing(
                    Error::Internal(format!(
                        "it ends after {} of {} bytes",
                        hasher.length, blob.size
                    )),
                    None,
                ));
            };
            let skipped = chunk.len().min(repeated.try_into().unwrap_or(usize::MAX));
            repeated -= skipped as u64;
            file.write_all(&chunk[skipped..])
                .context("write the layer")?;
            hasher.update(&chunk[skipped..]);
            report(Transfer::Moved(hasher.length));
        }
        Ok(())
    }
}
