//! ALIAS: the earlier entry points of this module, for callers that still pass the whole engine.

use std::io::Read;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::{Build, BuildContext, BuildRequest, PruneRequest, Pruned, Report, prune_cache};
pub use super::{BuildError as Failure, RunOptions as Sandbox};
use crate::containers::Caller;
use crate::engine::Engine;
use crate::error::Result;
use crate::filters::Filters;

impl Build {
    pub fn new(
        engine: Arc<Engine>,
        request: BuildRequest,
        context: BuildContext,
        reports: mpsc::Sender<Report>,
    ) -> Result<Self> {
        Self::prepare(engine.build_services(), request, context, reports)
    }
}

impl BuildContext {
    pub async fn receive(engine: &Engine, source: impl Read + Send + 'static) -> Result<Self> {
        Self::from_tar(&engine.store, source).await
    }

    pub async fn download(engine: &Arc<Engine>, caller: &Caller, url: &str) -> Result<Self> {
        Self::from_url(&engine.build_services(), caller, url).await
    }
}

pub fn prune(
    engine: &Arc<Engine>,
    all: bool,
    filters: &Filters,
    keep_storage: u64,
) -> Result<(Vec<String>, u64)> {
    let request = PruneRequest {
        all,
        filters,
        keep_storage,
    };
    let Pruned { keys, bytes } = prune_cache(&engine.build_services(), &request)?;
    Ok((keys, bytes))
}
