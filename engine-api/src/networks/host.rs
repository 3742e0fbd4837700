//! What the host's own network looks like. A runner can open no file, so the daemon reads this for it.

use std::fs;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use bulkhead_protocol::is_link_local;
use if_addrs::IfAddr;
use ipnet::{IpNet, Ipv4Net};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::task::block_in_place;

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// The most of the host's addresses that a container on its network is given.
const MAX_ADDRESSES: usize = 256;

/// The contents of a `resolv.conf`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolver {
    pub servers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub options: Vec<String>,
}

impl Resolver {
    /// Reads the host's. A file that is missing counts as empty, as it does for the C library.
    pub fn of_host() -> Self {
        let bytes = block_in_place(|| fs::read(RESOLV_CONF)).unwrap_or_default();
        Self::parse(&String::from_utf8_lossy(&bytes))
    }

    fn parse(text: &str) -> Self {
        let mut resolver = Self::default();
        for line in text.lines() {
            let mut words = line
                .split(['#', ';'])
                .take(1)
                .flat_map(str::split_whitespace)
                .map(str::to_owned);
            match words.next().as_deref() {
                Some("nameserver") => resolver.servers.extend(
                    words
                        .next()
                        .and_then(|address| address.parse::<IpAddr>().ok()),
                ),
                Some("search" | "domain") => resolver.search = words.collect(),
                Some("options") => resolver.options.extend(words),
                _ => {}
            }
        }
        // resolv.conf(5): with no entry, the name server on the local machine is used.
        if resolver.servers.is_empty() {
            resolver.servers.push(Ipv4Addr::LOCALHOST.into());
        }
        resolver
    }

    pub fn render(&self) -> String {
        let servers = self
            .servers
            .iter()
            .map(|server| format!("nameserver {server}\n"));
        let lists = [("search", &self.search), ("options", &self.options)]
            .into_iter()
            .filter(|(_, words)| !words.is_empty());
        servers
            .chain(lists.map(|(keyword, words)| format!("{keyword} {}\n", words.join(" "))))
            .collect()
    }
}

/// Calls `changed` whenever the host's resolver settings change, as when a VPN comes up. It returns only on failure.
pub fn watch_resolver(changed: impl Fn()) -> std::io::Result<()> {
    let events = inotify::init(CreateFlags::CLOEXEC)?;
    let mut known = Resolver::of_host();
    let mut buffer = [MaybeUninit::uninit(); 4096];
    loop {
        // It may be written, replaced, or be a link to a file that is.
        let paths = [
            PathBuf::from(RESOLV_CONF),
            fs::canonicalize(RESOLV_CONF).unwrap_or_default(),
        ];
        for path in paths
            .iter()
            .flat_map(|path| [path, path.parent().unwrap_or(Path::new("/etc"))])
        {
            // A path that is missing now is noticed through its directory when it appears.
            let _ = inotify::add_watch(
                &events,
                path,
                WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::CREATE,
            );
        }
        let now = Resolver::of_host();
        if std::mem::replace(&mut known, now) != known {
            changed();
        }
        rustix::io::retry_on_intr(|| inotify::Reader::new(&events, &mut buffer).next().map(drop))?;
    }
}

/// The host's addresses, but for loopback and link-local ones, each with the length of its prefix.
pub fn addresses() -> Vec<(IpAddr, u8)> {
    let describe = |interface: &if_addrs::Interface| match &interface.addr {
        IfAddr::V4(own) => (IpAddr::from(own.ip), own.prefixlen),
        IfAddr::V6(own) => (IpAddr::from(own.ip), own.prefixlen),
    };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    (interfaces.iter().map(describe))
        .filter(|(address, _)| !address.is_loopback() && !is_link_local(*address))
        .take(MAX_ADDRESSES)
        .collect()
}

/// The host's `/etc/hosts`, which counts as empty if it is missing.
pub fn hosts_file() -> String {
    let bytes = block_in_place(|| fs::read("/etc/hosts")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The host's name.
pub fn name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// The destinations of the host's IPv4 routes. A container's subnet would hide any that it overlaps.
pub fn routes() -> Vec<IpNet> {
    // In /proc/net/route, column 1 is the destination and column 7 the mask, both in hexadecimal.
    let route = |line: &str| {
        let field = |index| {
            Some(Ipv4Addr::from(
                u32::from_str_radix(line.split_whitespace().nth(index)?, 16)
                    .ok()?
                    .to_ne_bytes(),
            ))
        };
        Ipv4Net::with_netmask(field(1)?, field(7)?).ok()
    };
    // The widest routes are left out: a VPN may claim all addresses in two halves, which would leave no subnet free.
    block_in_place(|| fs::read_to_string("/proc/net/route"))
        .unwrap_or_default()
        .lines()
        .filter_map(route)
        .filter(|route| route.prefix_len() >= 8)
        .map(IpNet::V4)
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn comments_and_odd_lines_are_passed_over() {
        let text = "# by hand\r\nnameserver\t192.0.2.53 # ours\r\nnameserver x\ndomain old\nsearch a b\noptions edns0";
        assert_eq!(
            Resolver::parse(text).render(),
            "nameserver 192.0.2.53\nsearch a b\noptions edns0\n"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_rendered_reads_back(
            text in "((nameserver|search|options|x)[ \t](::1|192.0.2.1|[a#; ]{0,6})\n){0,5}",
        ) {
            let resolver = Resolver::parse(&text);
            prop_assert_eq!(Resolver::parse(&resolver.render()), resolver);
        }
    }
}
