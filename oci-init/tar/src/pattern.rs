//! Wildcards as Go's `filepath.Match` has them, which Dockerfiles are written for.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Whether `text` is a pattern, and not just a name.
pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// The character at the start of `pattern`, which may be escaped, and what follows it.
fn literal(pattern: &[char]) -> Option<(char, &[char])> {
    match pattern {
        ['\\', found, rest @ ..] | [found, rest @ ..] => Some((*found, rest)),
        [] => None,
    }
}

/// What is left of `pattern`, if its first element accepts `found`.
fn accept(pattern: &[char], found: char) -> Option<&[char]> {
    let (negated, mut class) = match pattern {
        ['?', rest @ ..] => return Some(rest),
        ['[', '^', class @ ..] => (true, class),
        ['[', class @ ..] => (false, class),
        _ => return literal(pattern).and_then(|(wanted, rest)| (wanted == found).then_some(rest)),
    };
    let mut is_member = false;
    while class.first() != Some(&']') {
        let (low, rest) = literal(class)?;
        let high;
        (high, class) = rest
            .strip_prefix(&['-'])
            .map_or(Some((low, rest)), literal)?;
        is_member |= (low..=high).contains(&found);
    }
    (is_member != negated).then(|| &class[1..])
}

/// Whether one component of a pattern matches one name. A malformed pattern matches nothing.
pub fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name): (Vec<_>, Vec<_>) = (pattern.chars().collect(), name.chars().collect());
    let (mut pattern, mut name) = (&pattern[..], &name[..]);
    // Only the latest star ever needs to take more, which keeps this from being exponential.
    let mut retry = None;
    loop {
        if let ['*', rest @ ..] = pattern {
            (pattern, retry) = (rest, Some((rest, name)));
        } else if let Some(rest) = name.first().and_then(|found| accept(pattern, *found)) {
            (pattern, name) = (rest, &name[1..]);
        } else if pattern.is_empty() && name.is_empty() {
            return true;
        } else if let Some((after_star, [_, shorter @ ..])) = retry {
            (pattern, name, retry) = (after_star, shorter, Some((after_star, shorter)));
        } else {
            return false;
        }
    }
}

/// The paths that `pattern` matches, in order. `list` gives the names in a directory, and none for anything else.
pub fn expand(pattern: &Path, list: impl Fn(&Path) -> Vec<OsString>) -> Vec<PathBuf> {
    pattern
        .iter()
        .fold(vec![PathBuf::new()], |parents, component| {
            let component = component.to_string_lossy();
            let within = |parent: &PathBuf| {
                let names = list(parent)
                    .into_iter()
                    .filter(|name| matches(&component, &name.to_string_lossy()));
                let mut paths: Vec<_> = names.map(|name| parent.join(name)).collect();
                paths.sort();
                paths
            };
            parents.iter().flat_map(within).collect()
        })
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

    fn slowly(pattern: &[u8], name: &[u8]) -> bool {
        match (pattern, name) {
            ([b'*', rest @ ..], _) => (0..=name.len()).any(|skip| slowly(rest, &name[skip..])),
            ([wanted, rest @ ..], [found, more @ ..]) => {
                [*found, b'?'].contains(wanted) && slowly(rest, more)
            }
            _ => pattern.is_empty() && name.is_empty(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn stars_match_as_if_every_split_were_tried(pattern in "[ab*?]{0,7}", name in "[ab]{0,7}") {
            prop_assert_eq!(matches(&pattern, &name), slowly(pattern.as_bytes(), name.as_bytes()));
        }
    }
}
