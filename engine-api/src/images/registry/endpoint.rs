//! Where a registry is, and what the operator has said about it: mirrors, trust and credentials.

use std::net::IpAddr;
use std::path::Path;

use reqwest::{Certificate, Url};

use super::Credentials;
use crate::error::{Context, Error, Result};
use crate::reference::{DOCKER_HUB, domain_of};
use crate::settings::{RegistryAccess, RegistrySettings};

const HUB_URL: &str = "https://registry-1.docker.io/";
const HUB_SEARCH_URL: &str = "https://index.docker.io/";

pub struct Registries {
    pub mirrors: Vec<Url>,
    pub insecure: Vec<String>,
    /// By the authority of the registry's URL.
    access: RegistrySettings,
}

pub struct Endpoint {
    /// Ends in a slash.
    pub url: String,
    /// Whether any certificate will do, and plain HTTP if there is no TLS at all.
    pub insecure: bool,
    pub is_mirror: bool,
    access: RegistryAccess,
}

fn url_of(domain: &str) -> String {
    if domain == DOCKER_HUB {
        HUB_URL.to_owned()
    } else {
        format!("https://{domain}/")
    }
}

fn read_setting(path: &Path) -> Result<String> {
    if path.is_relative() {
        return Err(Error::Invalid(format!(
            "{} is not an absolute path",
            path.display()
        )));
    }
    std::fs::read_to_string(path).context(format_args!("read {}", path.display()))
}

/// The files are read for each use, so they may be renewed while the daemon runs.
impl Endpoint {
    pub fn authorities(&self) -> Result<Vec<Certificate>> {
        let Some(path) = &self.access.ca_file else {
            return Ok(Vec::new());
        };
        Certificate::from_pem_bundle(read_setting(path)?.as_bytes())
            .ok()
            .filter(|certificates| !certificates.is_empty())
            .ok_or_else(|| {
                Error::Invalid(format!("{} holds no certificate in PEM", path.display()))
            })
    }

    /// The client's credentials come first, except at a mirror that has its own: the client's are for Docker Hub.
    pub fn credentials(&self, given: &Credentials) -> Result<Credentials> {
        match (&self.access.username, &self.access.password_file) {
            (Some(username), Some(path)) if given.is_anonymous() || self.is_mirror => Ok(
                Credentials::password(username, read_setting(path)?.trim_end_matches(['\r', '\n'])),
            ),
            (Some(_), None) | (None, Some(_)) => {
                Err(Error::invalid("username and password-file go together"))
            }
            _ => Ok(given.clone()),
        }
    }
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
            access: RegistrySettings::new(),
        })
    }

    /// Takes in the settings, and reads their files once so that a mistake shows when the daemon starts.
    pub fn with_settings(mut self, settings: &RegistrySettings) -> Result<Self> {
        for (address, access) in settings {
            let mut add = || {
                let domain = domain_of(address)?;
                let url = Url::parse(&url_of(domain)).map_err(Error::invalid)?;
                if self
                    .access
                    .insert(url.authority().to_owned(), access.clone())
                    .is_some()
                {
                    return Err(Error::invalid("another section is for the same registry"));
                }
                let endpoint = self.origin(domain);
                endpoint
                    .authorities()
                    .and(endpoint.credentials(&Credentials::default()))
            };
            add().map_err(|error| error.prefixed(format_args!("[registries.{address:?}]")))?;
        }
        Ok(self)
    }

    /// As on Docker, loopback is always insecure.
    fn endpoint(&self, url: String, is_mirror: bool) -> Endpoint {
        let parsed = Url::parse(&url).ok();
        let is_listed = |url: &Url| self.insecure.iter().any(|host| host == url.authority());
        Endpoint {
            insecure: parsed
                .as_ref()
                .is_some_and(|url| is_loopback(url) || is_listed(url)),
            access: parsed
                .and_then(|url| self.access.get(url.authority()).cloned())
                .unwrap_or_default(),
            url,
            is_mirror,
        }
    }

    /// The registry itself.
    pub(in crate::images) fn origin(&self, domain: &str) -> Endpoint {
        self.endpoint(url_of(domain), false)
    }

    pub(super) fn search_endpoint(&self, domain: &str) -> Endpoint {
        let origin = self.origin(domain);
        if domain == DOCKER_HUB {
            Endpoint {
                url: HUB_SEARCH_URL.to_owned(),
                ..origin
            }
        } else {
            origin
        }
    }

    /// Where to read from, in the order to try them. As on Docker, mirrors are of Docker Hub only.
    pub(in crate::images) fn endpoints(&self, domain: &str) -> Vec<Endpoint> {
        let mirrors = self.mirrors.iter().filter(|_| domain == DOCKER_HUB);
        mirrors
            .map(|mirror| self.endpoint(mirror.to_string(), true))
            .chain([self.origin(domain)])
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
        let found = registries.endpoints(name.parse::<Reference>().unwrap().repository.domain());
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

    fn configured(settings: &str) -> Result<Registries> {
        let mirrors = [
            "https://open.example".into(),
            "https://closed.example".into(),
        ];
        Registries::new(&mirrors, &[])?.with_settings(&toml::from_str(settings).unwrap())
    }

    #[test]
    fn credentials_from_the_settings_go_to_their_own_host_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "secret\n").unwrap();
        let section = |host| {
            format!(
                "[{host:?}]\nusername = {host:?}\npassword-file = {:?}\n",
                file.path()
            )
        };
        let registries =
            configured(&(section("index.docker.io") + &section("closed.example:443"))).unwrap();
        let sent = |given: &Credentials| -> Vec<_> {
            let endpoints = registries.endpoints(DOCKER_HUB);
            endpoints
                .iter()
                .map(|endpoint| endpoint.credentials(given).unwrap())
                .collect()
        };
        let [hub, closed, client] = ["index.docker.io", "closed.example:443", "client"]
            .map(|name| Credentials::password(name, "secret"));
        assert!(sent(&Credentials::default()) == [Credentials::default(), closed.clone(), hub]);
        assert!(sent(&client) == [client.clone(), closed, client]);
    }

    #[test]
    fn a_mistake_in_the_settings_names_its_section() {
        for (settings, cause) in [
            ("['a b']", "invalid registry address"),
            ("[a]\nusername = 'me'", "go together"),
            ("[a]\nca-file = 'ca.pem'", "not an absolute path"),
            ("[a]\nca-file = '/dev/null'", "no certificate"),
            (
                "[a]\nusername = 'me'\npassword-file = '/absent'",
                "read /absent",
            ),
            ("['docker.io']\n['index.docker.io']", "same registry"),
        ] {
            let error = configured(settings).err().unwrap().to_string();
            assert!(
                error.starts_with("[registries.") && error.contains(cause),
                "{error}"
            );
        }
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
