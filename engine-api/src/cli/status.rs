//! `bulkhead status`: what `/info` and `/metrics` say, for a person.

use std::fmt::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Context;
use serde_json::Value;

fn get(socket: &Path, route: &str) -> anyhow::Result<String> {
    let connection = UnixStream::connect(socket)
        .with_context(|| format!("Bulkhead is not running on {}", socket.display()))?;
    let answer = super::background::exchange(connection, &format!("GET {route}"))?;
    let (_, body) = answer
        .split_once("\r\n\r\n")
        .filter(|(head, _)| head.contains("Server: Bulkhead/"))
        .with_context(|| format!("what listens on {} is not Bulkhead", socket.display()))?;
    Ok(body.to_owned())
}

/// The samples of a metric: the value of its one label, if it has one, and its own.
fn samples<'a>(metrics: &'a str, name: &'a str) -> impl Iterator<Item = (&'a str, u64)> {
    metrics.lines().filter_map(move |line| {
        let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
        Some((
            labels.split('"').nth(1).unwrap_or_default(),
            value.parse().ok()?,
        ))
    })
}

pub fn run(socket: &Path) -> anyhow::Result<()> {
    let (info, metrics) = (
        serde_json::from_str::<Value>(&get(socket, "/info")?)?,
        get(socket, "/metrics")?,
    );
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let total = |name| samples(&metrics, name).map(|(_, value)| value).sum::<u64>();
    let counts = |name| {
        let counted: Vec<_> = samples(&metrics, name)
            .filter(|(_, count)| *count > 0)
            .map(|(label, count)| format!("{count} {label}"))
            .collect();
        if counted.is_empty() {
            "none".to_owned()
        } else {
            counted.join(", ")
        }
    };
    let memory = [
        "bulkhead_container_memory_bytes",
        "bulkhead_host_available_memory_bytes",
    ]
    .map(|name| total(name) >> 20);
    let own = [
        ("Version", text(&info["ServerVersion"])),
        ("Socket", socket.display().to_string()),
        ("Data root", text(&info["DockerRootDir"])),
        ("Containers", counts("bulkhead_containers{")),
        ("Images", text(&info["Images"])),
        (
            "Starts",
            total("bulkhead_start_phase_seconds_count{phase=\"process\"").to_string(),
        ),
        ("Refusals", counts("bulkhead_refusals_total{")),
        (
            "Memory",
            format!(
                "{} MiB in containers, {} MiB available",
                memory[0], memory[1]
            ),
        ),
    ];
    let given = info["DriverStatus"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|row| (text(&row[0]), text(&row[1])));
    let rows: Vec<_> = own
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .chain(given)
        .collect();
    let (width, mut report) = (
        rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0),
        String::new(),
    );
    for (name, value) in rows {
        writeln!(report, "{name:width$}  {value}")?;
    }
    Ok(std::io::Write::write_all(
        &mut std::io::stdout(),
        report.as_bytes(),
    )?)
}
