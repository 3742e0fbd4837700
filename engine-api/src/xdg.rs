//! Where a user's files go, by the XDG base directory specification.

use std::path::PathBuf;

/// The specification has a relative path ignored.
fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

fn ours(name: &str, in_home: &str) -> Option<PathBuf> {
    let base = variable(name).or_else(|| Some(std::env::home_dir()?.join(in_home)))?;
    Some(base.join("bulkhead"))
}

pub fn data() -> Option<PathBuf> {
    ours("XDG_DATA_HOME", ".local/share")
}

pub fn config() -> Option<PathBuf> {
    ours("XDG_CONFIG_HOME", ".config")
}

pub fn state() -> Option<PathBuf> {
    ours("XDG_STATE_HOME", ".local/state")
}

pub fn runtime() -> Option<PathBuf> {
    variable("XDG_RUNTIME_DIR")
}
