//! Where a registry is, and what the operator has said about it: mirrors, trust and credentials.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use reqwest::Url;
use tokio::task::block_in_place;

use super::Credentials;
use crate::error::{Context, Error, Result};
use crate::images::http_client::{Certificates, Trust};
use crate::reference::{DOCKER_HUB, domain_of};
use crate::settings::{RegistryAccess, RegistrySettings};
use crate::xdg;

const HUB_URL: &str = "https://registry-1.docker.io/";
const HUB_SEARCH_URL: &str = "https://index.docker.io/";

/// Where root's Docker has a folder of certificates for each registry. Rootless Docker has the same below the user's
/// configuration directory.
const ROOT_CERTS_DIRECTORY: &str = "/etc/docker/certs.d";
/// As on Docker, a registry on loopback is always insecure.
const LOOPBACK_SUBNETS: [&str; 2] = ["127.0.0.0/8", "::1/128"];
/// How long a registry's name may take to resolve. Behind a proxy it may not resolve at all.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// All that the operator has configured about registries.
pub struct Registries {
    /// The values of `--registry-mirror`, each ending in a slash.
    pub mirrors: Vec<Url>,
    /// The values of `--insecure-registry`, as `HOST` or `HOST:PORT`.
    pub insecure: Vec<String>,
    /// The values of `--insecure-registry` that are subnets, after loopback's.
    pub insecure_subnets: Vec<IpNet>,
    /// The `[registries]` sections of the settings, by the authority of the registry's URL.
    access: RegistrySettings,
}

/// One server to send requests to: a registry or a mirror.
pub struct Endpoint {
    /// The server's URL, which ends in a slash.
    pub url: String,
    /// Whether `--insecure-registry` names its host.
    is_listed_insecure: bool,
    /// It is insecure too if its host has an address in one of these.
    insecure_subnets: Vec<IpNet>,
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

/// Checks a path that the settings name.
fn absolute(path: &Path) -> Result<&Path> {
    if path.is_relative() {
        return Err(Error::Invalid(format!(
            "{} is not an absolute path",
            path.display()
        )));
    }
    Ok(path)
}

impl Endpoint {
    /// Decides whether any certificate will do for the endpoint, whose URL is `url`. If so, plain HTTP will do too.
    pub async fn trust(&self, url: &Url) -> Trust {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let has_insecure_address = async {
            let found =
                tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host, 0))).await;
            found
                .into_iter()
                .flatten()
                .flatten()
                .any(|found| self.is_insecure_at(found.ip()))
        };
        if self.is_listed_insecure || host == "localhost" || has_insecure_address.await {
            Trust::Anyone
        } else {
            Trust::Authorities
        }
    }

    fn is_insecure_at(&self, address: IpAddr) -> bool {
        self.insecure_subnets
            .iter()
            .any(|subnet| subnet.contains(&address.to_canonical()))
    }

    /// Reads the authority that the settings name for this endpoint.
    fn configured_certificates(&self) -> Result<Certificates> {
        let mut certificates = Certificates::default();
        if let Some(path) = &self.access.ca_file {
            certificates.add_authorities(absolute(path)?)?;
        }
        Ok(certificates)
    }

    /// Reads the certificates for this endpoint, from the settings and from both of Docker's `certs.d`.
    pub fn certificates(&self) -> Result<Certificates> {
        let mut certificates = self.configured_certificates()?;
        let host = self.url.split('/').nth(2).unwrap_or_default();
        let of_user = xdg::config().map(|ours| ours.with_file_name("docker/certs.d"));
        for directory in of_user
            .into_iter()
            .chain([PathBuf::from(ROOT_CERTS_DIRECTORY)])
        {
            certificates.add_directory(&directory.join(host))?;
        }
        Ok(certificates)
    }

    /// Chooses between the credentials that the API client has `given` and those in the settings.
    ///
    /// The client's come first, except at a mirror that has its own, since the client's are meant for Docker Hub.
    pub fn credentials(&self, given: &Credentials) -> Result<Credentials> {
        match (&self.access.username, &self.access.password_file) {
            (Some(username), Some(path)) if given.is_anonymous() || self.is_mirror => {
                let path = absolute(path)?;
                let text = block_in_place(|| std::fs::read_to_string(path))
                    .context(format_args!("read {}", path.display()))?;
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
        "--insecure-registry {text:?} is not HOST, HOST:PORT or a subnet such as 10.0.0.0/8"
    )))
}

impl Registries {
    /// Takes the values of `--registry-mirror` and `--insecure-registry`.
    pub fn new(mirrors: &[String], insecure: &[String]) -> Result<Self> {
        let mirrors = mirrors.iter().map(|text| parse_mirror(text));
        let entries = LOOPBACK_SUBNETS
            .into_iter()
            .chain(insecure.iter().map(String::as_str));
        let insecure_subnets = entries.filter_map(|text| text.parse().ok()).collect();
        let hosts = insecure
            .iter()
            .filter(|text| text.parse::<IpNet>().is_err());
        let insecure = hosts.map(|text| parse_insecure_registry(text));
        Ok(Self {
            insecure_subnets,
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
        endpoint.configured_certificates()?;
        endpoint.credentials(&Credentials::default())?;
        Ok(())
    }

    fn endpoint_at(&self, url: String) -> Endpoint {
        let mut endpoint = Endpoint {
            url,
            is_listed_insecure: false,
            insecure_subnets: self.insecure_subnets.clone(),
            is_mirror: false,
            access: RegistryAccess::default(),
        };
        // A URL that cannot be parsed, as with a port out of range, is reported when a session connects to it.
        if let Ok(url) = Url::parse(&endpoint.url) {
            let authority = url.authority();
            endpoint.is_listed_insecure = self.insecure.iter().any(|host| host == authority);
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
            .map(|endpoint| (endpoint.url, endpoint.is_listed_insecure))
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
    fn only_loopback_and_listed_hosts_and_subnets_are_insecure() {
        assert!(endpoints("lab.example:5000/a")[0].1);
        assert!(!endpoints("lab.example/a")[0].1);
        let endpoint = Registries::new(&[], &["10.1.0.0/16".into()])
            .unwrap()
            .origin("a.example");
        for (address, insecure) in [
            ("::1", true),
            ("127.0.1.1", true),
            ("10.1.2.3", true),
            ("10.2.0.1", false),
        ] {
            assert_eq!(
                endpoint.is_insecure_at(address.parse().unwrap()),
                insecure,
                "{address}"
            );
        }
    }
}
