//! Secrets that never enter the VM.
//!
//! The guest has a *placeholder* for each. The gateway hands its TLS connections to that secret's hosts to the `proxy`, which
//! puts the true value into each request and takes it out of each answer (`rewrite`). The guest trusts the proxy through the
//! container's own certificate `authority`.

mod authority;
mod body;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod proxy;
mod rewrite;
mod substitution;

use std::fmt;

use serde::{Deserialize, Serialize};

use self::authority::Authority;
pub(crate) use self::proxy::{MAX_CLIENT_HELLO, Proxy, Route, Verdict};
use crate::egress::Rule;

/// What each placeholder starts with, so that a user who meets one can tell what it is.
const PLACEHOLDER_PREFIX: &str = "placeholder";
/// The fewest random characters in a placeholder. With these, no other text in a request is taken for one.
const MIN_RANDOM_LENGTH: usize = 16;

/// One container's secrets, with its authority. They are stored, so their serialized names must never change.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProxiedSecrets {
    /// The secrets, none of which has an empty value.
    pub secrets: Vec<Secret>,
    authority: Authority,
}

/// A variable whose value only its hosts get.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    /// The variable's name.
    pub name: String,
    /// The true value.
    pub value: String,
    /// What the guest has in its place.
    pub placeholder: String,
    hosts: Vec<Rule>,
}

/// One request that has carried a secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SecretUse {
    /// The secret's name.
    pub secret: String,
    /// The server's name or address.
    pub host: String,
    /// The request's method.
    pub method: String,
    /// The start of the request's path, without its query.
    pub path: String,
    /// How many uses the rate limit has kept from being reported since the last report.
    pub unreported: u64,
}

impl Secret {
    /// Makes a secret with a new placeholder. That is as long as the value unless the value is short, so that an answer which
    /// echoes it keeps its length.
    pub fn new(name: String, value: String, hosts: Vec<Rule>) -> std::io::Result<Self> {
        const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
        let length = value.len().saturating_sub(PLACEHOLDER_PREFIX.len());
        let mut random = vec![0; length.max(MIN_RANDOM_LENGTH)];
        (crate::tls::provider().secure_random.fill(&mut random))
            .map_err(|_| std::io::Error::other("there are no random numbers"))?;
        let letters =
            (random.iter()).map(|byte| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()]));
        Ok(Self {
            name,
            value,
            placeholder: PLACEHOLDER_PREFIX.chars().chain(letters).collect(),
            hosts,
        })
    }

    /// Whether the server with this lower-case name, or address, may have the value.
    fn is_for(&self, host: &str, port: u16) -> bool {
        self.hosts.iter().any(|rule| rule.covers_host(host, port))
    }
}

impl ProxiedSecrets {
    /// Makes a new authority, which can vouch for the hosts of `secrets` and for no others.
    pub fn new(secrets: Vec<Secret>) -> Result<Self, rcgen::Error> {
        let hosts = secrets.iter().flat_map(|secret| &secret.hosts);
        Ok(Self {
            authority: Authority::generate(hosts)?,
            secrets,
        })
    }

    /// The authority's certificate in PEM, which the guest is to trust.
    pub fn certificate(&self) -> &str {
        &self.authority.certificate
    }
}

/// Shows the names alone, so that no log can have a value or the key.
impl fmt::Debug for ProxiedSecrets {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let names = self.secrets.iter().map(|secret| &secret.name);
        formatter.debug_list().entries(names).finish()
    }
}
