//! `bulkhead doctor`.

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_vmm::jail::has_landlock;
use bulkhead_vmm::machine::{KvmUnusable, check_kvm};

use crate::error::Result;
use crate::host::{self, EngineChoice};

const KVM_ADVICE: &str = "for KVM, load the kvm_intel or kvm_amd module, \
    run `sudo usermod -aG kvm $USER` and log in again";

/// Prints one line, and says whether all is well.
fn report(what: &str, found: Result<String>) -> bool {
    match &found {
        Ok(detail) => println!("ok       {what}: {detail}"),
        Err(error) => println!("MISSING  {what}: {error}"),
    }
    found.is_ok()
}

pub fn run(choice: EngineChoice) -> ExitCode {
    let shown = |path: PathBuf| path.display().to_string();
    let warn = |advice: &str| println!("warning  {advice}");
    let engine = host::choose_engine(choice);
    let chosen = engine
        .clone()
        .map(|(engine, reason)| format!("{}, because {reason}", host::engine_name(&engine)));
    let required = [
        report("CPU engine", chosen),
        report("guest kernel", crate::kernel::find().map(shown)),
        report("mke2fs", host::find_mke2fs().map(shown)),
    ];
    if has_landlock() {
        report("Landlock", Ok("available".to_owned()));
    }
    if let Ok((engine, _)) = &engine {
        host::warnings(engine).into_iter().for_each(warn);
    }
    if let Err(KvmUnusable::Device(_)) = check_kvm() {
        warn(KVM_ADVICE);
    }
    if let Err(error) = host::find_program("docker", "docker.io") {
        warn(&format!("the client {error}"));
    }
    if required.contains(&false) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
