//! Image names: `[registry/]path[:tag][@digest]`.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::digest::{Digest, is_hexadecimal};
use crate::error::{Error, Result};

pub const DOCKER_HUB: &str = "docker.io";
const OFFICIAL: &str = "library/";
const MAX_NAME_LENGTH: usize = 255;

type Pattern = LazyLock<Option<Regex>>;
static DOMAIN: Pattern = LazyLock::new(|| {
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
    Regex::new(&format!(
        r"^({label}(\.{label})*|\[[a-fA-F0-9:]+\])(:[0-9]+)?$"
    ))
    .ok()
});
static COMPONENT: Pattern =
    LazyLock::new(|| Regex::new("^[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*$").ok());
static TAG: Pattern = LazyLock::new(|| Regex::new(r"^\w[\w.-]{0,127}$").ok());

fn fits(pattern: &Pattern, text: &str) -> bool {
    pattern
        .as_ref()
        .is_some_and(|pattern| pattern.is_match(text))
}

fn malformed(detail: &str) -> Error {
    Error::Invalid(format!("invalid reference format{detail}"))
}

/// The registry that an address such as `https://index.docker.io/v1/` or `lab.example:5000` stands for.
pub fn domain_of(address: &str) -> Result<&str> {
    let rest = ["https://", "http://"]
        .iter()
        .find_map(|scheme| address.strip_prefix(scheme))
        .unwrap_or(address);
    match rest.split('/').next().unwrap_or_default() {
        "index.docker.io" | "registry-1.docker.io" => Ok(DOCKER_HUB),
        domain if fits(&DOMAIN, domain) => Ok(domain),
        _ => Err(Error::Invalid(format!(
            "invalid registry address {address:?}"
        ))),
    }
}

/// The registry that `name` starts with, or Docker Hub, and the rest of it.
pub fn split_domain(name: &str) -> (&str, &str) {
    let is_domain = |first: &str| {
        first.contains(['.', ':']) || first == "localhost" || first.contains(char::is_uppercase)
    };
    match name.split_once('/').filter(|(first, _)| is_domain(first)) {
        Some(("index.docker.io", path)) => (DOCKER_HUB, path),
        other => other.unwrap_or((DOCKER_HUB, name)),
    }
}

/// A registry and a path in it, both in full.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Repository {
    domain: String,
    path: String,
}

impl Repository {
    fn parse(name: &str) -> Result<Self> {
        let (domain, path) = split_domain(name);
        let path = if domain == DOCKER_HUB && !path.contains('/') {
            format!("{OFFICIAL}{path}")
        } else {
            path.to_owned()
        };
        if path.contains(char::is_uppercase) {
            return Err(malformed(&format!(
                ": repository name ({path}) must be lowercase"
            )));
        }
        if domain.len() + path.len() >= MAX_NAME_LENGTH {
            return Err(malformed(&format!(
                ": repository name must not be more than {MAX_NAME_LENGTH} characters"
            )));
        }
        if !fits(&DOMAIN, domain) || !path.split('/').all(|component| fits(&COMPONENT, component)) {
            return Err(malformed(""));
        }
        Ok(Self {
            domain: domain.to_owned(),
            path,
        })
    }

    pub fn domain(&self) -> &str {
        &self.domain
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// Without the parts that go without saying.
    pub fn familiar(&self) -> String {
        if self.domain != DOCKER_HUB {
            return self.to_string();
        }
        self.path
            .strip_prefix(OFFICIAL)
            .filter(|name| !name.contains('/'))
            .unwrap_or(&self.path)
            .to_owned()
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.domain, self.path)
    }
}

/// Which of a repository's images.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            _ if text.contains(':') => text.parse().map(Self::Digest),
            _ if fits(&TAG, text) => Ok(Self::Tag(text.to_owned())),
            _ => Err(malformed(": invalid tag format")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(formatter),
            Self::Digest(digest) => digest.fmt(formatter),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub repository: Repository,
    pub version: Version,
}

/// The repository that `text` names, and the version if it names one. A digest wins over a tag.
pub fn split(text: &str) -> Result<(Repository, Option<Version>)> {
    if text.len() == 64 && is_hexadecimal(text) {
        return Err(malformed(
            ": a repository name cannot be 64 hexadecimal digits",
        ));
    }
    let (rest, digest) = text
        .split_once('@')
        .map_or((text, None), |(rest, digest)| (rest, Some(digest)));
    let tagged = rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let repository = Repository::parse(tagged.map_or(rest, |(name, _)| name))?;
    let tag = tagged.map(|(_, tag)| tag.parse()).transpose()?;
    Ok((
        repository,
        digest
            .map(|digest| digest.parse().map(Version::Digest))
            .transpose()?
            .or(tag),
    ))
}

impl Reference {
    pub fn is_tag(&self) -> bool {
        matches!(self.version, Version::Tag(_))
    }

    /// For a name that the user gives to an image. Only a registry's manifest can vouch for a digest.
    pub fn require_tag(&self) -> Result<()> {
        self.is_tag()
            .then_some(())
            .ok_or_else(|| Error::invalid("refusing to create a tag with a digest reference"))
    }

    fn suffix(&self) -> String {
        format!("{}{}", if self.is_tag() { ':' } else { '@' }, self.version)
    }

    pub fn familiar(&self) -> String {
        self.repository.familiar() + &self.suffix()
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (repository, version) = split(text)?;
        Ok(Self {
            repository,
            version: version.unwrap_or_else(|| Version::Tag("latest".to_owned())),
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{}", self.repository, self.suffix())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (given, full) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("index.docker.io/busybox:1", "docker.io/library/busybox:1"),
            ("team/app", "docker.io/team/app:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/a/b__c:V1", "[::1]:5000/a/b__c:V1"),
            (
                &format!("app:1@{digest}"),
                &format!("docker.io/library/app@{digest}"),
            ),
        ] {
            assert_eq!(given.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn malformed_names_are_refused() {
        for name in [
            "",
            "App",
            "a//b",
            "a/../b",
            "a:",
            "a:-x",
            "a@sha256:12",
            "a b",
            "a?x",
            "a\n",
            &"f".repeat(64),
        ] {
            assert!(name.parse::<Reference>().is_err(), "{name:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_full_form_reads_back_and_is_safe_in_a_url(text in "([a-c0-1]{1,3}[./:_@A%-]?){1,5}") {
            if let Ok(reference) = text.parse::<Reference>() {
                prop_assert_eq!(reference.to_string().parse::<Reference>(), Ok(reference.clone()));
                let path = reference.repository.path();
                prop_assert!(!path.contains(['%', ':', '@']) && !path.contains(".."));
            }
        }
    }
}
