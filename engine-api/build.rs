//! Builds the guest's init as a static binary, for the host binary to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for input in ["../oci-init", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // A directory of its own, since the outer cargo holds the lock on the usual one; but beside the profiles'
    // (OUT_DIR is PROFILE/build/PACKAGE/out), so that check, test and release builds share it.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let directory = out.ancestors().nth(4).unwrap_or(&out).join("oci-init");
    let status = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--package=oci-init",
            "--profile=guest",
            "--target",
            TARGET,
            "--target-dir",
        ])
        .arg(&directory)
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static",
        )
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("oci-init did not build".into());
    }
    // Checkouts may share a target directory through links, and cargo keeps this path for all of them.
    let init = directory.join(TARGET).join("guest/oci-init");
    println!(
        "cargo::rustc-env=OCI_INIT={}",
        init.canonicalize()?.display()
    );
    Ok(())
}
