//! Keeps name lookups within an allow-list, and lets the guest reach what they find.

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record};

use super::dns::respond;
use super::monitor::Monitor;
use crate::egress::Egress;

/// `ask` puts a question to the host's resolvers.
pub fn resolve(
    egress: &Egress,
    monitor: &Monitor,
    question: &Message,
    ask: impl FnOnce(&[u8]) -> Vec<u8>,
) -> Vec<u8> {
    let fail = |code| respond(question, code, Vec::new());
    let Some(query) = question.queries.first() else {
        return fail(ResponseCode::FormErr);
    };
    // Whatever could pass for a label's end, or harm a terminal, matches no rule.
    let shown = |byte: &u8| {
        if byte.is_ascii_alphanumeric() || b"-_".contains(byte) {
            byte.to_ascii_lowercase().into()
        } else {
            '?'
        }
    };
    let name = query
        .name
        .iter()
        .map(|label| label.iter().map(shown).collect())
        .collect::<Vec<String>>()
        .join(".");
    let ports = egress.ports_of(&name);
    let refuse = || {
        monitor.note_refusal(name.clone());
        fail(ResponseCode::NXDomain)
    };
    if ports.is_empty() {
        return refuse();
    }
    // Made anew, so that nothing else of the guest's goes with it.
    let mut bare = Message::new(question.metadata.id, MessageType::Query, OpCode::Query);
    (bare.metadata.recursion_desired, bare.queries) = (true, vec![query.clone()]);
    let Some(mut answer) = bare
        .to_vec()
        .ok()
        .and_then(|bytes| Message::from_vec(&ask(&bytes)).ok())
    else {
        return fail(ResponseCode::ServFail);
    };
    let address_of = |record: &Record| {
        if let RData::A(address) = record.data {
            Some(address.0)
        } else {
            None
        }
    };
    let (allowed, refused): (Vec<_>, Vec<_>) = answer
        .answers
        .iter()
        .filter_map(address_of)
        .partition(|address| egress.may_resolve_to(*address));
    if allowed.is_empty() && !refused.is_empty() {
        return refuse();
    }
    answer
        .answers
        .retain(|record| address_of(record).is_none_or(|address| allowed.contains(&address)));
    // A private address is reached by its own rule, with that rule's port.
    for address in allowed
        .into_iter()
        .filter(|address| !crate::egress::is_private(*address))
    {
        ports
            .iter()
            .for_each(|port| monitor.grant((address, *port)));
    }
    answer
        .to_vec()
        .unwrap_or_else(|_| fail(ResponseCode::ServFail))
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

    /// The number of addresses that the guest is told. With none to be found, no resolver may be asked.
    fn look_up(monitor: &Monitor, name: &str, found: &[Ipv4Addr]) -> usize {
        let egress = Egress {
            rules: Some(vec!["*.example.org:443".parse().unwrap()]),
            no_private: false,
        };
        let (mut question, query) = (
            Message::query(),
            Query::query(name.parse().unwrap(), RecordType::A),
        );
        question.add_query(query.clone());
        let answer = resolve(&egress, monitor, &question, |_| {
            assert!(!found.is_empty());
            let records = found
                .iter()
                .map(|address| Record::from_rdata(query.name.clone(), 1, RData::A(A(*address))));
            respond(&question, ResponseCode::NoError, records.collect())
        });
        Message::from_vec(&answer).unwrap().answers.len()
    }

    #[test]
    fn an_allowed_name_opens_its_public_addresses_on_its_port() {
        let monitor = Monitor::default();
        assert_eq!(look_up(&monitor, "A.example.org.", &[METADATA, PUBLIC]), 1);
        assert!(monitor.is_granted(PUBLIC, Some(443)));
        assert!(!monitor.is_granted(PUBLIC, Some(80)) && !monitor.is_granted(METADATA, Some(443)));
    }

    #[test]
    fn refusals_are_reported_once_each_and_ten_at_most() {
        let (monitor, (sender, reported)) = (Monitor::default(), mpsc::channel());
        monitor.report_to(move |name| sender.send(name).unwrap());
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
