//! Volume names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::digest::Id;
use crate::error::Error;

const MAX_LENGTH: usize = 255;

/// A valid name of a volume, which is safe to use as the name of a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VolumeName(String);

impl VolumeName {
    pub fn random() -> Self {
        Self(Id::random().to_string())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for VolumeName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
        if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_allowed) {
            return Err(Error::Invalid(format!(
                "create {name}: {name:?} includes invalid characters for a local volume name, only \
                 \"[a-zA-Z0-9][a-zA-Z0-9_.-]\" are allowed. If you intended to pass a host directory, use absolute path"
            )));
        }
        match name.len() {
            1 => Err(Error::Invalid(format!(
                "create {name}: volume name is too short, names should be at least two alphanumeric characters"
            ))),
            ..=MAX_LENGTH => Ok(Self(name.to_owned())),
            _ => Err(Error::Invalid(format!(
                "a volume name may have {MAX_LENGTH} characters at most"
            ))),
        }
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
