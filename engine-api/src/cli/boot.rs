//! `bulkhead boot`, for `make bench`: prints the milliseconds from launching a runner to its init's first answer,
//! and the runner's private memory in KiB.

use std::time::{Instant, SystemTime};

use bulkhead_protocol::Request;
use bulkhead_vmm::client::Runner;

use crate::host::{EngineChoice, Host};
use crate::settings::Settings;

#[tokio::main(flavor = "current_thread")]
pub async fn run(choice: EngineChoice) -> anyhow::Result<()> {
    let (machine, directory) = (
        Host::probe(choice, Settings::default())?.machine(0, 0),
        tempfile::tempdir()?,
    );
    let launched = Instant::now();
    let (runner, _lease) = Runner::spawn(directory.path(), &machine).await?;
    runner
        .ask::<()>(&Request::SetClock(SystemTime::now()))
        .await?;
    let elapsed = launched.elapsed();
    let mappings = std::fs::read_to_string(format!("/proc/{}/smaps", runner.pid()))?;
    println!("{} {}", elapsed.as_millis(), private_memory(&mappings));
    runner.discard().await;
    Ok(())
}

/// Pages that no other process could share. Guest RAM is left out: it alone asks for large pages.
fn private_memory(mappings: &str) -> u64 {
    let (mut total, mut anonymous) = (0, 0);
    for line in mappings.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Anonymous:", size, _] => anonymous = size.parse().unwrap_or(0),
            ["VmFlags:", ref flags @ ..] if !flags.contains(&"hg") => total += anonymous,
            _ => {}
        }
    }
    total
}
