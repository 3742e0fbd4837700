//! What the proxy changes in the head of a request, and in that of its answer.

use std::collections::BTreeSet;
use std::net::IpAddr;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use hyper::ext::ReasonPhrase;
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HOST, HeaderValue, UPGRADE};
use hyper::http::uri::Authority;
use hyper::http::{request, response};
use hyper::{HeaderMap, Method};
use memchr::memmem;

use super::Secret;
use super::substitution::Substitutions;

/// What starts the value of a header with HTTP's Basic credentials (RFC 7617), in any case.
const BASIC: &[u8] = b"Basic ";

/// A request that is ready to be sent.
pub struct Rewritten<'a> {
    /// The names of the secrets that it carries.
    pub used: BTreeSet<&'a str>,
    /// What has to be taken out of its answer.
    pub for_answer: Substitutions,
}

/// Whether an HTTP `authority` names `host`, which is a lower-case name or an address.
fn names_host(authority: &Authority, host: &str) -> bool {
    let named = authority.host().trim_matches(['[', ']']);
    let is_same = match host.parse::<IpAddr>() {
        Ok(address) => named.parse() == Ok(address),
        Err(_) => named.trim_end_matches('.').eq_ignore_ascii_case(host),
    };
    is_same && !authority.as_str().contains('@')
}

/// Whether a request is for `host` alone. A server with several sites goes by these, and not by the name in the handshake.
pub fn is_addressed_to(request: &request::Parts, host: &str) -> bool {
    let is_host = |value: &HeaderValue| {
        Authority::try_from(value.as_bytes()).is_ok_and(|authority| names_host(&authority, host))
    };
    request.method != Method::CONNECT
        && request.headers.get_all(HOST).iter().map(is_host).eq([true])
        && request
            .uri
            .authority()
            .is_none_or(|authority| names_host(authority, host))
}

/// Returns the base64 of a header that has Basic credentials, without its padding.
fn basic_credentials(value: &[u8]) -> Option<&[u8]> {
    let (scheme, encoded) = value.split_at_checked(BASIC.len())?;
    let encoded = encoded.trim_ascii().split(|byte| *byte == b'=').next()?;
    scheme.eq_ignore_ascii_case(BASIC).then_some(encoded)
}

/// Puts the values of those `secrets` that are for this server in place of their placeholders.
pub fn insert_secrets<'a>(
    headers: &mut HeaderMap,
    secrets: &'a [Secret],
    host: &str,
    port: u16,
) -> Rewritten<'a> {
    let own = || secrets.iter().filter(|secret| secret.is_for(host, port));
    let (mut for_request, mut for_answer) = (Substitutions::default(), Substitutions::default());
    own().for_each(|secret| for_request.add(&*secret.placeholder, &*secret.value));
    (secrets.iter()).for_each(|secret| for_answer.add(&*secret.value, &*secret.placeholder));

    let mut used = BTreeSet::new();
    let mut fill = |text: &[u8]| {
        let found =
            own().filter(|secret| memmem::find(text, secret.placeholder.as_bytes()).is_some());
        let names: Vec<_> = found.map(|secret| secret.name.as_str()).collect();
        used.extend(&names);
        (!names.is_empty()).then(|| for_request.apply(text))
    };
    for (_, value) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
        let filled = fill(value.as_bytes()).or_else(|| {
            let given = basic_credentials(value.as_bytes())?;
            let credentials = fill(&BASE64_STANDARD_NO_PAD.decode(given).ok()?)?;
            for_answer.add(BASE64_STANDARD_NO_PAD.encode(&credentials), given);
            Some([BASIC, BASE64_STANDARD.encode(credentials).as_bytes()].concat())
        });
        // The daemon refuses a secret that no header could hold.
        if let Some(Ok(filled)) = filled.map(HeaderValue::try_from) {
            *value = filled;
        }
    }
    // An echo could not be found in a compressed answer, or in another protocol.
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    if !(headers.get_all(UPGRADE).iter())
        .all(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
    {
        headers.remove(UPGRADE);
    }
    Rewritten { used, for_answer }
}

/// Takes the secrets out of headers or trailers. One that has a secret in its name is dropped.
pub fn scrub_headers(headers: &mut HeaderMap, substitutions: &Substitutions) {
    let names = headers
        .keys()
        .filter(|name| substitutions.matches_ignoring_case(name.as_ref()));
    for name in names.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        // No placeholder has a byte that a header may not have.
        *value = HeaderValue::try_from(substitutions.apply(value.as_bytes()))
            .unwrap_or(HeaderValue::from_static(""));
    }
}

/// Takes the secrets out of an answer's head. If its body could change in length, the guest is told none.
pub fn scrub_head(head: &mut response::Parts, substitutions: &Substitutions, has_body: bool) {
    let length = head.headers.remove(CONTENT_LENGTH);
    scrub_headers(&mut head.headers, substitutions);
    let length = length.filter(|_| !has_body || substitutions.keeps_length());
    head.headers
        .extend(length.map(|length| (CONTENT_LENGTH, length)));
    if let Some(reason) = head.extensions.remove::<ReasonPhrase>()
        && let Ok(reason) = ReasonPhrase::try_from(substitutions.apply(reason.as_bytes()))
    {
        head.extensions.insert(reason);
    }
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::*;

    #[test]
    fn a_request_must_name_its_server_once_and_no_other() {
        let passes = |method: &str, target: &str, hosts: &[&str]| {
            let request = Request::builder().method(method).uri(target);
            let request = hosts
                .iter()
                .fold(request, |request, host| request.header(HOST, *host));
            is_addressed_to(&request.body(()).unwrap().into_parts().0, "a.example")
        };
        assert!(passes("GET", "/", &["A.example.:8443"]));
        assert!(passes("GET", "https://a.example/", &["a.example"]));
        for hosts in [
            &[][..],
            &["b.example"],
            &["a.example", "a.example"],
            &["b.example@a.example"],
        ] {
            assert!(!passes("GET", "/", hosts), "{hosts:?}");
        }
        assert!(!passes("GET", "https://b.example/", &["a.example"]));
        assert!(!passes("CONNECT", "a.example:443", &["a.example"]));
    }
}
