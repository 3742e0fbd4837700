//! Checks that the daemon's modules depend on each other in one direction only.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// The modules from the top down. Each may use only those that come after it.
const ORDER: &str = "
    cli http engine
    build
    containers
    sandboxes
    images policy networks mounts volumes
    emulators audit host store events settings metrics
    kernel host_path reference chunks compression cpu_set digest filters go_json keyed_mutex procfs xdg error";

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

#[test]
fn each_module_uses_only_those_below_it() {
    let order: Vec<_> = ORDER.split_whitespace().collect();
    let level = |module: &str| order.iter().position(|known| *known == module);
    // This finds both `crate::a` and `crate::{a, b}`.
    let import = Regex::new(r"crate::(\w+|\{[^}]*\})").unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut faults = Vec::new();
    for file in rust_files(&source).unwrap() {
        let top = file.strip_prefix(&source).unwrap().iter().next().unwrap();
        let module = top.to_str().unwrap().trim_end_matches(".rs");
        if module == "main" {
            continue;
        }
        let own =
            level(module).unwrap_or_else(|| panic!("give the module {module} its place in ORDER"));
        let text = fs::read_to_string(&file).unwrap();
        for found in import.captures_iter(&text) {
            for used in found[1].split(|letter: char| !letter.is_alphanumeric() && letter != '_') {
                if level(used).is_some_and(|used| used < own) {
                    faults.push(format!("{} uses {used}", file.display()));
                }
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}
