//! `COPY --parents` and `--exclude`, which copy only some of what a directory holds.

use std::path::{Path, PathBuf};

use super::context::{covers, is_excluded};

/// Selects paths, which are relative to the directory that is copied. The default selects all.
#[derive(Clone, Default)]
pub struct Selection {
    /// The patterns of which a path, or a directory above it, has to match one. With none, any path does.
    pub includes: Vec<String>,
    /// Rules as in a `.dockerignore`.
    pub excludes: Vec<String>,
}

impl Selection {
    pub fn has(&self, path: &Path) -> bool {
        let is_included = |pattern: &String| pattern.is_empty() || covers(pattern, path);
        (self.includes.is_empty() || self.includes.iter().any(is_included))
            && !is_excluded(&self.excludes, path)
    }
}

/// Splits a source of `COPY --parents` into the directory that it is copied from, and the pattern within that. A `/./`
/// marks the place, and without one the directory is the root.
pub fn split_at_pivot(source: &str) -> (PathBuf, String) {
    let (directory, pattern) = source.split_once("/./").unwrap_or(("", source));
    let pattern = bulkhead_tar::rooted(pattern.as_ref());
    (
        bulkhead_tar::rooted(directory.as_ref()),
        pattern.display().to_string(),
    )
}

/// Returns the part of a pattern before its first name with a wildcard. All that it matches lies within that.
pub fn fixed_prefix(pattern: &str) -> String {
    let names = pattern.split('/');
    let fixed = names.take_while(|name| !bulkhead_tar::has_wildcard(name));
    fixed.collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_are_kept_from_the_pivot_on() {
        assert_eq!(split_at_pivot("./a/./b/*.c"), ("a".into(), "b/*.c".into()));
        assert_eq!(split_at_pivot("./a/b"), ("".into(), "a/b".into()));
        assert_eq!(fixed_prefix("/a/b/**/c"), "/a/b");
    }

    #[test]
    fn an_exclusion_wins_over_an_inclusion() {
        let selection = Selection {
            includes: vec!["**/src".to_owned()],
            excludes: vec!["**/*.md".to_owned(), "!a/src/keep.md".to_owned()],
        };
        let selected = ["a/src/b.c", "a/src/b.md", "a/src/keep.md", "a/b.c"]
            .map(|path| selection.has(path.as_ref()));
        assert_eq!(selected, [true, false, true, false]);
    }
}
