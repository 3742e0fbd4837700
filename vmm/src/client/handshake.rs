//! How the daemon learns a runner's version and abilities, and refuses a request that the runner cannot serve.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::{Failure, Reply};
use tokio::sync::OnceCell;

use super::Runner;
use super::directory::RunnerDirectory;
use crate::runner::protocol::{Ability, Hello, Request};

/// How long a request that needs the runner's abilities waits for them. Only a stopped runner takes that long.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// A runner's [`Hello`], once it is known.
#[derive(Clone)]
pub(super) struct Handshake(Arc<OnceCell<Hello>>);

impl Handshake {
    /// For a runner that this daemon has spawned. The two are the same binary, so each knows the other's version and
    /// abilities without a message, and a start pays nothing for them.
    pub fn for_spawned(pid: u32) -> Self {
        let hello = Hello::current();
        tracing::debug!(
            "spawned runner {pid}, of protocol version {}",
            hello.version
        );
        Self(Arc::new(OnceCell::from(hello)))
    }

    /// For a runner that an earlier daemon has spawned. The exchange runs in the background, so that a runner that is
    /// stopped or hung does not hold up its adoption.
    pub fn for_adopted(pid: u32, directory: RunnerDirectory) -> Self {
        let handshake = Self(Arc::default());
        let pending = handshake.clone();
        tokio::spawn(async move {
            match pending.complete(&directory).await {
                Ok(Hello { version, abilities }) => tracing::debug!(
                    "adopted runner {pid}, of protocol version {version}, with the abilities {abilities:?}"
                ),
                Err(error) => tracing::debug!("ask runner {pid} for its version: {error}"),
            }
        });
        handshake
    }

    /// Returns the runner's [`Hello`]. It asks for that unless an exchange has succeeded or is under way.
    async fn complete(&self, directory: &RunnerDirectory) -> io::Result<&Hello> {
        let exchange = async || {
            let request = Request::Hello(Hello::current());
            let mut connection = directory.send(&request, &[]).await?;
            let reply: Reply<Hello> = connection.reader.frame().await?.message()?;
            // Only a runner from before this request refuses it.
            Ok(reply.unwrap_or_else(|_| Hello::version_1()))
        };
        self.0.get_or_try_init(exchange).await
    }
}

impl Runner {
    /// Returns the version of the protocol that the runner speaks. Just after an adoption, it waits for the runner.
    pub async fn version(&self) -> Reply<u32> {
        Ok(self.hello().await?.version)
    }

    /// Fails, with advice for the user, unless the runner has `ability`.
    pub async fn require(&self, ability: Ability) -> Reply<()> {
        // What even the oldest runner can do need not wait for the handshake.
        if !self.handshake.0.initialized() && Ability::VERSION_1.contains(&ability) {
            return Ok(());
        }
        let Hello { version, abilities } = self.hello().await?;
        if abilities.contains(&ability) {
            return Ok(());
        }
        Err(Failure::other(format!(
            "the container was started by another release of Bulkhead, and its runner (protocol version {version}) \
             does not support {ability}; restart the container to use that"
        )))
    }

    async fn hello(&self) -> Reply<&Hello> {
        let hello = self.handshake.complete(&self.directory);
        match tokio::time::timeout(HANDSHAKE_TIMEOUT, hello).await {
            Ok(Ok(hello)) => Ok(hello),
            Ok(Err(error)) => Err(self.directory.explain(error).await),
            Err(_) => Err(Failure::other("the container's runner did not answer")),
        }
    }
}
