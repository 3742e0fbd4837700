//! Boots one empty VM, for `bulkhead doctor` and for `make bench`.

use std::time::{Duration, Instant, SystemTime};

use bulkhead_protocol::Request;
use bulkhead_vmm::client::Runner;

use crate::host::Host;
use crate::settings::{EngineChoice, Settings};

/// The flag in smaps' `VmFlags` of a mapping that has asked for huge pages with `MADV_HUGEPAGE`.
const VM_HUGEPAGE: &str = "hg";

/// `bulkhead boot`: prints the milliseconds of a boot, and the runner's private memory in KiB.
pub fn run(engine: EngineChoice) -> anyhow::Result<()> {
    let mut settings = Settings::default();
    settings.engine = Some(engine);
    let (elapsed, memory) = boot(&Host::probe(settings)?)?;
    println!("{} {memory}", elapsed.as_millis());
    Ok(())
}

/// Boots one VM of the default size, on the same kind of runtime as the daemon's. Returns the time from launching its
/// runner to its init's first answer, and the runner's private memory in KiB.
#[tokio::main]
pub async fn boot(host: &Host) -> anyhow::Result<(Duration, u64)> {
    let machine = host.machine(0, 0);
    let directory = tempfile::tempdir()?;
    let launched = Instant::now();
    // The runner ends if its watch is dropped.
    let (runner, _watch) = Runner::spawn(directory.path(), &machine).await?;
    runner
        .call_init::<()>(&Request::SetClock(SystemTime::now()))
        .await?;
    let elapsed = launched.elapsed();
    let smaps = std::fs::read_to_string(format!("/proc/{}/smaps", runner.pid()))?;
    runner.discard().await;
    Ok((elapsed, private_memory_kib(&smaps)))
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
