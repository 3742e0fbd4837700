//! The settings for remote clients: `listen`, `tlscacert`, `tlscert` and `tlskey`.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use hyper::http::uri::Authority;
use serde::Deserialize;

use super::Settings;
use crate::error::{Error, Result};

/// Docker's port for its API over TLS.
const DEFAULT_PORT: u16 = 2376;

/// An address of the form `tcp://HOST[:PORT]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ListenAddress {
    /// A name or an address, which is in brackets if it is IPv6.
    host: String,
    port: u16,
}

impl ListenAddress {
    pub fn host_and_port(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }
}

impl FromStr for ListenAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let rest = text.strip_prefix("tcp://")?.trim_end_matches('/');
            let authority: Authority = rest.parse().ok()?;
            let host =
                Some(authority.host()).filter(|host| !host.is_empty() && rest.starts_with(host))?;
            let port = if host == rest {
                DEFAULT_PORT
            } else {
                authority.port_u16()?
            };
            Some(Self {
                host: host.to_owned(),
                port,
            })
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not an address such as tcp://0.0.0.0:2376"
            ))
        })
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "tcp://{}", self.host_and_port())
    }
}

/// Where remote clients are served, with the files in PEM for that.
pub struct Remote<'a> {
    pub address: &'a ListenAddress,
    /// The authorities whose certificates let a client in.
    pub authorities: &'a Path,
    pub certificate: &'a Path,
    pub key: &'a Path,
}

impl Settings {
    /// Returns the settings for remote clients, if there are any. It fails unless all four are there.
    pub fn remote(&self) -> Result<Option<Remote<'_>>> {
        match (&self.listen, &self.tlscacert, &self.tlscert, &self.tlskey) {
            (None, None, None, None) => Ok(None),
            (Some(address), Some(authorities), Some(certificate), Some(key)) => Ok(Some(Remote {
                address,
                authorities,
                certificate,
                key,
            })),
            (Some(_), ..) => Err(Error::invalid(
                "listen needs tlscacert, tlscert and tlskey: the API is never served over TCP without client certificates",
            )),
            (None, ..) => Err(Error::invalid(
                "tlscacert, tlscert and tlskey have no use without listen",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_needs_its_scheme_and_a_host() {
        let shown = |text: &str| {
            text.parse::<ListenAddress>()
                .map(|address| address.to_string())
                .ok()
        };
        assert_eq!(shown("tcp://[::1]").unwrap(), "tcp://[::1]:2376");
        assert_eq!(
            shown("tcp://node.example:1/").unwrap(),
            "tcp://node.example:1"
        );
        for bad in [
            "0.0.0.0:2376",
            "unix:///a",
            "tcp://",
            "tcp://:1",
            "tcp://a:",
            "tcp://a:65536",
            "tcp://b@a:1",
            "tcp://a/b",
        ] {
            assert_eq!(shown(bad), None, "{bad}");
        }
    }
}
