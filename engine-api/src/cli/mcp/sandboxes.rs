//! The containers that one session has made, which are the only ones that its model can name.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, anyhow, bail};
use bollard_stubs::models::ImageInspect;
use futures_util::future::join_all;
use hyper::{Method, StatusCode};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};

use super::options::{DEFAULT_LIMITS, Options};
use crate::cli::client::{Body, Client, Refusal, check_status, escape};
use crate::cli::containers::Forks;
use crate::lock;

/// How much of a container's id is a sandbox's id, as in `docker ps`.
const SHORT_ID_LENGTH: usize = 12;
/// The main process of a sandbox that is given no command. Not every `sleep` knows `infinity`.
const IDLE_COMMAND: &str = "exec sleep 2147483647";

/// The answer to a request that creates something.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Created {
    pub id: String,
}

/// What the model is told of a sandbox.
#[derive(Serialize, JsonSchema)]
pub struct Description {
    /// The id by which the other tools name it.
    sandbox: String,
    image: String,
    /// running, suspended (it wakes when used) or exited.
    state: String,
    /// When it is removed, with its files.
    expires_at: Option<String>,
}

/// One of the session's containers.
struct Owned {
    id: String,
    /// Counts it against `--max-sandboxes`.
    _place: OwnedSemaphorePermit,
}

pub struct Sandboxes {
    pub client: Client,
    pub options: Options,
    template: Value,
    /// The containers, by the ids that the model knows.
    owned: Mutex<BTreeMap<String, Owned>>,
    places: Arc<Semaphore>,
    /// Is held for reading while containers are being made, so that the end of the session misses none.
    making: RwLock<()>,
}

/// Whether the daemon has answered with this status.
pub fn has_status(error: &anyhow::Error, status: StatusCode) -> bool {
    error
        .downcast_ref()
        .is_some_and(|refusal: &Refusal| refusal.status == status)
}

impl Sandboxes {
    pub fn new(client: Client, options: Options, template: Value) -> Self {
        Self {
            client,
            template,
            owned: Mutex::default(),
            places: Arc::new(Semaphore::new(
                options.max_sandboxes.min(Semaphore::MAX_PERMITS),
            )),
            making: RwLock::default(),
            options,
        }
    }

    /// Returns the route of the container that the model calls `sandbox`.
    pub fn route(&self, sandbox: &str) -> anyhow::Result<String> {
        let route = lock(&self.owned)
            .get(sandbox)
            .map(|owned| format!("/containers/{}", owned.id));
        route.with_context(|| {
            format!("There is no sandbox {sandbox:?}. sandbox_list shows yours, and sandbox_create makes a new one.")
        })
    }

    async fn take_places(&self, count: u32) -> anyhow::Result<OwnedSemaphorePermit> {
        // This frees the places of those that have expired.
        self.list().await?;
        self.places.clone().try_acquire_many_owned(count).map_err(|_| {
            let (most, free) = (self.options.max_sandboxes, self.places.available_permits());
            anyhow!("You may have {most} sandboxes, and have room for {free} more. Remove some with sandbox_remove.")
        })
    }

    /// Makes the container with this id the session's, and returns the model's id for it.
    fn adopt(&self, id: String, place: OwnedSemaphorePermit) -> String {
        let sandbox: String = id.chars().take(SHORT_ID_LENGTH).collect();
        lock(&self.owned).insert(sandbox.clone(), Owned { id, _place: place });
        sandbox
    }

    /// Creates and starts a sandbox. Its image is pulled if the daemon lacks it.
    pub async fn create(
        &self,
        image: Option<&str>,
        command: Option<&str>,
    ) -> anyhow::Result<Description> {
        let reference = self
            .options
            .admit_image(image.unwrap_or(&self.options.image))?;
        let image = reference.to_string();
        let place = self.take_places(1).await?;
        let present = self
            .client
            .call(
                Method::GET,
                &format!("/images/{}/json", escape(&image)),
                &Value::Null,
            )
            .await;
        if let Ok(answer) = present {
            let details: ImageInspect = serde_json::from_str(&answer)?;
            (self.options).check_origin(&reference, &details.repo_digests.unwrap_or_default())?;
        } else {
            (self.pull(&image).await).map_err(|error| anyhow!("The image {image} could not be pulled: {error:#}. Check its name, or try another."))?;
        }
        let mut body = self.template.clone();
        body["Image"] = image.into();
        body["Entrypoint"] = json!(["sh", "-c", command.unwrap_or(IDLE_COMMAND)]);
        let _making = self.making.read().await;
        let sandbox = self.adopt(self.create_container(body).await?.id, place);
        let start = format!("{}/start", self.route(&sandbox)?);
        if let Err(error) = self.client.call(Method::POST, &start, &Value::Null).await {
            self.remove(&sandbox).await?;
            bail!(
                "The sandbox did not start: {error:#}. Try again with fewer sandboxes, or with an image that has sh."
            );
        }
        self.describe(&sandbox).await
    }

    /// A default limit that the operator's is stricter than is refused, and is then left to the operator's.
    async fn create_container(&self, mut body: Value) -> anyhow::Result<Created> {
        let label = |key| format!("bulkhead.{key}");
        let mut defaults = DEFAULT_LIMITS.to_vec();
        defaults.retain(|(key, _)| body["Labels"][label(*key)].is_null());
        let given = body["Labels"].clone();
        loop {
            body["Labels"] = given.clone();
            for (key, value) in &defaults {
                body["Labels"][label(key)] = (*value).into();
            }
            let error = match self
                .client
                .call(Method::POST, "/containers/create", &body)
                .await
            {
                Ok(answer) => return Ok(serde_json::from_str(&answer)?),
                Err(error) => error,
            };
            let is_refused = |(key, _): &mut (&str, &str)| {
                error
                    .to_string()
                    .starts_with(&format!("refused by policy ({key})"))
            };
            if defaults.extract_if(.., is_refused).count() == 0 {
                bail!(
                    "The sandbox could not be created: {error:#}. If no other image helps, tell the user."
                );
            }
        }
    }

    async fn pull(&self, image: &str) -> anyhow::Result<()> {
        let path = format!("/images/create?fromImage={}", escape(image));
        let progress = self.client.call(Method::POST, &path, &Value::Null).await?;
        let last: Value = serde_json::from_str(progress.lines().last().unwrap_or_default())?;
        last["error"]
            .as_str()
            .map_or(Ok(()), |error| bail!("{error}"))
    }

    pub async fn fork(&self, sandbox: &str, count: u32) -> anyhow::Result<Vec<Description>> {
        let path = format!("{}/fork?count={count}", self.route(sandbox)?);
        let mut places = self.take_places(count).await?;
        let _making = self.making.read().await;
        let Forks { ids } =
            serde_json::from_str(&self.client.call(Method::POST, &path, &Value::Null).await?)?;
        let forks: Vec<_> = (ids.into_iter())
            .filter_map(|id| Some(self.adopt(id, places.split(1)?)))
            .collect();
        join_all(forks.iter().map(|fork| self.describe(fork)))
            .await
            .into_iter()
            .collect()
    }

    async fn describe(&self, sandbox: &str) -> anyhow::Result<Description> {
        let path = format!("{}/json", self.route(sandbox)?);
        let details: Value =
            serde_json::from_str(&self.client.call(Method::GET, &path, &Value::Null).await?)?;
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let is_suspended = details["State"]["Suspended"] == true;
        Ok(Description {
            sandbox: sandbox.to_owned(),
            image: text(&details["Config"]["Image"]).unwrap_or_default(),
            state: if is_suspended {
                "suspended".to_owned()
            } else {
                text(&details["State"]["Status"]).unwrap_or_default()
            },
            expires_at: text(&details["Policy"]["ExpiresAt"]),
        })
    }

    /// Describes the sandboxes, and forgets those that are gone.
    pub async fn list(&self) -> anyhow::Result<Vec<Description>> {
        let mut found = Vec::new();
        for sandbox in self.ids() {
            match self.describe(&sandbox).await {
                Ok(description) => found.push(description),
                Err(error)
                    if has_status(&error, StatusCode::NOT_FOUND)
                        || self.route(&sandbox).is_err() =>
                {
                    lock(&self.owned).remove(&sandbox);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    fn ids(&self) -> Vec<String> {
        lock(&self.owned).keys().cloned().collect()
    }

    pub async fn remove(&self, sandbox: &str) -> anyhow::Result<()> {
        let path = format!("{}?force=1&v=1", self.route(sandbox)?);
        match check_status(
            self.client
                .send(Method::DELETE, &path, Body::default())
                .await?,
        )
        .await
        {
            Err(error) if !has_status(&error, StatusCode::NOT_FOUND) => return Err(error),
            _ => lock(&self.owned).remove(sandbox),
        };
        Ok(())
    }

    /// Removes every sandbox. One that stays is reported on standard error, and is left to its `ttl`.
    pub async fn remove_all(&self) {
        let _making = self.making.write().await;
        let remove = async |sandbox: String| {
            if let Err(error) = self.remove(&sandbox).await {
                eprintln!("bulkhead: remove the sandbox {sandbox}: {error:#}");
            }
        };
        join_all(self.ids().into_iter().map(remove)).await;
    }
}
