//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, read by the rules of Go's `httpproxy` package, which Docker's users have
//! written theirs for. reqwest's own rules know no ports and no `*.example.com`.

use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Url;

use crate::error::{Error, Result};

/// The proxies that the environment names.
pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    /// `NO_PROXY`, in lower case.
    exceptions: String,
}

impl Proxies {
    /// Reads each variable by its name in upper case, and then in lower case. `ALL_PROXY` stands in for a missing one.
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let read = |name: &str| {
            [variable(name), variable(&name.to_lowercase())]
                .into_iter()
                .flatten()
                .find(|value| !value.is_empty())
        };
        let proxy = |name| {
            let Some(text) = read(name).or_else(|| read("ALL_PROXY")) else {
                return Ok(None);
            };
            let scheme = if text.contains("://") { "" } else { "http://" };
            // The message leaves the value out, since that may hold a password.
            Url::parse(&format!("{scheme}{text}"))
                .map(Some)
                .map_err(|error| Error::Invalid(format!("{name} is not a URL: {error}")))
        };
        Ok(Self {
            http: proxy("HTTP_PROXY")?,
            https: proxy("HTTPS_PROXY")?,
            exceptions: read("NO_PROXY").unwrap_or_default().to_lowercase(),
        })
    }

    /// Returns the proxy for a request, or `None` if it goes directly. One for loopback always does.
    pub fn for_url(&self, url: &Url) -> Option<Url> {
        let host = url.host_str()?.trim_matches(['[', ']']);
        let port = url.port_or_known_default()?;
        let is_direct = host == "localhost"
            || host
                .parse::<IpAddr>()
                .is_ok_and(|address| address.is_loopback())
            || self
                .exceptions
                .split(',')
                .any(|entry| matches(entry.trim(), host, port));
        let proxy = if url.scheme() == "https" {
            &self.https
        } else {
            &self.http
        };
        proxy.clone().filter(|_| !is_direct)
    }
}

/// Whether one entry of `NO_PROXY` covers a destination.
fn matches(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(subnet) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| subnet.contains(&address));
    }
    let name = match entry.rsplit_once(':') {
        Some((name, wanted)) if entry.parse::<IpAddr>().is_err() => {
            if wanted.parse() != Ok(port) {
                return false;
            }
            name.trim_matches(['[', ']'])
        }
        _ => entry,
    };
    if entry == "*" {
        true
    } else if address.is_some() || name.is_empty() {
        address.is_some() && name.parse().ok() == address
    } else if let Some(domain) = name.strip_prefix("*.").or(name.strip_prefix('.')) {
        host.ends_with(&format!(".{domain}"))
    } else {
        host == name || host.ends_with(&format!(".{name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(url: &str, exceptions: &str) -> Option<String> {
        let variable = |name: &str| match name {
            "https_proxy" => Some("proxy.example:3128".to_owned()),
            "NO_PROXY" => Some(exceptions.to_owned()),
            _ => None,
        };
        Proxies::new(variable)
            .unwrap()
            .for_url(&url.parse().unwrap())
            .map(String::from)
    }

    #[test]
    fn a_proxy_is_for_its_own_scheme_and_never_for_loopback() {
        assert_eq!(
            proxy_for("https://a.example", "").unwrap(),
            "http://proxy.example:3128/"
        );
        for url in [
            "http://a.example",
            "https://localhost:5000",
            "https://127.0.0.2",
            "https://[::1]",
        ] {
            assert_eq!(proxy_for(url, ""), None, "{url}");
        }
    }

    #[test]
    fn exceptions_are_read_as_go_reads_them() {
        for (exceptions, host, is_direct) in [
            ("*", "a.example", true),
            ("*", "192.0.2.1", true),
            ("b.example, A.Example", "x.a.example", true),
            ("a.example", "a.example", true),
            ("a.example", "xa.example", false),
            (".a.example", "a.example", false),
            ("*.a.example", "a.example", false),
            ("*.a.example", "x.a.example", true),
            ("a.example:5000", "a.example:5000", true),
            ("a.example:5000", "a.example", false),
            ("a.example:443", "a.example", true),
            ("192.0.2.0/24", "192.0.2.9:5000", true),
            ("192.0.2.9:5000", "192.0.2.9:5001", false),
            ("2.9", "192.0.2.9", false),
            ("2001:db8::1", "[2001:db8::1]", true),
            ("[2001:db8::1]:5000", "[2001:db8::1]:5000", true),
            (",,", "a.example", false),
        ] {
            let proxy = proxy_for(&format!("https://{host}"), exceptions);
            assert_eq!(proxy.is_none(), is_direct, "{exceptions} {host}");
        }
    }
}
