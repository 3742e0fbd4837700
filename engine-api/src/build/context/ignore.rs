//! The rules of `.dockerignore` and `COPY --exclude`.
//!
//! It is the client that applies a `.dockerignore`. A BuildKit client is told the rules. A classic one reads them itself,
//! but has to send the Dockerfile and `.dockerignore` in any case, and leaves it to the daemon to drop those.

use std::path::Path;

use bulkhead_tar::{clean, matches, rooted};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Returns the rules in the text of a `.dockerignore`, each a clean path, after a `!` if it is an exception.
pub fn ignore_rules(text: &str) -> Vec<String> {
    let lines = text.trim_start_matches(BYTE_ORDER_MARK).lines();
    let mut rules = Vec::new();
    for line in lines.filter(|line| !line.starts_with('#')).map(str::trim) {
        let (mark, pattern) = match line.strip_prefix('!') {
            Some(pattern) => ("!", pattern.trim()),
            None => ("", line),
        };
        // A pattern that leads out of the context matches nothing.
        let pattern = clean(pattern.as_ref()).unwrap_or_default();
        if !pattern.as_os_str().is_empty() {
            rules.push(format!("{mark}{}", pattern.display()));
        }
    }
    rules
}

/// Whether `rules` exclude `path`. The last rule that covers the path decides.
pub fn is_excluded(rules: &[String], path: &Path) -> bool {
    let covers_path = |rule: &&String| covers(rule.strip_prefix('!').unwrap_or(rule), path);
    let last = rules.iter().rev().find(covers_path);
    last.is_some_and(|rule| !rule.starts_with('!'))
}

/// Whether `pattern` matches `path` or a directory above it.
pub fn covers(pattern: &str, path: &Path) -> bool {
    let names: Vec<_> = path.iter().map(|name| name.to_string_lossy()).collect();
    // Each number of the path's names that the pattern's parts so far can have matched, in ascending order.
    let mut depths = vec![0];
    for part in &rooted(pattern.as_ref()) {
        let part = part.to_string_lossy();
        // `**` skips any number of directories, also where it only begins a part.
        if part.starts_with("**")
            && let Some(&least) = depths.first()
        {
            depths = (least..=names.len()).collect();
        }
        if part != "**" {
            depths.retain(|depth| names.get(*depth).is_some_and(|name| matches(&part, name)));
            for depth in &mut depths {
                *depth += 1;
            }
        }
    }
    depths.iter().any(|depth| *depth > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_dockers() {
        let path = Path::new("build/app/Dockerfile");
        let excludes = |text, path| is_excluded(&ignore_rules(text), path);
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
