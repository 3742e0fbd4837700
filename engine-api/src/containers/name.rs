//! Container names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::digest::random_bytes;
use crate::error::Error;

const QUALITIES: &str = "amber brisk calm deep eager fair gentle hardy idle jolly keen lively misty nimble open proud \
    quiet rapid salty steady taut trim upright vivid warm wary young zesty bright coastal distant early";
const THINGS: &str = "anchor beacon buoy capstan compass cove current davit deck estuary fathom galley harbour hatch \
    helm hull inlet jetty keel lagoon lantern mast mooring oar pier quay reef rudder sail sextant tide wake";

/// Without the slash that the API puts in front.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name(String);

impl Name {
    /// With a number at the end if `crowded`.
    pub fn random(crowded: bool) -> Self {
        let [quality, thing, high, low] = random_bytes();
        let pick = |words: &'static str, index: u8| {
            words
                .split_whitespace()
                .cycle()
                .nth(index.into())
                .unwrap_or_default()
        };
        let number = if crowded {
            u16::from_be_bytes([high, low]).to_string()
        } else {
            String::new()
        };
        Self(format!(
            "{}_{}{number}",
            pick(QUALITIES, quality),
            pick(THINGS, thing)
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
