//! The container's interfaces: one VLAN of the VM's network device for each network.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_protocol::{Failure, Interface, Interfaces, RESOLVER, Reply};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::boot::set_sysctl;
use crate::error::Context;
use crate::netlink::Netlink;
use crate::root;

const LOOPBACK: u32 = 1;
const SEND_PATIENCE: Duration = Duration::from_secs(5);

struct Network {
    /// In the namespace that has the device itself.
    outer: Netlink,
    inner: Netlink,
    interfaces: Vec<Interface>,
}

static NETWORK: Mutex<Option<Network>> = Mutex::new(None);

/// Leaves the device behind in the first namespace, so that the container sees only its own interfaces.
/// Init must have no other thread yet.
pub fn set_up() -> Reply<()> {
    let outer = Netlink::open().context("open netlink")?;
    set_sysctl("net.ipv6.conf.all.disable_ipv6", "1")?;
    // SAFETY: the descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("make a network namespace")?;
    // As on Docker, only loopback has IPv6.
    set_sysctl("net.ipv6.conf.default.disable_ipv6", "1")?;
    set_sysctl("net.ipv6.conf.lo.disable_ipv6", "0")?;
    set_sysctl("net.ipv4.conf.default.route_localnet", "1")?;
    let inner = Netlink::open()
        .and_then(|inner| inner.raise_as(LOOPBACK, "lo").map(|()| inner))
        .context("raise lo")?;
    *NETWORK.lock().unwrap_or_else(PoisonError::into_inner) = Some(Network {
        outer,
        inner,
        interfaces: Vec::new(),
    });
    Ok(())
}

pub fn configure(wanted: Interfaces) -> Reply<()> {
    let mut network = NETWORK.lock().unwrap_or_else(PoisonError::into_inner);
    network
        .as_mut()
        .ok_or_else(|| Failure::other("there is no network"))?
        .change_to(&wanted.interfaces)
        .context("set up the network")?;
    root::write_etc_files(&wanted.files)
}

fn name(interface: &Interface) -> String {
    format!("eth{}", interface.vlan.saturating_sub(1))
}

impl Network {
    fn change_to(&mut self, wanted: &[Interface]) -> io::Result<()> {
        for gone in self
            .interfaces
            .extract_if(.., |interface| !wanted.contains(interface))
        {
            // A privileged workload may have deleted it already.
            let _ = self
                .inner
                .index_of(&name(&gone))
                .and_then(|index| self.inner.delete(index));
        }
        for interface in wanted {
            if !self.interfaces.contains(interface) {
                // The kernel looks for a VLAN's name in the device's namespace too.
                let device = self
                    .outer
                    .index_of("trunk")
                    .or_else(|_| self.outer.index_of("eth0"))?;
                self.outer.raise_as(device, "trunk")?;
                self.outer
                    .add_vlan(device, interface.vlan, &name(interface), interface.mac)?;
                self.interfaces.push(interface.clone());
                self.inner.add_address(
                    self.inner.index_of(&name(interface))?,
                    interface.address,
                    interface.prefix,
                )?;
            }
        }
        let Some(first) = wanted.first() else {
            return Ok(());
        };
        // Being more specific, this wins over the loopback range, and takes no port from the workload.
        self.inner.replace_route((RESOLVER, 32), first.gateway)?;
        if first.internal {
            Ok(())
        } else {
            self.inner
                .replace_route((Ipv4Addr::UNSPECIFIED, 0), first.gateway)
        }
    }
}

pub fn traffic() -> BTreeMap<String, [u64; 8]> {
    let interface = |line: &str| {
        let (name, counters) = line
            .trim()
            .split_once(':')
            .filter(|(name, _)| *name != "lo")?;
        let counters: Vec<u64> = counters
            .split_whitespace()
            .filter_map(|counter| counter.parse().ok())
            .collect();
        Some((
            name.to_owned(),
            [counters.get(..4)?, counters.get(8..12)?]
                .concat()
                .try_into()
                .ok()?,
        ))
    };
    fs::read_to_string("/proc/net/dev")
        .unwrap_or_default()
        .lines()
        .filter_map(interface)
        .collect()
}

/// Programs close a socket and exit, and leave the rest to a kernel that here is about to end. Nothing tells when it
/// has finished, so this looks again and again.
pub fn wait_until_sent() {
    let read = |name: &str| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    let is_sending = |line: &str| {
        line.split_whitespace()
            .nth(4)
            .is_some_and(|queues| !queues.starts_with("00000000:"))
    };
    let has_unsent = || {
        !read("sockstat").contains(" orphan 0 ")
            && ["tcp", "tcp6"]
                .iter()
                .any(|table| read(table).lines().skip(1).any(is_sending))
    };
    let deadline = Instant::now() + SEND_PATIENCE;
    while has_unsent() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}
