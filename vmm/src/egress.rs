//! Egress policy: the rules for which destinations a container may reach.
//!
//! This file only parses and compares them. The daemon uses it to check that a container asks for no more than the
//! operator allows, and the gateway to judge each connection and DNS query.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The error for text that is not a valid [`Rule`].
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not NAME, *.NAME, an IP address or ADDRESS/BITS, with an optional :PORT (after brackets, for IPv6)"
)]
pub struct BadRule(String);

/// The hosts that a rule is about. Names are in lower case, without a final dot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// Exactly this name.
    Name(String),
    /// Every name that ends in this, which starts with a dot: `*.example.org` is `.example.org`.
    Suffix(String),
    /// An address range, or one address as a range of all its bits.
    Network(IpNet),
}

/// One entry of an allow-list, such as `example.com`, `*.example.org:443`, `192.0.2.0/24` or `[2001:db8::1]:443`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub(crate) target: Target,
    /// The only port that is allowed, or `None` for all ports and ping.
    port: Option<u16>,
}

/// A container's egress policy. The default restricts nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Egress {
    /// The allow-list. `None` allows every destination, and an empty list allows none.
    pub rules: Option<Vec<Rule>>,
    /// Whether private addresses are out of reach, whatever the rules say.
    pub no_private: bool,
}

/// Returns whether `address` is not on the public internet. The ranges reserved for documentation count as public.
pub fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_private_ipv4(address),
        // All public addresses are in 2000::/3 (RFC 4291), but for those that stand for IPv4 ones.
        IpAddr::V6(address) => {
            translated(address).map_or(address.segments()[0] >> 13 != 1, is_private_ipv4)
        }
    }
}

/// Returns the IPv4 address to which a router may pass on what is sent to `address`: by NAT64 (RFC 6052), or 6to4
/// (RFC 3056).
fn translated(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some((u32::from(high) << 16 | u32::from(low)).into())
        }
        _ => None,
    }
}

fn is_private_ipv4(address: Ipv4Addr) -> bool {
    match address.octets() {
        // "This network" (RFC 1122), and multicast with the reserved range above it (RFC 1112).
        [0 | 224.., ..] => true,
        // The shared address space of carrier-grade NAT (RFC 6598).
        [100, 64..128, ..] => true,
        // IETF protocol assignments (RFC 6890).
        [192, 0, 0, _] => true,
        // Benchmarking (RFC 2544).
        [198, 18 | 19, ..] => true,
        _ => address.is_private() || address.is_loopback() || address.is_link_local(),
    }
}

/// Returns whether `address` is a unicast address that a guest may reach under any policy at all. That excludes the
/// host's loopback, 0.0.0.0/8 (Linux takes 0.0.0.0 for loopback), and link-local addresses, where clouds serve their
/// credentials. For IPv6 it also excludes their addresses for that, and those that the host would take for IPv4.
pub fn is_ordinary(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_ordinary_ipv4(address),
        IpAddr::V6(address) => match address.segments() {
            // The unspecified address, loopback, and IPv4 addresses in their compatible and mapped forms.
            [0, ..] => false,
            // The metadata services of AWS and of Google Cloud.
            [0xfd00, 0xec2, ..] | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254] => false,
            _ if address.is_unicast_link_local() || address.is_multicast() => false,
            _ => translated(address).is_none_or(is_ordinary_ipv4),
        },
    }
}

fn is_ordinary_ipv4(address: Ipv4Addr) -> bool {
    !(address.octets()[0] == 0
        || address.is_loopback()
        || address.is_link_local()
        || address.is_multicast()
        || address.is_broadcast())
}

/// The limits of RFC 1035 (2.3.4), for a name as text without its final dot.
const MAX_LABEL_LENGTH: usize = 63;
const MAX_NAME_LENGTH: usize = 253;

/// Returns whether `text` is a host name. One whose last label is a number is not: it could be taken for an address.
fn is_name(text: &str) -> bool {
    let is_label = |label: &str| {
        (1..=MAX_LABEL_LENGTH).contains(&label.len())
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    text.len() <= MAX_NAME_LENGTH
        && text.split('.').all(is_label)
        && !text.rsplit('.').next().is_some_and(is_number)
}

impl Target {
    /// Parses the part of a rule before its port, which must be in lower case.
    fn parse(host: &str) -> Option<Self> {
        let bracketed = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        let host = bracketed
            .filter(|inner| inner.contains(':'))
            .unwrap_or(host);
        if let Ok(network) = host.parse::<IpNet>() {
            return Some(Self::Network(network.trunc()));
        }
        if let Ok(address) = host.parse::<IpAddr>() {
            return Some(Self::Network(address.into()));
        }
        let name = host.strip_suffix('.').unwrap_or(host);
        match name.strip_prefix("*.") {
            Some(parent) if is_name(parent) => Some(Self::Suffix(format!(".{parent}"))),
            None if is_name(name) => Some(Self::Name(name.to_owned())),
            _ => None,
        }
    }
}

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let bad_rule = || BadRule(text.to_owned());
        let lower = text.to_ascii_lowercase();
        // The colons of an IPv6 address start no port, unless its bracket has closed.
        let has_port = |(host, _): &(&str, &str)| host.ends_with(']') || !host.contains(':');
        let (host, port) = match lower.rsplit_once(':').filter(has_port) {
            Some((host, port)) => match port.parse() {
                Ok(port @ 1..) => (host, Some(port)),
                _ => return Err(bad_rule()),
            },
            None => (lower.as_str(), None),
        };
        let target = Target::parse(host).ok_or_else(bad_rule)?;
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
        let host = match &self.target {
            Target::Name(name) => name.clone(),
            Target::Suffix(suffix) => format!("*{suffix}"),
            Target::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                network.addr().to_string()
            }
            Target::Network(network) => network.to_string(),
        };
        match self.port {
            Some(port) if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            Some(port) => write!(formatter, "{host}:{port}"),
            None => formatter.write_str(&host),
        }
    }
}

impl Rule {
    /// Returns whether every host of `other` is one of this rule's. A name never covers an address, nor the reverse.
    fn covers_target(&self, other: &Target) -> bool {
        match (&self.target, other) {
            (Target::Name(own), Target::Name(name)) => own == name,
            (Target::Suffix(own), Target::Name(name) | Target::Suffix(name)) => name.ends_with(own),
            (Target::Network(own), Target::Network(network)) => own.contains(network),
            _ => false,
        }
    }

    /// Returns whether this rule is about this port of `host`, which is a lower-case name or an address.
    pub(crate) fn covers_host(&self, host: &str, port: u16) -> bool {
        let port = Some(port);
        Target::parse(host).is_some_and(|target| self.covers(&Self { target, port }))
    }

    /// Returns whether this rule allows everything that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.covers_target(&other.target) && (self.port.is_none() || self.port == other.port)
    }
}

impl Egress {
    /// Returns whether the policy restricts nothing.
    pub fn is_open(&self) -> bool {
        *self == Self::default()
    }

    /// Returns whether the policy allows what `rule` names. A range that is only partly private passes `no_private`,
    /// which then applies to each address when it is used.
    pub fn allows(&self, rule: &Rule) -> bool {
        if self.no_private
            && let Target::Network(network) = rule.target
            && is_private(network.network())
            && is_private(network.broadcast())
        {
            return false;
        }
        match &self.rules {
            Some(rules) => rules.iter().any(|own| own.covers(rule)),
            None => true,
        }
    }

    /// Returns whether `other` is at least as strict as this policy.
    pub fn includes(&self, other: &Self) -> bool {
        if self.no_private && !other.no_private {
            return false;
        }
        match &other.rules {
            Some(rules) => rules.iter().all(|rule| self.allows(rule)),
            None => self.rules.is_none(),
        }
    }

    /// Returns whether `address` is allowed in its own right, and not through a name. `port` is `None` for ping.
    pub fn allows_address(&self, address: IpAddr, port: Option<u16>) -> bool {
        self.allows(&Rule {
            target: Target::Network(address.into()),
            port,
        })
    }

    /// Returns whether a DNS answer may contain `address`. A private address must be allowed in its own right, or
    /// whoever controls an allowed name could point it into the host's network.
    pub fn may_resolve_to(&self, address: IpAddr) -> bool {
        if !is_private(address) {
            return true;
        }
        if self.no_private {
            return false;
        }
        let target = Target::Network(address.into());
        match &self.rules {
            Some(rules) => rules.iter().any(|rule| rule.covers_target(&target)),
            None => true,
        }
    }

    /// Returns the port of each rule that covers the lower-case `name`, where `None` stands for all ports.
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
        let egress = list("example.com 10.0.0.5:443");
        let hardened = Egress {
            rules: None,
            no_private: true,
        };
        let private = "10.0.0.6 172.16.0.1 192.168.1.1 100.100.100.200 127.0.0.1 169.254.169.254 0.0.0.0 198.18.0.1 240.0.0.1 \
            ::1 fd12::1 fe80::1 ::ffff:198.51.100.1 64:ff9b::10.0.0.6 2002:a00:6::1";
        for address in private.split(' ').map(|address| address.parse().unwrap()) {
            assert!(
                !egress.may_resolve_to(address) && !hardened.allows_address(address, Some(80)),
                "{address}"
            );
        }
        let listed = IpAddr::from([10, 0, 0, 5]);
        let public = IpAddr::from([198, 51, 100, 1]);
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
    fn an_ipv6_rule_has_its_port_after_brackets() {
        let egress = list("[2001:DB8::1]:443 2001:db8:1::/48 0.0.0.0/0");
        let allows =
            |address: &str, port| egress.allows_address(address.parse().unwrap(), Some(port));
        assert!(allows("2001:db8::1", 443) && allows("2001:db8:1::9", 22));
        assert!(!allows("2001:db8::1", 80) && !allows("2001:db8::1:443", 443));
        for text in [
            "[2001:db8::1]:443",
            "[2001:db8::/32]:443",
            "2001:db8::1:443",
        ] {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), text);
        }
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
            "[::1]:",
            "[a.b]:80",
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
