//! The calls behind `docker buildx ls`, `inspect`, `du` and `prune`.

use std::collections::HashMap;

use bollard_buildkit_proto::moby::buildkit::v1::types::{BuildkitVersion, GcPolicy, WorkerRecord};
use bollard_buildkit_proto::moby::buildkit::v1::{
    DiskUsageRequest, DiskUsageResponse, InfoRequest, InfoResponse, ListWorkersRequest,
    ListWorkersResponse, PruneRequest, UsageRecord,
};
use bollard_buildkit_proto::pb;
use futures_util::{Stream, stream};
use tonic::Status;

use super::failure::status_of;
use super::rpc::Server;
use super::timestamp;
use crate::build::{self, CacheEntry, EntrySelector};
use crate::emulators::ARCHITECTURES;
use crate::error::Result;
use crate::filters::Filters;
use crate::http::models::int64;
use crate::http::unsupported::unsupported;
use crate::images::Platform;
use crate::networks::BRIDGE;

/// The worker's label from which a client takes the address for `--add-host NAME:host-gateway`. With no label that names
/// a snapshotter, a client also knows to refuse several platforms and OCI archives, and to push by itself.
const HOST_GATEWAY_LABEL: &str = "org.mobyproject.buildkit.worker.moby.host-gateway-ip";
/// How many characters of an id BuildKit's have, and a client's tables have room for.
const ID_LENGTH: usize = 25;

fn version() -> Option<BuildkitVersion> {
    Some(BuildkitVersion {
        package: "bulkhead".to_owned(),
        version: concat!("v", env!("CARGO_PKG_VERSION"), "-bulkhead").to_owned(),
        ..BuildkitVersion::default()
    })
}

/// Converts containerd's form of filters, such as `type==regular,id~=a`. `age` is the value of `until`, in nanoseconds.
fn parse_filters(texts: &[String], age: i64) -> Result<Filters> {
    let mut filters = Filters::default();
    for term in texts.iter().flat_map(|text| text.split_terminator(',')) {
        let (key, value) = match term.split_once("==").or_else(|| term.split_once("~=")) {
            Some((key @ ("id" | "type"), value)) => (key, value.trim_matches('"')),
            _ => {
                return Err(unsupported(
                    &format!("the filter {term}"),
                    "use id, type or until",
                ));
            }
        };
        let values = filters.0.entry(key.to_owned()).or_default();
        values.push(value.to_owned());
    }
    if age > 0 {
        let until = jiff::SignedDuration::from_nanos(age).to_string();
        filters.0.insert("until".to_owned(), vec![until]);
    }
    Ok(filters)
}

fn usage_record(entry: CacheEntry) -> UsageRecord {
    UsageRecord {
        id: entry.id.as_str()[..ID_LENGTH].to_owned(),
        mutable: entry.kind == build::EntryKind::Mount,
        in_use: entry.is_in_use,
        size: int64(entry.size),
        created_at: timestamp(entry.created),
        last_used_at: timestamp(entry.last_used),
        description: entry.description,
        record_type: entry.kind.name().to_owned(),
        shared: entry.is_shared,
        ..UsageRecord::default()
    }
}

impl Server {
    pub(super) fn worker(&self) -> WorkerRecord {
        let Platform {
            os, architecture, ..
        } = Platform::host();
        let bridge = self.engine.networks.find(BRIDGE).ok();
        let gateway = bridge.and_then(|bridge| Some(bridge.addresses.as_ref()?.gateway));
        let label = gateway.map(|address| (HOST_GATEWAY_LABEL.to_owned(), address.to_string()));
        let emulated = ARCHITECTURES
            .iter()
            .filter(|other| other.find_emulator().is_ok());
        let architectures =
            std::iter::once(architecture).chain(emulated.map(|other| other.name.to_owned()));
        let platforms = architectures.map(|architecture| pb::Platform {
            os: os.clone(),
            architecture,
            ..pb::Platform::default()
        });
        WorkerRecord {
            id: self.engine.id.to_string(),
            labels: HashMap::from_iter(label),
            platforms: platforms.collect(),
            gc_policy: vec![GcPolicy {
                all: true,
                max_used_space: int64(self.engine.host.settings.build.cache_size.0),
                ..GcPolicy::default()
            }],
            buildkit_version: version(),
            ..WorkerRecord::default()
        }
    }

    /// Serves `Control.ListWorkers`.
    pub(super) async fn list_workers(
        &self,
        _: ListWorkersRequest,
    ) -> Result<ListWorkersResponse, Status> {
        let record = vec![self.worker()];
        Ok(ListWorkersResponse { record })
    }

    /// Serves `Control.Info`.
    pub(super) async fn info(&self, _: InfoRequest) -> Result<InfoResponse, Status> {
        Ok(InfoResponse {
            buildkit_version: version(),
        })
    }

    /// Serves `Control.DiskUsage`.
    pub(super) async fn disk_usage(
        &self,
        call: DiskUsageRequest,
    ) -> Result<DiskUsageResponse, Status> {
        let filters = parse_filters(&call.filter, call.age_limit).map_err(status_of)?;
        let selector = EntrySelector::new(&filters).map_err(status_of)?;
        let mut entries = build::cache_usage(&self.engine.build_services());
        entries.retain(|entry| selector.selects(entry));
        let record = entries.into_iter().map(usage_record).collect();
        Ok(DiskUsageResponse { record })
    }

    /// Serves `Control.Prune`.
    pub(super) fn prune(
        &self,
        call: PruneRequest,
    ) -> Result<impl Stream<Item = Result<UsageRecord, Status>> + use<>> {
        if call.min_free_space > 0 {
            return Err(unsupported("--min-free-space", "use --max-used-space"));
        }
        let keep = call.reserved_space.max(call.max_used_space);
        let request = build::PruneRequest {
            all: call.all,
            filters: &parse_filters(&call.filter, call.keep_duration)?,
            keep_storage: keep.try_into().unwrap_or(0),
        };
        let pruned = build::prune_cache(&self.engine.build_services(), &request)?;
        Ok(stream::iter(
            pruned.entries.into_iter().map(usage_record).map(Ok),
        ))
    }
}
