//! `bulkhead doctor`: checks that this machine has what the daemon needs, and says how to get what it lacks.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_vmm::engines::{KvmUnusable, check_kvm};
use bulkhead_vmm::jail::has_landlock;

use super::{boot, options};
use crate::error::{Context, Error, Result};
use crate::host::{self, Host};
use crate::settings::Settings;
use crate::store;

const KVM_ADVICE: &str = "for KVM, load the kvm_intel or kvm_amd module, \
    run `sudo usermod -aG kvm $USER` and log in again";

/// Prints the outcome of one check, and returns whether it passed.
fn report(subject: &str, outcome: Result<String>) -> bool {
    match &outcome {
        Ok(detail) => println!("ok       {subject}: {detail}"),
        Err(error) => println!("MISSING  {subject}: {error}"),
    }
    outcome.is_ok()
}

fn warn(advice: &str) {
    println!("warning  {advice}");
}

/// Tries the file system that has the data root, or will have it, and leaves nothing there.
fn check_data_root(data_root: &Path) -> Result<String> {
    store::check_format(data_root)?;
    let absolute = std::path::absolute(data_root).context("find the data root")?;
    let existing = absolute
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(&absolute);
    let missing = store::missing_features(existing)
        .context(format_args!("write to {}", existing.display()))?;
    if !missing.is_empty() {
        return Err(Error::Unsupported(missing.join("; ")));
    }
    Ok(format!("{}, with holes and attributes", absolute.display()))
}

fn check_boot(host: &Host) -> Result<String> {
    let (elapsed, _) = boot::boot(host).map_err(|error| Error::Internal(format!("{error:#}")))?;
    Ok(format!("booted in {} ms", elapsed.as_millis()))
}

/// Runs every check. The exit code is a failure if the daemon could not do its work; warnings do not count.
pub fn run(settings: Settings) -> anyhow::Result<ExitCode> {
    let display = |path: PathBuf| path.display().to_string();
    let engine = host::choose_engine(settings.engine.unwrap_or_default());
    let engine_detail = engine
        .clone()
        .map(|(engine, reason)| format!("{}, because {reason}", host::engine_name(&engine)));
    let passed = [
        report("CPU engine", engine_detail),
        report("guest kernel", crate::kernel::find().map(display)),
        report("mke2fs", host::find_mke2fs().map(display)),
        report(
            "data root",
            check_data_root(&options::data_root(&settings)?),
        ),
        // If this finds no host, a line above has said why.
        Host::probe(settings).is_ok_and(|host| report("a VM", check_boot(&host))),
    ];
    // If Landlock is missing, that is among the host's warnings.
    if has_landlock() {
        report("Landlock", Ok("available".to_owned()));
    }
    if let Ok((engine, _)) = &engine {
        for warning in host::warnings(engine) {
            warn(warning);
        }
    }
    if let Err(KvmUnusable::Device(_)) = check_kvm() {
        warn(KVM_ADVICE);
    }
    if let Err(error) = host::find_program("docker", "docker.io") {
        warn(&format!("the client {error}"));
    }
    Ok(if passed.contains(&false) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}
