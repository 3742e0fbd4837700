//! SHA-256 digests, and the random ids that look like them. Both are safe as file names.

use std::str::FromStr;
use std::{fmt, io};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// 64 lower-case hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Id(String);

impl Id {
    pub fn random() -> Self {
        loop {
            let id = Self(hex::encode(random_bytes::<32>()));
            // The short form becomes a host name, which must not look like a number.
            if id.short().parse::<f64>().is_err() {
                return id;
            }
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn short(&self) -> &str {
        &self.0[..12]
    }
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // Up to 256 bytes, this fails only if a signal arrives before the kernel's pool is ready.
    while rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty()).is_err() {}
    bytes
}

pub fn is_hexadecimal(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Id {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        if text.len() == 64 && is_hexadecimal(&text) {
            Ok(Self(text))
        } else {
            Err(Error::Invalid(format!("invalid id {text:?}")))
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(Id);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(bytes);
        hasher.finish()
    }

    /// Without the algorithm.
    pub fn id(&self) -> &Id {
        &self.0
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = text
            .strip_prefix("sha256:")
            .and_then(|digits| Id::try_from(digits.to_owned()).ok());
        id.map(Self).ok_or_else(|| {
            Error::Invalid(format!(
                "invalid digest {text:?}: expected sha256: and 64 hexadecimal digits"
            ))
        })
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}

pub struct Hasher {
    context: Context,
    pub length: u64,
}

impl Default for Hasher {
    fn default() -> Self {
        Self {
            context: Context::new(&SHA256),
            length: 0,
        }
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
        self.length += bytes.len() as u64;
    }

    pub fn finish(self) -> Digest {
        Digest(Id(hex::encode(self.context.finish())))
    }
}
