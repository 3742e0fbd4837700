//! `bulkhead up --context`: makes a docker context for the daemon. The format of the contexts' files is the docker
//! CLI's own, so the CLI is run to make the change.

use std::process::Command;

use anyhow::{Context, ensure};

use crate::host::find_program;

const NAME: &str = "bulkhead";

/// Creates or updates the context so that it points at `host`, and makes it the current one.
pub fn create_and_use(host: &str) -> anyhow::Result<()> {
    let program = find_program("docker", "docker.io")?;
    let docker = |arguments: &[&str]| {
        let output = Command::new(&program)
            .arg("context")
            .args(arguments)
            .output()
            .context("run docker")?;
        ensure!(
            output.status.success(),
            "docker context {}: {}",
            arguments[0],
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    };
    let verb = if docker(&["inspect", NAME]).is_ok() {
        "update"
    } else {
        "create"
    };
    // The CLI reads this option as a line of CSV.
    let endpoint = format!("\"host={}\"", host.replace('"', "\"\""));
    docker(&[verb, NAME, "--description=Bulkhead", "--docker", &endpoint])?;
    docker(&["use", NAME])?;
    eprintln!("The docker CLI now uses the context {NAME}. To go back: docker context use default");
    Ok(())
}
