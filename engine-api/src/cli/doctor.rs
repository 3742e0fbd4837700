//! `bulkhead doctor`: checks that this machine has what the daemon needs, and says how to get what it lacks.

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_vmm::jail::has_landlock;
use bulkhead_vmm::machine::{KvmUnusable, check_kvm};

use crate::error::Result;
use crate::host::{self, EngineChoice};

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

/// Runs every check. The exit code is a failure if the daemon could not run; warnings do not count.
pub fn run(choice: EngineChoice) -> ExitCode {
    let display = |path: PathBuf| path.display().to_string();
    let engine = host::choose_engine(choice);
    let engine_detail = engine
        .clone()
        .map(|(engine, reason)| format!("{}, because {reason}", host::engine_name(&engine)));
    let passed = [
        report("CPU engine", engine_detail),
        report("guest kernel", crate::kernel::find().map(display)),
        report("mke2fs", host::find_mke2fs().map(display)),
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
    if passed.contains(&false) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
