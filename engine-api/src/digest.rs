//! SHA-256 digests, and the random ids that look like them. Both are safe as file names.

use std::str::FromStr;
use std::{fmt, io};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The number of hexadecimal digits in an id or a digest.
const ID_LENGTH: usize = 64;
/// The number of digits that Docker shows of an id.
const SHORT_ID_LENGTH: usize = 12;

/// The id of a container, a network or the like, or the digits of a digest: 64 lower-case hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Id(String);

impl Id {
    /// Makes a new id from the kernel's random numbers.
    pub fn random() -> Self {
        loop {
            let id = Self(hex::encode(random_bytes::<{ ID_LENGTH / 2 }>()));
            // The short form becomes a host name, which must not look like a number.
            if id.short().parse::<f64>().is_err() {
                return id;
            }
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the first digits, which is how Docker shows an id.
    pub fn short(&self) -> &str {
        &self.0[..SHORT_ID_LENGTH]
    }
}

/// Returns bytes that are random enough for a key. `N` must be at most 256, which `getrandom` never cuts short.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // At that size, the call fails only if a signal arrives before the kernel's pool is ready.
    while rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty()).is_err() {}
    bytes
}

/// Returns whether `text` is one or more lower-case hexadecimal digits.
pub fn is_hexadecimal(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Returns whether `text` has the form of a whole [`Id`].
pub fn is_full_id(text: &str) -> bool {
    text.len() == ID_LENGTH && is_hexadecimal(text)
}

impl TryFrom<String> for Id {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        if is_full_id(&text) {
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

/// A SHA-256 digest, written `sha256:` and its digits. No other algorithm is supported.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(Id);

impl Digest {
    /// Computes the digest of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(bytes);
        hasher.finish()
    }

    /// Returns the digits, without the `sha256:` before them.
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

/// Computes a [`Digest`] of bytes that arrive piece by piece.
pub struct Hasher {
    context: Context,
    /// How many bytes have been hashed.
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
    /// Hashes the next piece.
    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
        self.length += bytes.len() as u64;
    }

    /// Returns the digest of all the pieces.
    pub fn finish(self) -> Digest {
        Digest(Id(hex::encode(self.context.finish())))
    }
}
