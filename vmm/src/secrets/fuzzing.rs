//! Checks the parts of the proxy that read what a guest or a server sends, for scripts/fuzz and for a property test.

use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{HeaderMap, Request};
use memchr::memmem;

use super::substitution::Substitutions;
use super::{Secret, proxy, rewrite};

/// Takes `input` for a guest's first bytes, for a header of its request, and for a body that comes in pieces.
///
/// # Panics
/// If a secret would reach another host or the guest, or if the pieces' sizes change the result.
pub fn fuzz_secrets(input: &[u8]) {
    proxy::read_client_hello(input);
    let secret = |value: &str, placeholder: &str, host: &str| Secret {
        name: value.to_owned(),
        value: value.to_owned(),
        placeholder: placeholder.to_owned(),
        hosts: host.parse().into_iter().collect(),
    };
    let secrets = [
        secret("abab", "PP", "own.test"),
        secret("ababc", "QQ", "other.test"),
    ];

    let mut headers = HeaderMap::new();
    headers.extend(HeaderValue::try_from(input).map(|value| (AUTHORIZATION, value)));
    let mut request = Request::new(()).into_parts().0;
    request.headers.extend(
        headers
            .values()
            .map(|value| (hyper::header::HOST, value.clone())),
    );
    rewrite::is_addressed_to(&request, "own.test");
    let rewritten = rewrite::insert_secrets(&mut headers, &secrets, "own.test", 443);
    assert!(!rewritten.used.contains("ababc"));

    let whole = rewritten.for_answer.apply(input);
    assert!(memmem::find(&whole, b"abab").is_none());
    let size = input.first().map_or(1, |byte| usize::from(byte % 7) + 1);
    assert_eq!(in_pieces(&rewritten.for_answer, input, size), whole);
}

fn in_pieces(substitutions: &Substitutions, text: &[u8], size: usize) -> Vec<u8> {
    let (mut output, mut held) = (Vec::new(), Vec::new());
    for piece in text.chunks(size) {
        held.extend_from_slice(piece);
        let (start, rest) = substitutions.apply_to_start(&held);
        output.extend(start);
        held = rest.to_vec();
    }
    [output, substitutions.apply(&held)].concat()
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn no_input_gets_a_secret_through(text in "[a-g](Basic |ab|a|c|PP|QQ|UFA|=| ){0,12}") {
        fuzz_secrets(text.as_bytes());
        fuzz_secrets(&text.as_bytes()[1..]);
    }
}
