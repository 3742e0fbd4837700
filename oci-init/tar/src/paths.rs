//! Normalises paths within a tree, such as an archive or an image. Each result is relative to the tree's root, and
//! holds no `.` or `..`.

use std::io;
use std::path::{Component, Path, PathBuf};

/// The most symbolic links that Linux follows in one path.
const MAXSYMLINKS: usize = 40;
/// The longest path that Linux accepts.
const PATH_MAX: usize = 4096;

/// Fails if no program could use a path this long.
pub fn check_length(path: &Path) -> io::Result<()> {
    match path.as_os_str().len() {
        ..=PATH_MAX => Ok(()),
        length => Err(io::Error::other(format!(
            "a path of {length} bytes is over the limit of {PATH_MAX}"
        ))),
    }
}

/// Removes `.` and `..` from `path` without following links. Fails if the path leads out of the root.
pub fn clean(path: &Path) -> io::Result<PathBuf> {
    let mut cleaned = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir if !cleaned.pop() => {
                return Err(io::Error::other(format!(
                    "the path {path:?} escapes the root"
                )));
            }
            _ => {}
        }
    }
    Ok(cleaned)
}

/// Removes `.` and `..` from `path` without following links. As in a chroot, `..` at the root stays at the root.
pub fn rooted(path: &Path) -> PathBuf {
    resolve(path, |_| None).unwrap_or_default()
}

/// Returns where `path` leads once symbolic links are followed, whether or not anything is there. `read_link` gives the
/// target of a symbolic link, and `None` for any other path.
pub fn resolve(path: &Path, read_link: impl Fn(&Path) -> Option<PathBuf>) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut rest = path.to_owned();
    for _ in 0..=MAXSYMLINKS {
        let mut components = rest.components();
        let target = loop {
            match components.next() {
                None => return Ok(resolved),
                Some(Component::RootDir) => resolved.clear(),
                Some(Component::ParentDir) => {
                    resolved.pop();
                }
                Some(Component::Normal(name)) => {
                    resolved.push(name);
                    if let Some(target) = read_link(&resolved) {
                        resolved.pop();
                        break target;
                    }
                }
                Some(_) => {}
            }
        };
        rest = target.join(components.as_path());
    }
    Err(io::Error::other(format!("too many links in {path:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(path: &str) -> io::Result<PathBuf> {
        let links = [
            ("bin", "usr/bin"),
            ("usr/out", "../../../etc"),
            ("usr/root", "/"),
            ("loop", "loop"),
        ];
        let read_link = |path: &Path| {
            links
                .iter()
                .find(|(name, _)| path == Path::new(name))
                .map(|(_, to)| to.into())
        };
        resolve(path.as_ref(), read_link)
    }

    #[test]
    fn links_are_followed_within_the_root() {
        for (path, wanted) in [
            ("/bin/sh", "usr/bin/sh"),
            ("bin/../lib", "usr/lib"),
            ("usr/out/passwd", "etc/passwd"),
            ("usr/root/bin", "usr/bin"),
            ("../..", ""),
        ] {
            assert_eq!(follow(path).unwrap(), Path::new(wanted));
        }
    }

    #[test]
    fn a_loop_is_an_error() {
        assert!(
            follow("loop/x")
                .unwrap_err()
                .to_string()
                .contains("too many links")
        );
    }
}
