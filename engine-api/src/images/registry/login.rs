//! `docker login`: asks a registry whether it accepts some credentials.

use super::response::check_status;
use super::retry::{MAX_QUICK_ATTEMPTS, retry};
use super::session::Session;
use super::{Credentials, Registries};
use crate::error::Result;
use crate::reference::{DOCKER_HUB, domain_of};

impl Registries {
    /// Checks the credentials at `address`, or at Docker Hub if that is empty.
    ///
    /// Nothing is kept: the client sends the credentials again with each request.
    pub async fn login(&self, address: &str, credentials: Credentials) -> Result<()> {
        let domain = if address.is_empty() {
            DOCKER_HUB
        } else {
            domain_of(address)?
        };
        let session = Session::connect(&self.origin(domain), None, credentials).await?;
        let root = &session.root;
        let attempt = || async {
            check_status(session.fetch(|client| client.get(root.clone())).await?).await
        };
        retry(MAX_QUICK_ATTEMPTS, attempt)
            .await
            .map_err(|error| error.prefixed(format_args!("login attempt to {root} failed")))?;
        Ok(())
    }
}
