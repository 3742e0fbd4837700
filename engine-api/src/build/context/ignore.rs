//! The rules of `.dockerignore`. The client has applied them to every file but the Dockerfile and `.dockerignore`
//! itself, which it must send, so the daemon needs them only for those two.

use std::path::Path;

use bulkhead_tar::{matches, rooted};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Whether the text of a `.dockerignore` excludes `path`. The last rule that covers the path decides, and a rule that
/// starts with `!` is an exception.
pub fn excludes(rules: &str, path: &Path) -> bool {
    for line in rules.trim_start_matches(BYTE_ORDER_MARK).lines().rev() {
        if line.starts_with('#') {
            continue;
        }
        let rule = line.trim();
        let exception = rule.strip_prefix('!').map(str::trim);
        if covers(exception.unwrap_or(rule), path) {
            return exception.is_none();
        }
    }
    false
}

/// Whether `pattern` matches `path` or a directory above it.
fn covers(pattern: &str, path: &Path) -> bool {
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
