//! Container names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::digest::random_bytes;
use crate::error::Error;

/// A random name is one of these words and one of [`THINGS`].
const QUALITIES: &str = "amber brisk calm deep eager fair gentle hardy idle jolly keen lively misty nimble open proud \
    quiet rapid salty steady taut trim upright vivid warm wary young zesty bright coastal distant early";
const THINGS: &str = "anchor beacon buoy capstan compass cove current davit deck estuary fathom galley harbour hatch \
    helm hull inlet jetty keel lagoon lantern mast mooring oar pier quay reef rudder sail sextant tide wake";

/// A valid name of a container. `as_str` gives it bare, and `Display` with the slash that the API puts in front.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name(String);

impl Name {
    /// Returns a name such as `calm_harbour`.
    pub fn random() -> Self {
        let [quality, thing] = random_bytes();
        let pick = |words: &'static str, index: u8| {
            words
                .split_whitespace()
                .cycle()
                .nth(index.into())
                .unwrap_or_default()
        };
        Self(format!(
            "{}_{}",
            pick(QUALITIES, quality),
            pick(THINGS, thing)
        ))
    }

    /// Returns a random name with a number at its end, for when one without was taken.
    pub fn random_numbered() -> Self {
        Self(format!(
            "{}{}",
            Self::random().0,
            u16::from_ne_bytes(random_bytes())
        ))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.strip_prefix('/').unwrap_or(text);
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
        if name.len() > 1 && name.starts_with(char::is_alphanumeric) && name.chars().all(is_allowed)
        {
            return Ok(Self(name.to_owned()));
        }
        Err(Error::Invalid(format!(
            "Invalid container name ({text}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
        )))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "/{}", self.0)
    }
}
