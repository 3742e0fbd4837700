//! Checks that the modules of each large crate depend on each other in one direction only.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

// Each list has a crate's modules from the top down. A module may use only those that come after it.
const DAEMON: &str = "
    cli http engine
    build
    containers
    sandboxes
    images policy networks mounts volumes
    emulators audit host store events settings metrics
    kernel host_path reference chunks compression cpu_set digest filters go_json keyed_mutex procfs xdg error";
const RUNNER: &str = "
    client runner
    engines kvm qemu machine
    gateway virtio
    binder tmpfs files records task secrets disk
    frames network egress console subprocess logging jail
    descriptors heap procfs sparse tls wake";
const INIT: &str = "
    boot server
    warm transfers prepare launch
    file_ops changes copy top emulators
    mounts root namespaces
    container
    mini_init process workspace disks network balloon memory cgroup clock
    archive trust users layer_input loop_device chroot kernel connection runtime affinity error";

fn rust_files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        files.extend(rust_files(&entry?.path())?);
    }
    Ok(files)
}

/// Lists the places where a module of the crate in `directory` uses one that comes before it in `order`.
fn upward_uses(directory: &str, order: &str) -> Result<Vec<String>, Box<dyn Error>> {
    let order: Vec<_> = order.split_whitespace().collect();
    let level = |module: &str| order.iter().position(|known| *known == module);
    // This finds both `crate::a` and `crate::{a, b}`.
    let import = Regex::new(r"crate::(\w+|\{[^}]*\})")?;
    let comment = Regex::new(r"//[/!].*")?;
    let source = Path::new("..").join(directory).join("src");
    let mut faults = Vec::new();
    for file in rust_files(&source)? {
        let top = file
            .strip_prefix(&source)?
            .iter()
            .next()
            .unwrap_or_default();
        let module = top.to_str().unwrap_or_default().trim_end_matches(".rs");
        if ["main", "lib"].contains(&module) {
            continue;
        }
        let own = level(module).ok_or(format!("give the module {module} its place in the list"))?;
        let text = fs::read_to_string(&file)?;
        // A comment may point upwards.
        let text = comment.replace_all(&text, "");
        for found in import.captures_iter(&text) {
            for used in found[1].split(|letter: char| !letter.is_alphanumeric() && letter != '_') {
                if level(used).is_some_and(|used| used < own) {
                    faults.push(format!("{} uses {used}", file.display()));
                }
            }
        }
    }
    Ok(faults)
}

#[test]
fn each_module_uses_only_those_below_it() {
    for (directory, order) in [("engine-api", DAEMON), ("vmm", RUNNER), ("oci-init", INIT)] {
        assert_eq!(upward_uses(directory, order).unwrap(), [""; 0]);
    }
}
