//! The only place where the daemon fetches a URL for a client: for `ADD`, a remote context or an import.

use std::fs::File;
use std::io::{Seek, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use bulkhead_vmm::egress::is_ordinary;
use jiff::fmt::rfc2822::DateTimeParser;
use percent_encoding::percent_decode_str;
use reqwest::header::{CONTENT_DISPOSITION, HeaderName, LAST_MODIFIED, LOCATION};
use reqwest::{Response, Url};
use tokio::task::block_in_place;

use super::context::MAX_BYTES;
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};
use crate::images::http_client::{self, Certificates, Trust};
use crate::policy::Policy;
use crate::store::Store;

const MAX_REDIRECTS: usize = 10;
/// How long a server may take to accept the connection, or to send its next bytes.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A download, in a temporary file that has no name.
pub struct Fetched {
    pub file: File,
    /// The file's name, if the URL or the server gives one.
    pub name: Option<String>,
    pub size: u64,
    pub digest: Digest,
    /// The server's `Last-Modified`, in seconds since the epoch, or zero.
    pub modified: i64,
}

pub fn is_url(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://")
}

/// Whether Docker would take this source for a Git repository.
pub fn is_git(text: &str) -> bool {
    let is_repository = is_url(text)
        && text
            .split('#')
            .next()
            .is_some_and(|start| start.ends_with(".git"));
    is_repository
        || ["git://", "git@", "ssh://", "github.com/"]
            .iter()
            .any(|prefix| text.starts_with(prefix))
}

/// Whether the daemon refuses to fetch from this address. It fetches on a Dockerfile's behalf, so it goes nowhere that
/// the gateway keeps a `RUN` from going.
fn is_off_limits(address: IpAddr) -> bool {
    !is_ordinary(address.to_canonical())
}

/// Makes one request, without following a redirect. The host's name is resolved here, and the client dials only the
/// addresses that have been checked. If the name does not resolve, the request can still succeed through a proxy.
async fn get(url: &Url, policy: &Policy) -> Result<Response> {
    let host = url.host_str().unwrap_or_default();
    policy.check_destination(host, url.port_or_known_default().unwrap_or(0))?;
    let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), 0)).await;
    let mut addresses: Vec<SocketAddr> = found.into_iter().flatten().collect();
    if !policy.egress.is_open() && !addresses.is_empty() {
        addresses.retain(|address| policy.egress.may_resolve_to(address.ip().to_canonical()));
        if addresses.is_empty() {
            return Err(Error::refused(
                "egress",
                format_args!("{host} has no public address"),
            ));
        }
    }
    if let Some(address) = addresses
        .iter()
        .map(SocketAddr::ip)
        .find(|address| is_off_limits(*address))
    {
        return Err(Error::Forbidden(format!(
            "the daemon may not fetch from {host}: {address} is a loopback or link-local address"
        )));
    }
    let client = http_client::builder(Certificates::default(), Trust::Authorities)?
        .resolve_to_addrs(host, &addresses)
        .connect_timeout(TIMEOUT)
        .read_timeout(TIMEOUT);
    let sent = client
        .build()
        .context("make an HTTP client")?
        .get(url.clone())
        .send()
        .await;
    let action = if addresses.is_empty() {
        "look up"
    } else {
        "fetch from"
    };
    sent.map_err(reqwest::Error::without_url)
        .context(format_args!("{action} {host}"))
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Requests a URL and follows its redirects, each of which is checked like the first.
async fn follow(mut url: Url, policy: &Policy) -> Result<Response> {
    for _ in 0..=MAX_REDIRECTS {
        let response = get(&url, policy).await?;
        let status = response.status();
        url = match header(&response, LOCATION).and_then(|location| url.join(location).ok()) {
            Some(next) if status.is_redirection() => next,
            _ if status.is_success() => return Ok(response),
            _ => {
                return Err(Error::Invalid(format!(
                    "failed to GET {} with status {status}",
                    response.url()
                )));
            }
        };
    }
    Err(Error::Invalid(format!(
        "stopped after {MAX_REDIRECTS} redirects"
    )))
}

/// The last part of the URL as it was given, or else the name in the server's `Content-Disposition`.
fn file_name(url: &Url, disposition: Option<&str>) -> Option<String> {
    let own = percent_decode_str(url.path()).decode_utf8_lossy();
    let suggested = || {
        disposition?
            .split(';')
            .find_map(|part| Some(part.trim().strip_prefix("filename=")?.trim_matches('"')))
    };
    let name = Some(&*own)
        .filter(|path| !path.ends_with('/'))
        .or_else(suggested)?;
    Some(Path::new(name).file_name()?.to_str()?.to_owned())
}

/// Downloads the URL `text`, from wherever `policy` lets a container connect to.
pub async fn fetch(store: &Store, policy: &Policy, text: &str) -> Result<Fetched> {
    if is_git(text) {
        return Err(Error::invalid(
            "Bulkhead does not support Git sources here, only in builds with BuildKit: use docker buildx build",
        ));
    }
    let url = Url::parse(text).ok().filter(|_| is_url(text));
    let url =
        url.ok_or_else(|| Error::Invalid(format!("{text:?} is not an http:// or https:// URL")))?;
    let mut response = follow(url.clone(), policy).await?;
    let name = file_name(&url, header(&response, CONTENT_DISPOSITION));
    let modified = header(&response, LAST_MODIFIED)
        .and_then(|time| DateTimeParser::new().parse_timestamp(time).ok());
    let mut file = store.temporary_file("the download")?;
    let mut hasher = Hasher::default();
    while let Some(chunk) = response.chunk().await.context("download")? {
        hasher.update(&chunk);
        if hasher.length > MAX_BYTES {
            return Err(Error::Invalid(format!(
                "the download is over the limit of {MAX_BYTES} bytes"
            )));
        }
        block_in_place(|| file.write_all(&chunk)).context("store the download")?;
    }
    file.rewind().context("store the download")?;
    Ok(Fetched {
        file,
        name,
        size: hasher.length,
        digest: hasher.finish(),
        modified: modified.unwrap_or_default().as_second(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_own_addresses_are_off_limits() {
        let verdict = |address: &str| is_off_limits(address.parse().unwrap());
        assert!(
            [
                "127.0.0.2",
                "0.0.0.0",
                "169.254.1.1",
                "::1",
                "::",
                "fe80::1",
                "::ffff:127.0.0.1"
            ]
            .into_iter()
            .all(verdict)
        );
        assert!(
            !["192.0.2.1", "10.0.0.1", "2001:db8::1"]
                .into_iter()
                .any(verdict)
        );
    }

    #[test]
    fn a_name_is_one_component() {
        let name = |path: &str, disposition| {
            file_name(
                &Url::parse(&format!("http://example.test{path}")).unwrap(),
                disposition,
            )
        };
        assert_eq!(
            name("/a/b%20c.txt?d", Some("attachment; filename=e")).as_deref(),
            Some("b c.txt")
        );
        assert_eq!(
            name("/a/", Some("attachment; filename=\"../../e\"")).as_deref(),
            Some("e")
        );
        assert_eq!(name("", None), None);
    }
}
