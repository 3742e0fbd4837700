//! `bulkhead boot`, for `make bench`: prints the milliseconds from launching a runner to its init's first answer,
//! and the runner's private memory in KiB.

use std::time::{Instant, SystemTime};

use bulkhead_protocol::Request;
use bulkhead_vmm::client::Runner;

use crate::host::{EngineChoice, Host};
use crate::settings::Settings;

/// The flag in smaps' `VmFlags` of a mapping that has asked for huge pages with `MADV_HUGEPAGE`.
const VM_HUGEPAGE: &str = "hg";

/// Boots one VM of the default size, on the same kind of runtime as the daemon's, and prints the two figures.
#[tokio::main]
pub async fn run(choice: EngineChoice) -> anyhow::Result<()> {
    let machine = Host::probe(choice, Settings::default())?.machine(0, 0);
    let directory = tempfile::tempdir()?;
    let launched = Instant::now();
    // The runner ends if its watch is dropped.
    let (runner, _watch) = Runner::spawn(directory.path(), &machine).await?;
    runner
        .call_init::<()>(&Request::SetClock(SystemTime::now()))
        .await?;
    let elapsed = launched.elapsed();
    let smaps = std::fs::read_to_string(format!("/proc/{}/smaps", runner.pid()))?;
    println!("{} {}", elapsed.as_millis(), private_memory_kib(&smaps));
    runner.discard().await;
    Ok(())
}

/// Adds up the anonymous pages in a `/proc/PID/smaps`, which no other process could share. Guest RAM is left out: it
/// is the only mapping that asks for huge pages.
fn private_memory_kib(smaps: &str) -> u64 {
    let mut total = 0;
    let mut anonymous = 0;
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Anonymous:", size, _] => anonymous = size.parse().unwrap_or(0),
            // This is the last line about each mapping.
            ["VmFlags:", ref flags @ ..] if !flags.contains(&VM_HUGEPAGE) => total += anonymous,
            _ => {}
        }
    }
    total
}
