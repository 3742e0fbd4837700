//! Image references, `[registry/]path[:tag][@digest]`, with the grammar, defaults and errors of Docker's.
//!
//! oci-client parses all that follows the registry. The registry is parsed here, because oci-client refuses an IPv6
//! address, and takes the `Lab` of `Lab/app` for a namespace on Docker Hub.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use oci_client::ParseError;
use regex_lite::Regex;

use crate::digest::{Digest, is_full_id};
use crate::error::{Error, Result};

/// The registry of a name that gives none.
pub const DOCKER_HUB: &str = "docker.io";
/// The namespace on Docker Hub of a name that gives none.
pub const OFFICIAL_PREFIX: &str = "library/";
const DEFAULT_TAG: &str = "latest";
/// Docker's message for a name that does not parse.
const INVALID_FORMAT: &str = "invalid reference format";
/// The limit on a repository's full name, with its registry.
const MAX_NAME_LENGTH: usize = 255;

/// Matches a host name or a bracketed IPv6 address, and an optional port.
static DOMAIN: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
    Regex::new(&format!(
        r"^({label}(\.{label})*|\[[a-fA-F0-9:]+\])(:[0-9]+)?$"
    ))
    .ok()
});

fn is_valid_domain(text: &str) -> bool {
    DOMAIN.as_ref().is_some_and(|domain| domain.is_match(text))
}

/// Parses `path[:tag][@digest]`. The result's registry is a placeholder, under which the path is left as it is.
fn parse_after_domain(text: &str) -> Result<oci_client::Reference> {
    match format!("localhost/{text}").parse::<oci_client::Reference>() {
        // oci-client allows any Unicode letter in a tag, and Docker only ASCII.
        Ok(parsed) if text.is_ascii() => Ok(parsed),
        Ok(_) | Err(ParseError::ReferenceInvalidFormat) => Err(Error::invalid(INVALID_FORMAT)),
        Err(reason) => Err(invalid_format(reason)),
    }
}

fn invalid_format(reason: impl fmt::Display) -> Error {
    Error::Invalid(format!("{INVALID_FORMAT}: {reason}"))
}

/// Returns the registry that an address such as `https://index.docker.io/v1/` or `lab.example:5000` stands for.
pub fn domain_of(address: &str) -> Result<&str> {
    let without_scheme = ["https://", "http://"]
        .iter()
        .find_map(|scheme| address.strip_prefix(scheme))
        .unwrap_or(address);
    match without_scheme.split('/').next().unwrap_or_default() {
        "index.docker.io" | "registry-1.docker.io" => Ok(DOCKER_HUB),
        domain if is_valid_domain(domain) => Ok(domain),
        _ => Err(Error::Invalid(format!(
            "invalid registry address {address:?}"
        ))),
    }
}

/// Splits `name` into the registry that it starts with, or else Docker Hub, and the rest. Neither is validated.
pub fn split_domain(name: &str) -> (&str, &str) {
    let is_domain = |first: &str| {
        first.contains(['.', ':']) || first == "localhost" || first.contains(char::is_uppercase)
    };
    match name.split_once('/') {
        Some(("index.docker.io", path)) => (DOCKER_HUB, path),
        Some((first, path)) if is_domain(first) => (first, path),
        _ => (DOCKER_HUB, name),
    }
}

/// A registry and a path in it, both in full, such as `docker.io/library/busybox`. The path is safe in a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Repository {
    domain: String,
    path: String,
}

impl Repository {
    /// Refuses the name that stands for no image in a Dockerfile.
    pub fn check_not_scratch(&self) -> Result<()> {
        if self.familiar() == "scratch" {
            return Err(Error::invalid("'scratch' is a reserved name"));
        }
        Ok(())
    }

    /// Completes the name of an official image, and checks what the grammar of a path cannot.
    fn new(domain: &str, path: &str) -> Result<Self> {
        let path = if domain == DOCKER_HUB && !path.contains('/') {
            format!("{OFFICIAL_PREFIX}{path}")
        } else {
            path.to_owned()
        };
        if path.contains(char::is_uppercase) {
            return Err(invalid_format(format_args!(
                "repository name ({path}) must be lowercase"
            )));
        }
        if domain.len() + "/".len() + path.len() > MAX_NAME_LENGTH {
            return Err(invalid_format(format_args!(
                "repository name must not be more than {MAX_NAME_LENGTH} characters"
            )));
        }
        if !is_valid_domain(domain) {
            return Err(Error::invalid(INVALID_FORMAT));
        }
        Ok(Self {
            domain: domain.to_owned(),
            path,
        })
    }

    /// Returns the registry's host, with its port if it has one.
    pub fn domain(&self) -> &str {
        &self.domain
    }

    /// Returns the repository's name within its registry, such as `library/busybox`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Returns the short form that Docker shows to users, without `docker.io/` and `library/`.
    pub fn familiar(&self) -> String {
        if self.domain != DOCKER_HUB {
            return self.to_string();
        }
        match self.path.strip_prefix(OFFICIAL_PREFIX) {
            Some(name) if !name.contains('/') => name.to_owned(),
            _ => self.path.clone(),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.domain, self.path)
    }
}

/// The part of a reference that picks one of a repository's images.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Tag(String),
    /// The digest of a manifest or an index in the registry, which is not the image's id.
    Digest(Digest),
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains(':') {
            return text.parse().map(Self::Digest);
        }
        // oci-client parses only whole references, so the tag is given a path.
        match parse_after_domain(&format!("path:{text}")) {
            Ok(parsed) if parsed.tag() == Some(text) => Ok(Self::Tag(text.to_owned())),
            _ => Err(invalid_format(ParseError::TagInvalidFormat)),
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

/// The full name of one image. Parsing fills in the defaults, and `Display` writes them out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub repository: Repository,
    pub version: Version,
}

/// Parses a reference without giving it the default tag. If it has both a tag and a digest, the digest is returned.
pub fn split_reference(text: &str) -> Result<(Repository, Option<Version>)> {
    if is_full_id(text) {
        return Err(invalid_format(
            "a repository name cannot be 64 hexadecimal digits",
        ));
    }
    let (domain, rest) = split_domain(text);
    let path = rest.split([':', '@']).next().unwrap_or_default();
    let repository = Repository::new(domain, path)?;
    let parsed = parse_after_domain(rest)?;
    let version = match (parsed.digest(), parsed.tag()) {
        (Some(digest), _) => Some(Version::Digest(digest.parse()?)),
        // oci-client gives a bare path the tag `latest`.
        (None, Some(tag)) if path != rest => Some(Version::Tag(tag.to_owned())),
        (None, _) => None,
    };
    Ok((repository, version))
}

impl Reference {
    /// Returns whether the reference has a tag, as opposed to a digest.
    pub fn is_tag(&self) -> bool {
        matches!(self.version, Version::Tag(_))
    }

    /// Checks a name that the user gives to an image. Only a registry's manifest can vouch for a digest.
    pub fn require_tag(&self) -> Result<()> {
        if !self.is_tag() {
            return Err(Error::invalid(
                "refusing to create a tag with a digest reference",
            ));
        }
        // `sha256:abc` would be both this tag and an image's id.
        if self.repository.familiar() == "sha256" {
            return Err(Error::invalid(
                "refusing to create an ambiguous tag using digest algorithm as name",
            ));
        }
        Ok(())
    }

    fn suffix(&self) -> String {
        match &self.version {
            Version::Tag(tag) => format!(":{tag}"),
            Version::Digest(digest) => format!("@{digest}"),
        }
    }

    /// Returns the short form that Docker shows to users, such as `busybox:latest`.
    pub fn familiar(&self) -> String {
        self.repository.familiar() + &self.suffix()
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (repository, version) = split_reference(text)?;
        Ok(Self {
            repository,
            version: version.unwrap_or_else(|| Version::Tag(DEFAULT_TAG.to_owned())),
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

    #[test]
    fn a_first_component_with_a_capital_is_a_registry() {
        let reference: Reference = "Lab/app".parse().unwrap();
        assert_eq!(reference.repository.domain(), "Lab");
    }

    #[test]
    fn a_tag_is_ascii() {
        assert!("app:caf\u{e9}".parse::<Reference>().is_err());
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
