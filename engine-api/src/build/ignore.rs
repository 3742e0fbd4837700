//! `.dockerignore`. The client applies it to everything but the two files that it must send.

use std::path::Path;

use bulkhead_tar::{matches, rooted};

/// Whether `pattern` matches `path` or a directory above it.
fn covers(pattern: &str, path: &Path) -> bool {
    let (pattern, names): (_, Vec<_>) = (
        rooted(pattern.as_ref()),
        path.iter().map(|name| name.to_string_lossy()).collect(),
    );
    // How many of the names the pattern so far can have matched.
    let mut reached = vec![0];
    for part in pattern.iter().map(|part| part.to_string_lossy()) {
        let any_depth = reached
            .first()
            .map_or(0..0, |least| *least..names.len() + 1);
        if part.starts_with("**") {
            reached = any_depth.collect();
        }
        if part != "**" {
            reached.retain(|count| names.get(*count).is_some_and(|name| matches(&part, name)));
            reached.iter_mut().for_each(|count| *count += 1);
        }
    }
    reached.iter().any(|count| *count > 0)
}

/// The last rule that covers the path decides.
pub fn excludes(rules: &str, path: &Path) -> bool {
    let rules = rules
        .trim_start_matches('\u{feff}')
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(str::trim);
    let mut rules = rules.map(|rule| {
        rule.strip_prefix('!')
            .map_or((rule, true), |exception| (exception.trim(), false))
    });
    rules
        .rfind(|(pattern, _)| covers(pattern, path))
        .is_some_and(|(_, excludes)| excludes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_dockers() {
        let path = Path::new("build/app/Dockerfile");
        for rules in [
            "*",
            "build",
            "/build/app/",
            "./*/*/Docker*",
            "**/Dockerfile",
            "**file",
            "!build\r\n build \r\n",
            "\u{feff}**",
        ] {
            assert!(excludes(rules, path), "{rules:?}");
        }
        for rules in [
            "",
            ".",
            "Dockerfile",
            "#build",
            "*\n!**/Dockerfile",
            "build/app/Dockerfile/more",
        ] {
            assert!(!excludes(rules, path), "{rules:?}");
        }
    }
}
