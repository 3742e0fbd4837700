//! Patterns for the names of images, as in `allowed-images` and `[resources.images]`.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::reference::{Reference, Version, split_reference};

/// An image's name, in which `*` stands for anything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ImagePattern {
    /// The pattern as the operator wrote it.
    text: String,
    /// The repository's full name, with its registry.
    repository: String,
    /// The tag or digest, or `None` to match any.
    version: Option<String>,
}

/// Whether all of `text` matches `pattern`, in which `*` stands for any run of characters.
fn matches_glob(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text
        .strip_prefix(start)
        .and_then(|text| text.strip_suffix(end));
    between.is_some_and(|between| {
        middle
            .split('*')
            .try_fold(between, |left, part| Some(left.split_once(part)?.1))
            .is_some()
    })
}

impl TryFrom<String> for ImagePattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        // The pattern is parsed as a name, so that `redis` gets its registry and `library/` as names do. A star is not
        // valid there, so each is replaced meanwhile by a word that no real name has.
        const STAR: &str = "x0star0x";
        let (repository, version) = split_reference(&text.replace('*', STAR))
            .map_err(|error| error.prefixed(format_args!("image pattern {text:?}")))?;
        let full = repository.to_string().replace(STAR, "*");
        let repository = match text.split([':', '@']).next() {
            Some("*") => "*".to_owned(),
            _ => full,
        };
        Ok(Self {
            repository,
            version: version.map(|version| version.to_string().replace(STAR, "*")),
            text,
        })
    }
}

impl From<ImagePattern> for String {
    fn from(pattern: ImagePattern) -> Self {
        pattern.text
    }
}

impl ImagePattern {
    pub fn matches(&self, name: &Reference) -> bool {
        // A star in the registry's name must not reach into the path.
        let in_registry = self
            .repository
            .split_once('/')
            .is_none_or(|(domain, _)| matches_glob(domain, name.repository.domain()));
        let has_version = self
            .version
            .as_ref()
            .is_none_or(|version| match &name.version {
                Version::Tag(tag) => matches_glob(version, tag),
                Version::Digest(digest) => version == "*" || *version == digest.to_string(),
            });
        in_registry && has_version && matches_glob(&self.repository, &name.repository.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_the_names_that_it_seems_to() {
        for (pattern, matching, other) in [
            ("redis", "docker.io/library/redis:7", "example.com/redis"),
            ("redis", "redis", "redis-tools"),
            ("python:3*", "python:3.13", "python"),
            ("team/*", "team/a/b:1", "teams/a"),
            (
                "*.example.com/*",
                "a.example.com/b",
                "other.test/a.example.com/b",
            ),
            (
                "localhost:5000/*-ci",
                "localhost:5000/a-ci",
                "localhost:5001/a-ci",
            ),
            ("*:stable", "example.com/a:stable", "a"),
        ] {
            let pattern = ImagePattern::try_from(pattern.to_owned()).unwrap();
            assert!(
                pattern.matches(&matching.parse().unwrap())
                    && !pattern.matches(&other.parse().unwrap()),
                "{pattern:?}"
            );
        }
    }
}
