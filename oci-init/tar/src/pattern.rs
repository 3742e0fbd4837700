//! Matches wildcards as Go's `filepath.Match` does, since Dockerfiles and `.dockerignore` files are written for it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Whether `text` is a pattern, and not just a name.
pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Splits `pattern` into its first character, which may be escaped, and the rest.
fn literal(pattern: &[char]) -> Option<(char, &[char])> {
    match pattern {
        ['\\', found, rest @ ..] | [found, rest @ ..] => Some((*found, rest)),
        [] => None,
    }
}

/// Returns the rest of `pattern` if its first element (a character, `?` or a class) accepts the character `found`.
fn accept(pattern: &[char], found: char) -> Option<&[char]> {
    let (negated, mut class) = match pattern {
        ['?', rest @ ..] => return Some(rest),
        ['[', '^', class @ ..] => (true, class),
        ['[', class @ ..] => (false, class),
        _ => {
            let (wanted, rest) = literal(pattern)?;
            return (wanted == found).then_some(rest);
        }
    };
    let mut is_member = false;
    while class.first() != Some(&']') {
        let (low, rest) = literal(class)?;
        let (high, rest) = match rest {
            ['-', range_end @ ..] => literal(range_end)?,
            _ => (low, rest),
        };
        class = rest;
        is_member |= (low..=high).contains(&found);
    }
    (is_member != negated).then(|| &class[1..])
}

/// Whether one component of a pattern matches one name. A malformed pattern matches nothing.
pub fn matches(pattern: &str, name: &str) -> bool {
    let pattern: Vec<char> = pattern.chars().collect();
    let name: Vec<char> = name.chars().collect();
    let mut pattern = &pattern[..];
    let mut name = &name[..];
    // What was left of the pattern and of the name after the latest star. On a mismatch that star takes one more
    // character. No earlier star ever needs to, which keeps this from being exponential.
    let mut backtrack = None;
    loop {
        if let ['*', rest @ ..] = pattern {
            pattern = rest;
            backtrack = Some((pattern, name));
        } else if let Some(rest) = name.first().and_then(|found| accept(pattern, *found)) {
            pattern = rest;
            name = &name[1..];
        } else if pattern.is_empty() && name.is_empty() {
            return true;
        } else if let Some((after_star, [_, shorter @ ..])) = backtrack {
            pattern = after_star;
            name = shorter;
            backtrack = Some((pattern, name));
        } else {
            return false;
        }
    }
}

/// Returns the paths that `pattern` matches, sorted. `list` gives the names in a directory, and none for any other
/// path.
pub fn expand(pattern: &Path, list: impl Fn(&Path) -> Vec<OsString>) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::new()];
    for component in pattern {
        let component = component.to_string_lossy();
        let mut children = Vec::new();
        for parent in &paths {
            let mut names = list(parent);
            names.retain(|name| matches(&component, &name.to_string_lossy()));
            names.sort();
            children.extend(names.iter().map(|name| parent.join(name)));
        }
        paths = children;
    }
    paths
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn wildcards_are_gos() {
        let accepted = [
            ("*", ".hidden"),
            ("a*c*", "abcbc"),
            ("?.txt", "é.txt"),
            ("[a-cx]1", "b1"),
            ("[^a]", "b"),
        ];
        let escaped = [(r"\*", "*"), ("a[[]0].txt", "a[0].txt"), ("[!a]", "!")];
        assert!(
            accepted
                .iter()
                .chain(&escaped)
                .all(|(pattern, name)| matches(pattern, name))
        );
        let refused = [
            ("a*c", "abcb"),
            ("?", ""),
            ("[^a]", "a"),
            ("[a", "a"),
            (r"\*", "a"),
            ("[!a]", "b"),
        ];
        assert!(!refused.iter().any(|(pattern, name)| matches(pattern, name)));
    }

    fn matches_by_brute_force(pattern: &[u8], name: &[u8]) -> bool {
        match (pattern, name) {
            ([b'*', rest @ ..], _) => {
                (0..=name.len()).any(|skip| matches_by_brute_force(rest, &name[skip..]))
            }
            ([wanted, rest @ ..], [found, more @ ..]) => {
                [*found, b'?'].contains(wanted) && matches_by_brute_force(rest, more)
            }
            _ => pattern.is_empty() && name.is_empty(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn stars_match_as_if_every_split_were_tried(pattern in "[ab*?]{0,7}", name in "[ab]{0,7}") {
            prop_assert_eq!(matches(&pattern, &name), matches_by_brute_force(pattern.as_bytes(), name.as_bytes()));
        }
    }
}
