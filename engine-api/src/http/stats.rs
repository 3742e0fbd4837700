//! `docker stats`: a container's use of CPU, memory, disk and network, in the shape that Docker gives on cgroup v2.

use std::time::{Duration, SystemTime};

use bollard_stubs::models::{
    ContainerBlkioStatEntry, ContainerBlkioStats, ContainerCpuStats, ContainerCpuUsage,
    ContainerMemoryStats, ContainerNetworkStats, ContainerPidsStats, ContainerStatsResponse,
    ContainerStorageStats, ContainerThrottlingData,
};
use bulkhead_protocol::Usage;

use super::format;
use super::request::Request;
use super::response::{self, Answer, JSON};
use crate::containers::Container;
use crate::error::{Error, Result};
use crate::host::Host;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// A container's counters at one moment. For one that is not running, there is no time and they are all zero.
#[derive(Default)]
struct Sample {
    time: Option<SystemTime>,
    usage: Usage,
}

impl Sample {
    async fn take(container: &Container) -> Self {
        match container.usage().await {
            Some(usage) => Self {
                time: Some(SystemTime::now()),
                usage,
            },
            None => Self::default(),
        }
    }

    /// Renders the CPU time. The total is for all the host's CPUs, as on Docker: Nomad multiplies by their number.
    fn cpu(&self, host_cpus: u32) -> ContainerCpuStats {
        let uptime = self.usage.system_cpu.checked_div(self.usage.cpu_count);
        let online_cpus = uptime.map_or(0, |_| host_cpus);
        let total = uptime.unwrap_or_default().saturating_mul(online_cpus);
        let counter = |name: &str| self.usage.cpu.get(name).copied().unwrap_or(0);
        // The cgroup counts microseconds, and Docker nanoseconds.
        let nanoseconds = |name| counter(name).saturating_mul(1000);
        ContainerCpuStats {
            cpu_usage: Some(ContainerCpuUsage {
                total_usage: Some(nanoseconds("usage_usec")),
                usage_in_kernelmode: Some(nanoseconds("system_usec")),
                usage_in_usermode: Some(nanoseconds("user_usec")),
                percpu_usage: None,
            }),
            system_cpu_usage: Some(u64::try_from(total.as_nanos()).unwrap_or(0)),
            online_cpus: Some(online_cpus),
            throttling_data: Some(ContainerThrottlingData {
                periods: Some(counter("nr_periods")),
                throttled_periods: Some(counter("nr_throttled")),
                throttled_time: Some(nanoseconds("throttled_usec")),
            }),
        }
    }

    /// Renders this sample together with the CPU time of the `previous` one, from which the client works out a rate.
    fn render(
        &self,
        previous: &Self,
        container: &Container,
        host: &Host,
    ) -> ContainerStatsResponse {
        let usage = &self.usage;
        // With no limit the guest reports its present size, from which it grows to the host's.
        let can_grow = self.time.is_some() && container.view().resources.memory == 0;
        let memory_limit = if can_grow {
            host.memory
        } else {
            usage.memory_limit
        };
        let networks = usage
            .interfaces
            .iter()
            .map(|(name, counters)| (name.clone(), network_stats(*counters)));
        ContainerStatsResponse {
            id: Some(container.id.to_string()),
            name: Some(container.view().name.to_string()),
            read: Some(format::time(self.time)),
            preread: Some(format::time(previous.time)),
            cpu_stats: Some(self.cpu(host.cpus)),
            precpu_stats: Some(previous.cpu(host.cpus)),
            memory_stats: Some(ContainerMemoryStats {
                usage: Some(usage.memory),
                limit: Some(memory_limit),
                stats: Some(usage.memory_details.clone().into_iter().collect()),
                ..Default::default()
            }),
            pids_stats: Some(ContainerPidsStats {
                current: Some(usage.tasks),
                limit: Some(usage.task_limit.unwrap_or(u64::MAX)),
            }),
            blkio_stats: Some(ContainerBlkioStats {
                io_service_bytes_recursive: Some(vec![
                    blkio_entry("read", usage.bytes_read),
                    blkio_entry("write", usage.bytes_written),
                ]),
                ..Default::default()
            }),
            networks: Some(networks.collect()),
            num_procs: Some(0),
            storage_stats: Some(ContainerStorageStats::default()),
        }
    }
}

/// Renders the bytes that all the guest's disks together have read or written, as those of device 0:0.
fn blkio_entry(operation: &str, bytes: u64) -> ContainerBlkioStatEntry {
    ContainerBlkioStatEntry {
        major: Some(0),
        minor: Some(0),
        op: Some(operation.to_owned()),
        value: Some(bytes),
    }
}

fn network_stats(counters: [u64; 8]) -> ContainerNetworkStats {
    let [
        rx_bytes,
        rx_packets,
        rx_errors,
        rx_dropped,
        tx_bytes,
        tx_packets,
        tx_errors,
        tx_dropped,
    ] = counters.map(Some);
    ContainerNetworkStats {
        rx_bytes,
        rx_packets,
        rx_errors,
        rx_dropped,
        tx_bytes,
        tx_packets,
        tx_errors,
        tx_dropped,
        ..Default::default()
    }
}

/// Handles `GET /containers/{name}/stats`. It sends a sample every second unless `stream` is off; `one-shot` then
/// answers at once, without a previous sample.
pub async fn stats(request: Request) -> Result<Answer> {
    let container = request.container()?;
    let follow = request.flag_unless_off("stream");
    let one_shot = request.flag("one-shot");
    if follow && one_shot {
        return Err(Error::invalid("cannot have stream=true and one-shot=true"));
    }
    let engine = request.engine.clone();
    Ok(response::streamed(JSON, async move |sink| {
        let mut previous = Sample::default();
        while !container.is_removed() {
            let sample = Sample::take(&container).await;
            // A single answer needs two samples, for the client to work out a rate.
            let is_enough = one_shot || previous.time.is_some() || sample.time.is_none();
            if follow || is_enough {
                sink.json(&sample.render(&previous, &container, &engine.host))
                    .await;
            }
            if !follow && is_enough {
                break;
            }
            previous = sample;
            tokio::time::sleep(SAMPLE_INTERVAL).await;
        }
        Ok(())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn total_cpu_time_is_for_the_hosts_cpus_and_not_the_guests() {
        let mut sample = Sample::default();
        assert_eq!(sample.cpu(64).online_cpus, Some(0));
        sample.usage.cpu_count = 8;
        sample.usage.system_cpu = Duration::from_nanos(8 * 10);
        let stats = sample.cpu(64);
        assert_eq!(
            (stats.online_cpus, stats.system_cpu_usage),
            (Some(64), Some(64 * 10))
        );
    }
}
