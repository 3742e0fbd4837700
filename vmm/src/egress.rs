//! Which destinations a container may reach, as pure rules. The gateway applies them.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// An entry that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not NAME, *.NAME, an IPv4 address or ADDRESS/BITS, with an optional :PORT")]
pub struct BadRule(String);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Target {
    Name(String),
    /// With its leading dot.
    Suffix(String),
    Network(Ipv4Net),
}

/// One entry of an allow-list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    target: Target,
    port: Option<u16>,
}

/// A container's limits. The default has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Egress {
    /// All that it may reach.
    pub rules: Option<Vec<Rule>>,
    /// Whether private addresses are out of reach, whatever the rules say.
    pub no_private: bool,
}

/// Whether `address` is not the internet's. Those set aside for documentation count as public.
pub fn is_private(address: Ipv4Addr) -> bool {
    address.is_private()
        || address.is_loopback()
        || address.is_link_local()
        || matches!(
            address.octets(),
            [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
        )
}

/// Whether a guest may ever reach `address`. The host's loopback and its link (where clouds keep their credentials) are
/// not the guest's. To Linux, 0.0.0.0 is loopback too.
pub fn is_ordinary(address: Ipv4Addr) -> bool {
    !(address.octets()[0] == 0
        || address.is_loopback()
        || address.is_link_local()
        || address.is_multicast()
        || address.is_broadcast())
}

/// A name that ends in a number could be taken for an address.
fn is_name(text: &str) -> bool {
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    text.len() < 254
        && text.split('.').all(is_label)
        && !text.rsplit('.').next().is_some_and(is_number)
}

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let (bad, lower) = (|| BadRule(text.to_owned()), text.to_ascii_lowercase());
        let (host, port) = match lower.split_once(':') {
            Some((host, port)) => (
                host,
                Some(port.parse().ok().filter(|port| *port > 0).ok_or_else(bad)?),
            ),
            None => (lower.as_str(), None),
        };
        let network = host
            .parse()
            .ok()
            .or(host.parse::<Ipv4Addr>().ok().map(Ipv4Net::from));
        let name = host.strip_suffix('.').unwrap_or(host);
        let target = match (network, name.strip_prefix("*.")) {
            (Some(network), _) => Target::Network(network.trunc()),
            (None, Some(parent)) if is_name(parent) => Target::Suffix(format!(".{parent}")),
            (None, None) if is_name(name) => Target::Name(name.to_owned()),
            _ => return Err(bad()),
        };
        Ok(Self { target, port })
    }
}

impl TryFrom<String> for Rule {
    type Error = BadRule;

    fn try_from(text: String) -> Result<Self, BadRule> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.target {
            Target::Name(name) => write!(formatter, "{name}"),
            Target::Suffix(suffix) => write!(formatter, "*{suffix}"),
            Target::Network(network) if network.prefix_len() == 32 => {
                write!(formatter, "{}", network.addr())
            }
            Target::Network(network) => write!(formatter, "{network}"),
        }?;
        self.port
            .map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

impl Rule {
    fn covers_target(&self, other: &Target) -> bool {
        match (&self.target, other) {
            (Target::Name(own), Target::Name(name)) => own == name,
            (Target::Suffix(own), Target::Name(name) | Target::Suffix(name)) => name.ends_with(own),
            (Target::Network(own), Target::Network(network)) => own.contains(network),
            _ => false,
        }
    }

    fn covers(&self, other: &Self) -> bool {
        self.covers_target(&other.target) && (self.port.is_none() || self.port == other.port)
    }
}

impl Egress {
    /// Whether it limits nothing.
    pub fn is_open(&self) -> bool {
        *self == Self::default()
    }

    /// Whether all that `rule` names is allowed.
    pub fn allows(&self, rule: &Rule) -> bool {
        let is_barred = self.no_private
            && matches!(rule.target, Target::Network(network) if is_private(network.network()) && is_private(network.broadcast()));
        !is_barred
            && self
                .rules
                .as_ref()
                .is_none_or(|rules| rules.iter().any(|own| own.covers(rule)))
    }

    /// Whether `other` allows nothing more.
    pub fn includes(&self, other: &Self) -> bool {
        let has_rules = other.rules.as_ref().map_or(self.rules.is_none(), |rules| {
            rules.iter().all(|rule| self.allows(rule))
        });
        has_rules && (other.no_private || !self.no_private)
    }

    /// Whether `address` is allowed as itself, and not by a name. Ping has no port.
    pub fn allows_address(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        self.allows(&Rule {
            target: Target::Network(address.into()),
            port,
        })
    }

    /// Whether a name may resolve to `address`: a private one has to be listed itself.
    pub fn may_resolve_to(&self, address: Ipv4Addr) -> bool {
        let is_listed = |rules: &Vec<Rule>| {
            rules
                .iter()
                .any(|rule| rule.covers_target(&Target::Network(address.into())))
        };
        !is_private(address) || (!self.no_private && self.rules.as_ref().is_none_or(is_listed))
    }

    /// The ports that the rules give to a lower-case name, where `None` is all.
    pub(crate) fn ports_of(&self, name: &str) -> Vec<Option<u16>> {
        let target = Target::Name(name.to_owned());
        self.rules
            .iter()
            .flatten()
            .filter(|rule| rule.covers_target(&target))
            .map(|rule| rule.port)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn list(text: &str) -> Egress {
        Egress {
            rules: Some(
                text.split_whitespace()
                    .map(|rule| rule.parse().unwrap())
                    .collect(),
            ),
            no_private: false,
        }
    }

    #[test]
    fn a_list_includes_only_narrower_ones() {
        let own = list("Example.com. *.example.org:443 192.0.2.0/24");
        for narrower in [
            "",
            "example.com:80",
            "a.b.example.org:443",
            "*.a.example.org:443",
            "192.0.2.128/25:22",
        ] {
            assert!(own.includes(&list(narrower)), "{narrower}");
        }
        for wider in [
            "a.example.com",
            "example.org:443",
            "badexample.org:443",
            "a.example.org",
            "192.0.2.0/23",
        ] {
            assert!(!own.includes(&list(wider)), "{wider}");
        }
        assert!(!own.includes(&Egress::default()) && Egress::default().includes(&own));
    }

    #[test]
    fn a_name_leads_to_a_private_address_only_if_that_is_listed() {
        let (egress, hardened) = (
            list("example.com 10.0.0.5:443"),
            Egress {
                rules: None,
                no_private: true,
            },
        );
        let private = "10.0.0.6 172.16.0.1 192.168.1.1 100.100.100.200 127.0.0.1 169.254.169.254 0.0.0.0 198.18.0.1 240.0.0.1";
        for address in private.split(' ').map(|address| address.parse().unwrap()) {
            assert!(
                !egress.may_resolve_to(address) && !hardened.allows_address(address, Some(80)),
                "{address}"
            );
        }
        let (listed, public) = (Ipv4Addr::new(10, 0, 0, 5), Ipv4Addr::new(198, 51, 100, 1));
        assert!(
            egress.may_resolve_to(listed)
                && egress.may_resolve_to(public)
                && hardened.allows_address(public, None)
        );
        assert!(
            egress.allows_address(listed, Some(443)) && !egress.allows_address(listed, Some(80))
        );
        assert!(!egress.allows_address(public, Some(443)));
    }

    #[test]
    fn what_is_no_rule_is_refused() {
        for bad in [
            "",
            "*",
            "a.*.b",
            "https://a.b",
            "a.b:0",
            "a.b:65536",
            "1.2.3",
            "1.2.3.4/33",
            "::1",
            "a b",
            "a..b",
        ] {
            assert!(bad.parse::<Rule>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn a_rule_reads_back_as_it_is_shown(text in "(\\*\\.)?[aZ1é]{0,2}(\\.[a12]{0,2}){0,3}(/[0-9]{1,2})?(:[0-9]{0,5})?") {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse::<Rule>().unwrap(), rule);
            }
        }
    }
}
