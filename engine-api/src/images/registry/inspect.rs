//! `GET /distribution/NAME/json`: asks a registry what a name stands for, without pulling it.

use super::endpoint::Endpoint;
use super::response::parse;
use super::{Credentials, Descriptor, Registries, RepositoryClient};
use crate::error::Result;
use crate::images::Platform;
use crate::reference::Reference;

impl Registries {
    /// Returns the manifest or index that `name` leads to, and the platforms that it has images for.
    ///
    /// Mirrors are asked first. If they all fail, the answer is that of the registry itself.
    pub async fn inspect(
        &self,
        name: &Reference,
        credentials: &Credentials,
    ) -> Result<(Descriptor, Vec<Platform>)> {
        let domain = name.repository.domain();
        for mirror in self.mirrors_of(domain) {
            match inspect_at(&mirror, name, credentials).await {
                Ok(found) => return Ok(found),
                Err(error) => tracing::debug!("inspect {name} at {}: {error}", mirror.url),
            }
        }
        inspect_at(&self.origin(domain), name, credentials).await
    }
}

async fn inspect_at(
    endpoint: &Endpoint,
    name: &Reference,
    credentials: &Credentials,
) -> Result<(Descriptor, Vec<Platform>)> {
    let client = RepositoryClient::for_pull(endpoint, &name.repository, credentials).await?;
    let (descriptor, mut document) = client.manifest(name, &name.version).await?;
    if let Some(entries) = document.manifests.take() {
        let platforms = entries.into_iter().filter_map(|entry| entry.platform);
        return Ok((descriptor, platforms.collect()));
    }
    // A manifest does not name its platform, but the configuration has the same fields at its top level.
    let config = client.config(&document.into_manifest()?.config).await?;
    let platform = parse(config.as_bytes(), "image configuration")?;
    Ok((descriptor, vec![platform]))
}
