//! Where a repository may be fetched from: the operator's mirrors and insecure registries.

use std::net::IpAddr;

use reqwest::Url;

use crate::error::{Error, Result};
use crate::images::reference::{DOCKER_HUB, Repository};

const HUB_URL: &str = "https://registry-1.docker.io/";

pub struct Registries {
    pub mirrors: Vec<Url>,
    pub insecure: Vec<String>,
}

pub struct Endpoint {
    /// Ends in a slash.
    pub url: String,
    /// Whether any certificate will do, and plain HTTP if there is no TLS at all.
    pub insecure: bool,
    pub is_mirror: bool,
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

impl Registries {
    pub fn new(mirrors: &[String], insecure: &[String]) -> Result<Self> {
        let mirror = |text: &String| {
            let url = Url::parse(&format!("{}/", text.trim_end_matches('/'))).ok();
            url.filter(|url| {
                ["http", "https"].contains(&url.scheme())
                    && url.query().is_none()
                    && url.username().is_empty()
            })
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "--registry-mirror {text:?} is not a plain http:// or https:// URL"
                ))
            })
        };
        let host = |text: &String| {
            let host = text
                .trim_start_matches("http://")
                .trim_start_matches("https://")
                .trim_end_matches('/');
            let url = Url::parse(&format!("https://{host}"))
                .ok()
                .filter(|_| !host.contains('/'));
            url.map(|url| url.authority().to_owned()).ok_or_else(|| {
                Error::Invalid(format!(
                    "--insecure-registry {text:?} is not HOST or HOST:PORT"
                ))
            })
        };
        Ok(Self {
            mirrors: mirrors.iter().map(mirror).collect::<Result<_>>()?,
            insecure: insecure.iter().map(host).collect::<Result<_>>()?,
        })
    }

    /// In the order to try them. As on Docker, mirrors are of Docker Hub only, and loopback is always insecure.
    pub(in crate::images) fn endpoints(&self, repository: &Repository) -> Vec<Endpoint> {
        let endpoint = |url: String, is_mirror| {
            let is_listed = |url: &Url| self.insecure.iter().any(|host| host == url.authority());
            Endpoint {
                insecure: Url::parse(&url).is_ok_and(|url| is_loopback(&url) || is_listed(&url)),
                url,
                is_mirror,
            }
        };
        if repository.domain() != DOCKER_HUB {
            return vec![endpoint(format!("https://{}/", repository.domain()), false)];
        }
        let mirrors = self
            .mirrors
            .iter()
            .map(|mirror| endpoint(mirror.to_string(), true));
        mirrors
            .chain([endpoint(HUB_URL.to_owned(), false)])
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::images::Reference;

    fn endpoints(name: &str) -> Vec<(String, bool)> {
        let registries = Registries::new(
            &["https://mirror.example/hub".into()],
            &["http://lab.example:5000".into()],
        )
        .unwrap();
        let found = registries.endpoints(&name.parse::<Reference>().unwrap().repository);
        found
            .into_iter()
            .map(|endpoint| (endpoint.url, endpoint.insecure))
            .collect()
    }

    #[test]
    fn mirrors_come_first_and_only_for_docker_hub() {
        assert_eq!(
            endpoints("busybox"),
            [
                ("https://mirror.example/hub/".into(), false),
                (HUB_URL.into(), false)
            ]
        );
        assert_eq!(
            endpoints("other.example/app"),
            [("https://other.example/".into(), false)]
        );
    }

    #[test]
    fn only_loopback_and_listed_hosts_are_insecure() {
        for (name, insecure) in [
            ("lab.example:5000/a", true),
            ("lab.example/a", false),
            ("[::1]:5000/a", true),
            ("127.example/a", false),
        ] {
            assert_eq!(endpoints(name)[0].1, insecure, "{name}");
        }
    }
}
