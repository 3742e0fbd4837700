//! The default directories for a user's files, by the XDG Base Directory Specification.
//!
//! Those that fall back on the home directory are `None` if the user has none.

use std::path::PathBuf;

/// Returns our directory for the data root and for the kernel that `bulkhead setup` builds.
pub fn data() -> Option<PathBuf> {
    own_directory("XDG_DATA_HOME", ".local/share")
}

/// Returns our directory for the settings file.
pub fn config() -> Option<PathBuf> {
    own_directory("XDG_CONFIG_HOME", ".config")
}

/// Returns our directory for the key that seals secrets, which is kept apart from the data root.
pub fn state() -> Option<PathBuf> {
    own_directory("XDG_STATE_HOME", ".local/state")
}

/// Returns the user's directory for sockets, which other programs share. The specification gives it no default.
pub fn runtime() -> Option<PathBuf> {
    path_from_environment("XDG_RUNTIME_DIR")
}

fn own_directory(variable: &str, default_in_home: &str) -> Option<PathBuf> {
    let base = match path_from_environment(variable) {
        Some(base) => base,
        None => std::env::home_dir()?.join(default_in_home),
    };
    Some(base.join("bulkhead"))
}

/// The specification says that a relative path is to be ignored.
fn path_from_environment(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}
