//! `bulkhead status`: sums up the daemon's `/info` and `/metrics` as a table for a person.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use serde::Deserialize;

use super::client::Client;

const MIB: u64 = 1 << 20;

/// The fields of `GET /info` that the table shows.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    server_version: String,
    docker_root_dir: String,
    images: u64,
    /// Rows of a name and a value, which describe the CPU engine, the warm pool and the limits.
    driver_status: Vec<(String, String)>,
}

/// The answer to `GET /metrics`, in Prometheus' text format.
struct Metrics(String);

/// One line of [`Metrics`].
struct Sample<'a> {
    /// The value of the line's one label. It is empty if there is none.
    label: &'a str,
    value: u64,
}

impl Metrics {
    /// Returns the samples whose lines begin with `prefix`.
    fn samples(&self, prefix: &str) -> impl Iterator<Item = Sample<'_>> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(prefix)?.rsplit_once(' ')?;
            Some(Sample {
                label: labels.split('"').nth(1).unwrap_or_default(),
                value: value.parse().ok()?,
            })
        })
    }

    fn total(&self, prefix: &str) -> u64 {
        self.samples(prefix).map(|sample| sample.value).sum()
    }

    /// Lists the samples that are not zero, as in "2 running, 1 exited".
    fn counts_by_label(&self, prefix: &str) -> String {
        let counts: Vec<_> = self
            .samples(prefix)
            .filter(|sample| sample.value > 0)
            .map(|Sample { label, value }| format!("{value} {label}"))
            .collect();
        if counts.is_empty() {
            return "none".to_owned();
        }
        counts.join(", ")
    }
}

/// Prints the table for the daemon on `socket`.
#[tokio::main(flavor = "current_thread")]
pub async fn run(socket: &Path) -> anyhow::Result<()> {
    let client = Client::new(socket);
    let info: Info =
        serde_json::from_str(&client.get("/info").await?).context("read the daemon's answer")?;
    let metrics = Metrics(client.get("/metrics").await?);

    // A start that gets as far as the container's process passes through this phase once.
    let starts = metrics.total("bulkhead_start_phase_seconds_count{phase=\"process\"");
    let containers = metrics.counts_by_label("bulkhead_containers{");
    let refusals = metrics.counts_by_label("bulkhead_refusals_total{");
    let memory = format!(
        "{} MiB in containers, {} MiB available",
        metrics.total("bulkhead_container_memory_bytes") / MIB,
        metrics.total("bulkhead_host_available_memory_bytes") / MIB,
    );
    let mut rows = vec![
        ("Version", info.server_version),
        ("Socket", socket.display().to_string()),
        ("Data root", info.docker_root_dir),
        ("Containers", containers),
        (
            "Suspended",
            metrics.total("bulkhead_suspended_containers").to_string(),
        ),
        ("Images", info.images.to_string()),
        ("Starts", starts.to_string()),
        ("Refusals", refusals),
        ("Memory", memory),
    ];
    for (name, value) in &info.driver_status {
        rows.push((name, value.clone()));
    }

    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let table: String = rows
        .iter()
        .map(|(name, value)| format!("{name:width$}  {value}\n"))
        .collect();
    // Unlike `print!`, this does not panic if the reader has closed the pipe.
    Ok(std::io::stdout().write_all(table.as_bytes())?)
}
