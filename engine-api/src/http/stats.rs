//! `GET /containers/{name}/stats`, in the shape that Docker gives on cgroup v2.

use std::time::{Duration, SystemTime};

use bulkhead_protocol::Usage;
use serde_json::{Value, json};

use super::format;
use super::request::Request;
use super::response::{self, Answer, JSON};
use crate::containers::Container;
use crate::error::{Error, Result};

const INTERVAL: Duration = Duration::from_secs(1);

/// All zeros for a container that is not running.
#[derive(Default)]
struct Sample {
    time: Option<SystemTime>,
    usage: Usage,
}

impl Sample {
    async fn take(container: &Container) -> Self {
        container
            .usage()
            .await
            .map(|usage| Self {
                time: Some(SystemTime::now()),
                usage,
            })
            .unwrap_or_default()
    }

    fn cpu(&self) -> Value {
        let count = |name: &str| self.usage.cpu.get(name).copied().unwrap_or(0);
        let nanoseconds = |name| count(name).saturating_mul(1000);
        json!({
            "cpu_usage": {
                "total_usage": nanoseconds("usage_usec"),
                "usage_in_kernelmode": nanoseconds("system_usec"),
                "usage_in_usermode": nanoseconds("user_usec"),
            },
            "system_cpu_usage": u64::try_from(self.usage.system_cpu.as_nanos()).unwrap_or(0),
            "online_cpus": self.usage.cpu_count,
            "throttling_data": {
                "periods": count("nr_periods"),
                "throttled_periods": count("nr_throttled"),
                "throttled_time": nanoseconds("throttled_usec"),
            },
        })
    }

    fn render(&self, previous: &Self, container: &Container) -> Value {
        let usage = &self.usage;
        let disk = |operation: &str, bytes: u64| json!({"major": 0, "minor": 0, "op": operation, "value": bytes});
        let interface = |(name, counters): (&String, &[u64; 8])| {
            let keys =
                "rx_bytes rx_packets rx_errors rx_dropped tx_bytes tx_packets tx_errors tx_dropped";
            (
                name.clone(),
                keys.split(' ').zip(*counters).collect::<Value>(),
            )
        };
        json!({
            "id": container.id,
            "name": container.view().name.to_string(),
            "read": format::time(self.time),
            "preread": format::time(previous.time),
            "cpu_stats": self.cpu(),
            "precpu_stats": previous.cpu(),
            "memory_stats": {"usage": usage.memory, "limit": usage.memory_limit, "stats": usage.memory_details},
            "pids_stats": {"current": usage.tasks, "limit": usage.task_limit.unwrap_or(u64::MAX)},
            "blkio_stats": {
                "io_service_bytes_recursive": [disk("read", usage.bytes_read), disk("write", usage.bytes_written)],
            },
            "networks": usage.interfaces.iter().map(interface).collect::<Value>(),
            "num_procs": 0,
            "storage_stats": {},
        })
    }
}

pub async fn stats(request: Request) -> Result<Answer> {
    let container = request.container()?;
    let (follow, one_shot) = (
        request.text("stream").is_none() || request.flag("stream"),
        request.flag("one-shot"),
    );
    if follow && one_shot {
        return Err(Error::invalid("cannot have stream=true and one-shot=true"));
    }
    Ok(response::streamed(JSON, async move |sink| {
        let mut previous = Sample::default();
        while !container.is_removed() {
            let sample = Sample::take(&container).await;
            // A single answer needs two samples, for the client to work out a rate.
            let is_enough = one_shot || previous.time.is_some() || sample.time.is_none();
            if follow || is_enough {
                sink.json(&sample.render(&previous, &container)).await;
            }
            if !follow && is_enough {
                break;
            }
            previous = sample;
            tokio::time::sleep(INTERVAL).await;
        }
        Ok(())
    }))
}
