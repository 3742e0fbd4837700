//! Applies a container's allow-list to its DNS queries.
//!
//! Only allowed names are looked up, so DNS cannot carry data to other domains. The addresses in each response are
//! recorded, which is how a rule about a name comes to allow connections.

use std::net::IpAddr;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{Name, RData, Record};
use tracing::{debug, warn};

use super::dns::respond;
use super::monitor::Monitor;
use crate::egress::Egress;

/// Returns the encoded response to `query`, which is NXDOMAIN for a name that `egress` does not allow. `ask` sends an
/// encoded query to the host's resolvers.
pub fn resolve(
    egress: &Egress,
    monitor: &Monitor,
    query: &Message,
    ask: impl FnOnce(&[u8]) -> Vec<u8>,
) -> Vec<u8> {
    let fail = |code| respond(query, code, Vec::new());
    let Some(question) = query.queries.first() else {
        return fail(ResponseCode::FormErr);
    };
    let name = sanitize(&question.name);
    let refuse = || {
        monitor.report_refusal(name.clone());
        fail(ResponseCode::NXDomain)
    };
    if egress.ports_of(&name).is_empty() {
        return refuse();
    }

    // The query is built anew, so that nothing of the guest's leaves with it but its id and its question.
    let mut bare = Message::new(query.metadata.id, MessageType::Query, OpCode::Query);
    bare.metadata.recursion_desired = true;
    bare.queries = vec![question.clone()];
    let Ok(bytes) = bare.to_vec() else {
        debug!(name, "could not encode a DNS query");
        return fail(ResponseCode::ServFail);
    };
    let Ok(mut response) = Message::from_vec(&ask(&bytes)) else {
        warn!(name, "a DNS resolver sent a malformed response");
        return fail(ResponseCode::ServFail);
    };

    let (allowed, refused): (Vec<_>, Vec<_>) = response
        .answers
        .iter()
        .filter_map(address_of)
        .partition(|address| egress.may_resolve_to(*address));
    // NXDOMAIN would tell some resolvers that the name has no IPv4 address either.
    if allowed.is_empty() && refused.iter().any(IpAddr::is_ipv4) {
        return refuse();
    }
    response
        .answers
        .retain(|record| address_of(record).is_none_or(|address| allowed.contains(&address)));
    record_resolutions(monitor, query, &response);
    response
        .to_vec()
        .unwrap_or_else(|_| fail(ResponseCode::ServFail))
}

/// Records the addresses that `response` gives for the name in `query`.
pub fn record_resolutions(monitor: &Monitor, query: &Message, response: &Message) {
    for name in query
        .queries
        .iter()
        .map(|question| sanitize(&question.name))
    {
        for address in response.answers.iter().filter_map(address_of) {
            monitor.record_resolution(&name, address);
        }
    }
}

/// Returns `name` as lower-case text to match and report. Each byte that a host name cannot have becomes `?`, so that a
/// dot inside a label cannot pass for the label's end, and no control character reaches a terminal.
fn sanitize(name: &Name) -> String {
    let sanitize_byte = |byte: &u8| {
        if byte.is_ascii_alphanumeric() || b"-_".contains(byte) {
            byte.to_ascii_lowercase().into()
        } else {
            '?'
        }
    };
    let labels: Vec<String> = name
        .iter()
        .map(|label| label.iter().map(sanitize_byte).collect())
        .collect();
    labels.join(".")
}

/// Returns the address in an A or AAAA record.
fn address_of(record: &Record) -> Option<IpAddr> {
    match record.data {
        RData::A(address) => Some(address.0.into()),
        RData::AAAA(address) => Some(address.0.into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::sync::mpsc;

    use hickory_proto::op::Query;
    use hickory_proto::rr::RecordType;
    use hickory_proto::rr::rdata::A;

    use super::*;

    const PUBLIC: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
    const METADATA: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

    fn egress() -> Egress {
        Egress {
            rules: Some(vec!["*.example.org:443".parse().unwrap()]),
            no_private: false,
        }
    }

    /// Looks up `name` at a resolver that has the addresses `found`, and returns how many the guest is told. If `found`
    /// is empty, the resolver must not be asked.
    fn look_up(monitor: &Monitor, name: &str, found: &[Ipv4Addr]) -> usize {
        let question = Query::query(name.parse().unwrap(), RecordType::A);
        let mut query = Message::query();
        query.add_query(question.clone());
        let answer = resolve(&egress(), monitor, &query, |_| {
            assert!(!found.is_empty());
            let records = found
                .iter()
                .map(|address| Record::from_rdata(question.name.clone(), 1, RData::A(A(*address))));
            respond(&query, ResponseCode::NoError, records.collect())
        });
        Message::from_vec(&answer).unwrap().answers.len()
    }

    #[test]
    fn an_allowed_name_opens_its_public_addresses_on_its_port() {
        let monitor = Monitor::default();
        assert_eq!(look_up(&monitor, "A.example.org.", &[METADATA, PUBLIC]), 1);
        let is_granted =
            |address: Ipv4Addr, port| monitor.allows(&egress(), address.into(), Some(port));
        assert!(is_granted(PUBLIC, 443) && !is_granted(PUBLIC, 80) && !is_granted(METADATA, 443));
    }

    #[test]
    fn refusals_are_reported_once_each_and_ten_at_most() {
        let monitor = Monitor::default();
        let (sender, reported) = mpsc::channel();
        monitor.report_to(move |report| {
            if let crate::gateway::Report::Refusal(name) = report {
                sender.send(name).unwrap();
            }
        });
        assert_eq!(look_up(&monitor, "a.example.org.", &[METADATA]), 0);
        for index in 0..100 {
            assert_eq!(
                look_up(&monitor, &format!("n{}.example.com.", index / 2), &[]),
                0
            );
        }
        let reported: Vec<_> = reported.try_iter().collect();
        assert_eq!(
            (reported.len(), &*reported[0], &*reported[9]),
            (10, "a.example.org", "n8.example.com")
        );
    }
}
