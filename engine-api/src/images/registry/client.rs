//! The client of one repository, and its requests for documents: tag lists, manifests and configurations.
//!
//! `download.rs` and `upload.rs` add the transfers of blobs.

use std::time::Duration;

use oci_client::RegistryOperation;
use reqwest::header::{ACCEPT, HeaderName, LINK, RANGE};
use reqwest::{Client, Response, Url};
use serde::Deserialize;

use super::Credentials;
use super::endpoint::Endpoint;
use super::manifest::{ACCEPTED_MEDIA_TYPES, Descriptor, Manifest, ManifestOrIndex, Selection};
use super::response::{check_status, header_text, parse, read_document, verify_digest};
use super::retry::{Attempt, MAX_ATTEMPTS, MAX_QUICK_ATTEMPTS, retry};
use super::session::{Scope, Session};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::Platform;
use crate::reference::{Reference, Repository, Version};

const MAX_INDEX_DEPTH: usize = 4;
const MAX_TAG_PAGES: usize = 1000;

/// What a download or an upload reports.
pub enum TransferProgress {
    /// This many bytes have been transferred so far.
    Bytes(u64),
    /// The transfer has failed, and is tried again after this delay.
    Retrying(Duration),
}

/// A connection to one repository, at its registry or at a mirror.
pub struct RepositoryClient<'a> {
    pub repository: &'a Repository,
    pub(super) session: Session,
    /// The repository's URL, up to and including `/v2/NAME/`.
    base: Url,
    /// How often a document is asked for. A mirror gets few attempts, since there is somewhere else to go.
    document_attempts: u32,
}

/// A response that was small enough to hold in memory.
struct Document {
    body: Vec<u8>,
    /// The target of the `Link` header, which a paginated list has on all but its last page.
    next_page: Option<String>,
}

impl<'a> RepositoryClient<'a> {
    /// Connects with leave to read. `credentials` are the API client's, which the endpoint's settings may replace.
    pub async fn for_pull(
        endpoint: &Endpoint,
        repository: &'a Repository,
        credentials: &Credentials,
    ) -> Result<Self> {
        Self::connect(endpoint, repository, RegistryOperation::Pull, credentials).await
    }

    /// Connects with leave to read and write.
    pub async fn for_push(
        endpoint: &Endpoint,
        repository: &'a Repository,
        credentials: &Credentials,
    ) -> Result<Self> {
        Self::connect(endpoint, repository, RegistryOperation::Push, credentials).await
    }

    async fn connect(
        endpoint: &Endpoint,
        repository: &'a Repository,
        operation: RegistryOperation,
        credentials: &Credentials,
    ) -> Result<Self> {
        let scope = Scope {
            repository,
            operation,
        };
        let credentials = endpoint.credentials(credentials)?;
        let session = Session::connect(endpoint, Some(scope), credentials).await?;
        let base = session
            .root
            .join(&format!("{}/", repository.path()))
            .context("read the repository's address")?;
        let document_attempts = if endpoint.is_mirror {
            MAX_QUICK_ATTEMPTS
        } else {
            MAX_ATTEMPTS
        };
        Ok(Self {
            repository,
            session,
            base,
            document_attempts,
        })
    }

    /// Resolves `path` against the repository's URL. It may come from the registry, so it must stay on that host.
    pub(super) fn url(&self, path: &str) -> Result<Url> {
        match self.base.join(path) {
            Ok(url) if url.origin() == self.base.origin() => Ok(url),
            _ => Err(Error::Internal(format!(
                "the registry points outside itself, to {path}"
            ))),
        }
    }

    /// Makes one GET request, for the bytes from `offset` on.
    pub(super) async fn get(&self, path: &str, offset: u64) -> Attempt<Response> {
        let url = self.url(path)?;
        let request = |client: &Client| {
            let request = client
                .get(url.clone())
                .header(ACCEPT, ACCEPTED_MEDIA_TYPES.join(", "));
            if offset > 0 {
                request.header(RANGE, format!("bytes={offset}-"))
            } else {
                request
            }
        };
        check_status(self.session.fetch(request).await?).await
    }

    /// Asks which digest `version` has, with a request that Docker Hub does not count as a pull. Returns `None` if the
    /// registry does not say, for whatever reason.
    pub async fn digest_of(&self, version: &Version) -> Option<Digest> {
        const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");
        let url = self.url(&format!("manifests/{version}")).ok()?;
        let request = |client: &Client| {
            client
                .head(url.clone())
                .header(ACCEPT, ACCEPTED_MEDIA_TYPES.join(", "))
        };
        let response = self
            .session
            .fetch(request)
            .await
            .ok()?
            .error_for_status()
            .ok()?;
        match version {
            Version::Digest(digest) => Some(digest.clone()),
            Version::Tag(_) => header_text(&response, CONTENT_DIGEST)?.parse().ok(),
        }
    }

    async fn document(&self, path: &str) -> Result<Document> {
        let attempt = || async {
            let response = self.get(path, 0).await?;
            let next_page = header_text(&response, LINK)
                .and_then(|link| link.strip_prefix('<')?.split_once('>'))
                .map(|(target, _parameters)| target.to_owned());
            let body = read_document(response).await?;
            Ok(Document { body, next_page })
        };
        retry(self.document_attempts, attempt).await
    }

    /// Gives a 404 or a 401 Docker's wording. Registries do not tell a private repository from a missing one.
    fn explain_refusal(&self, error: Error, name: &str) -> Error {
        match error {
            Error::NotFound(_) => error.prefixed(format_args!("manifest for {name} not found")),
            Error::Unauthorized(message) => Error::NotFound(format!(
                "pull access denied for {}, repository does not exist or may require 'docker login': {message}",
                self.repository.familiar()
            )),
            other => other,
        }
    }

    /// Lists all the repository's tags.
    pub async fn tags(&self) -> Result<Vec<Version>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct TagList {
            tags: Vec<String>,
        }
        let mut tags = Vec::new();
        let mut next_page = Some("tags/list".to_owned());
        for _ in 0..MAX_TAG_PAGES {
            let Some(path) = next_page else {
                return Ok(tags);
            };
            let page = self
                .document(&path)
                .await
                .map_err(|error| self.explain_refusal(error, &self.repository.familiar()))?;
            for tag in parse::<TagList>(&page.body, "tag list")?.tags {
                tags.push(tag.parse()?);
            }
            next_page = page.next_page;
        }
        Err(Error::Internal(format!(
            "the tag list is over the limit of {MAX_TAG_PAGES} pages"
        )))
    }

    /// Fetches the manifest or index at `version`. Errors name `reference`, which is what the user asked for.
    pub(super) async fn manifest(
        &self,
        reference: &Reference,
        version: &Version,
    ) -> Result<(Descriptor, ManifestOrIndex)> {
        let Document { body, .. } = self
            .document(&format!("manifests/{version}"))
            .await
            .map_err(|error| self.explain_refusal(error, &reference.familiar()))?;
        let manifest: ManifestOrIndex = parse(&body, "manifest")?;
        let descriptor = Descriptor::of(manifest.media_type(), &body);
        if let Version::Digest(expected) = version {
            verify_digest(&descriptor.digest, expected, "manifest")?;
        }
        Ok((descriptor, manifest))
    }

    /// Returns the digest that `reference` leads to, which may be an index's, and the manifest for `platform` in it.
    pub async fn resolve(
        &self,
        reference: &Reference,
        platform: &Platform,
    ) -> Result<(Digest, Manifest)> {
        let mut version = reference.version.clone();
        let mut outermost = None;
        for _ in 0..MAX_INDEX_DEPTH {
            let (descriptor, document) = self.manifest(reference, &version).await?;
            let outermost = outermost.get_or_insert(descriptor.digest);
            match document.select(platform)? {
                Selection::Manifest(manifest) => return Ok((outermost.clone(), manifest)),
                Selection::IndexEntry(digest) => version = Version::Digest(digest),
            }
        }
        Err(Error::Internal(format!(
            "the image's indexes are nested over the limit of {MAX_INDEX_DEPTH}"
        )))
    }

    /// Fetches and verifies an image's configuration.
    pub async fn config(&self, config: &Descriptor) -> Result<String> {
        let Document { body, .. } = self
            .document(&format!("blobs/{}", config.digest))
            .await
            .map_err(|error| error.prefixed("fetch the image's configuration"))?;
        verify_digest(&Digest::of(&body), &config.digest, "image config")?;
        String::from_utf8(body).context("read the image's configuration")
    }
}
