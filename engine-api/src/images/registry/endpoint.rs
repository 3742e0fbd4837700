//! Where a registry is, and what the operator has said about it: mirrors, trust and credentials.

use std::net::IpAddr;
use std::path::Path;

use reqwest::{Certificate, Url};
use tokio::task::block_in_place;

use super::Credentials;
use crate::error::{Context, Error, Result};
use crate::reference::{DOCKER_HUB, domain_of};
use crate::settings::{RegistryAccess, RegistrySettings};

const HUB_URL: &str = "https://registry-1.docker.io/";
const HUB_SEARCH_URL: &str = "https://index.docker.io/";

/// All that the operator has configured about registries.
pub struct Registries {
    /// The values of `--registry-mirror`, each ending in a slash.
    pub mirrors: Vec<Url>,
    /// The values of `--insecure-registry`, as `HOST` or `HOST:PORT`.
    pub insecure: Vec<String>,
    /// The `[registries]` sections of the settings, by the authority of the registry's URL.
    access: RegistrySettings,
}

/// One server to send requests to: a registry or a mirror.
pub struct Endpoint {
    /// The server's URL, which ends in a slash.
    pub url: String,
    /// Whether any certificate will do, and plain HTTP if there is no TLS at all.
    pub insecure: bool,
    pub is_mirror: bool,
    /// Its section of the settings. The files that it names are read at each use, so they may be renewed while the
    /// daemon runs.
    access: RegistryAccess,
}

fn url_of(domain: &str) -> String {
    if domain == DOCKER_HUB {
        HUB_URL.to_owned()
    } else {
        format!("https://{domain}/")
    }
}

/// Reads a file that the settings name.
fn read_configured_file(path: &Path) -> Result<String> {
    if path.is_relative() {
        return Err(Error::Invalid(format!(
            "{} is not an absolute path",
            path.display()
        )));
    }
    block_in_place(|| std::fs::read_to_string(path))
        .context(format_args!("read {}", path.display()))
}

impl Endpoint {
    /// Reads the certificate authorities that are trusted for this endpoint besides the host's.
    pub fn certificate_authorities(&self) -> Result<Vec<Certificate>> {
        let Some(path) = &self.access.ca_file else {
            return Ok(Vec::new());
        };
        match Certificate::from_pem_bundle(read_configured_file(path)?.as_bytes()) {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            _ => Err(Error::Invalid(format!(
                "{} holds no certificate in PEM",
                path.display()
            ))),
        }
    }

    /// Chooses between the credentials that the API client has `given` and those in the settings.
    ///
    /// The client's come first, except at a mirror that has its own, since the client's are meant for Docker Hub.
    pub fn credentials(&self, given: &Credentials) -> Result<Credentials> {
        match (&self.access.username, &self.access.password_file) {
            (Some(username), Some(path)) if given.is_anonymous() || self.is_mirror => {
                let text = read_configured_file(path)?;
                let password = text.trim_end_matches(['\r', '\n']);
                Ok(Credentials::password(username, password))
            }
            (Some(_), None) | (None, Some(_)) => {
                Err(Error::invalid("username and password-file go together"))
            }
            _ => Ok(given.clone()),
        }
    }
}

/// Returns whether the URL's host is `localhost` or a loopback address. Other names are not resolved.
pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

fn parse_mirror(text: &str) -> Result<Url> {
    if let Ok(url) = Url::parse(&format!("{}/", text.trim_end_matches('/')))
        && ["http", "https"].contains(&url.scheme())
        && url.query().is_none()
        && url.username().is_empty()
    {
        return Ok(url);
    }
    Err(Error::Invalid(format!(
        "--registry-mirror {text:?} is not a plain http:// or https:// URL"
    )))
}

/// Returns the `HOST` or `HOST:PORT` of an insecure registry, as it would be written in an HTTPS URL.
fn parse_insecure_registry(text: &str) -> Result<String> {
    let host = text
        .trim_start_matches("http://")
        .trim_start_matches("https://")
        .trim_end_matches('/');
    if !host.contains('/')
        && let Ok(url) = Url::parse(&format!("https://{host}"))
    {
        return Ok(url.authority().to_owned());
    }
    Err(Error::Invalid(format!(
        "--insecure-registry {text:?} is not HOST or HOST:PORT"
    )))
}

impl Registries {
    /// Takes the values of `--registry-mirror` and `--insecure-registry`.
    pub fn new(mirrors: &[String], insecure: &[String]) -> Result<Self> {
        let mirrors = mirrors.iter().map(|text| parse_mirror(text));
        let insecure = insecure.iter().map(|text| parse_insecure_registry(text));
        Ok(Self {
            mirrors: mirrors.collect::<Result<_>>()?,
            insecure: insecure.collect::<Result<_>>()?,
            access: RegistrySettings::new(),
        })
    }

    /// Adds the `[registries]` sections of the settings.
    pub fn with_settings(mut self, settings: &RegistrySettings) -> Result<Self> {
        for (address, access) in settings {
            self.add_section(address, access)
                .map_err(|error| error.prefixed(format_args!("[registries.{address:?}]")))?;
        }
        Ok(self)
    }

    fn add_section(&mut self, address: &str, access: &RegistryAccess) -> Result<()> {
        let domain = domain_of(address)?;
        let url = Url::parse(&url_of(domain)).map_err(Error::invalid)?;
        if self.access.contains_key(url.authority()) {
            return Err(Error::invalid("another section is for the same registry"));
        }
        self.access
            .insert(url.authority().to_owned(), access.clone());
        // The files are read once now, so that a mistake shows when the daemon starts.
        let endpoint = self.origin(domain);
        endpoint.certificate_authorities()?;
        endpoint.credentials(&Credentials::default())?;
        Ok(())
    }

    fn endpoint_at(&self, url: String) -> Endpoint {
        let mut endpoint = Endpoint {
            url,
            insecure: false,
            is_mirror: false,
            access: RegistryAccess::default(),
        };
        // A URL that cannot be parsed, as with a port out of range, is reported when a session connects to it.
        if let Ok(url) = Url::parse(&endpoint.url) {
            let authority = url.authority();
            // As on Docker, loopback is always insecure.
            endpoint.insecure =
                is_loopback(&url) || self.insecure.iter().any(|host| host == authority);
            endpoint.access = self.access.get(authority).cloned().unwrap_or_default();
        }
        endpoint
    }

    /// Returns the registry itself, as opposed to a mirror of it.
    pub(in crate::images) fn origin(&self, domain: &str) -> Endpoint {
        self.endpoint_at(url_of(domain))
    }

    /// Returns where to search a registry. Docker Hub has another host for that, with the same settings.
    pub(super) fn search_endpoint(&self, domain: &str) -> Endpoint {
        let mut endpoint = self.origin(domain);
        if domain == DOCKER_HUB {
            endpoint.url = HUB_SEARCH_URL.to_owned();
        }
        endpoint
    }

    /// Returns a registry's mirrors. As on Docker, only Docker Hub has any.
    pub(super) fn mirrors_of(&self, domain: &str) -> Vec<Endpoint> {
        if domain != DOCKER_HUB {
            return Vec::new();
        }
        let mirror_at = |url: &Url| Endpoint {
            is_mirror: true,
            ..self.endpoint_at(url.to_string())
        };
        self.mirrors.iter().map(mirror_at).collect()
    }

    /// Returns where to pull from, in the order to try them: the mirrors, and then the registry itself.
    pub(in crate::images) fn endpoints(&self, domain: &str) -> Vec<Endpoint> {
        let mut endpoints = self.mirrors_of(domain);
        endpoints.push(self.origin(domain));
        endpoints
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::Reference;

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
