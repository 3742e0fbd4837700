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
use crate::error::{self, Context};
use crate::netlink::Netlink;
use crate::root;

/// The index of `lo` in every network namespace.
const LOOPBACK_IFINDEX: u32 = 1;
/// How long the workload's exit waits for closed sockets to send what they still hold.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const SEND_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The two network namespaces, and the interfaces that init has made.
struct Network {
    /// A socket in the guest's first namespace, which has the VM's network device.
    outer: Netlink,
    /// A socket in the namespace of init and the container, which has the VLANs.
    inner: Netlink,
    interfaces: Vec<Interface>,
}

static NETWORK: Mutex<Option<Network>> = Mutex::new(None);

/// Moves init to a new network namespace. That leaves the VM's device behind in the first, so that the container sees
/// only its own interfaces. Init must have no other thread yet.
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
        .and_then(|inner| inner.bring_up_as(LOOPBACK_IFINDEX, "lo").map(|()| inner))
        .context("raise lo")?;
    *NETWORK.lock().unwrap_or_else(PoisonError::into_inner) = Some(Network {
        outer,
        inner,
        interfaces: Vec::new(),
    });
    Ok(())
}

/// Adds and removes interfaces until they are those in `wanted`, and updates the routes and the files in `/etc`.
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
            if let Ok(index) = self.inner.index_of(&name(&gone)) {
                error::log_if_failed(self.inner.delete(index).context("delete an interface"));
            }
        }
        for interface in wanted {
            if !self.interfaces.contains(interface) {
                self.add(interface)?;
            }
        }
        let Some(first) = wanted.first() else {
            return Ok(());
        };
        // Being more specific, this wins over the loopback range, and takes no port from the workload.
        self.inner.replace_route(RESOLVER, 32, first.gateway)?;
        if !first.internal {
            self.inner
                .replace_route(Ipv4Addr::UNSPECIFIED, 0, first.gateway)?;
        }
        Ok(())
    }

    fn add(&mut self, interface: &Interface) -> io::Result<()> {
        // The VM's device is renamed from `eth0`, since the kernel looks for a new VLAN's name in the device's
        // namespace too.
        let device = self
            .outer
            .index_of("trunk")
            .or_else(|_| self.outer.index_of("eth0"))?;
        self.outer.bring_up_as(device, "trunk")?;
        let name = name(interface);
        self.outer
            .add_vlan(device, interface.vlan, &name, interface.mac)?;
        self.interfaces.push(interface.clone());
        let index = self.inner.index_of(&name)?;
        self.inner
            .add_address(index, interface.address, interface.prefix)
    }
}

/// Returns the counters of each interface but `lo`, in the order of [`bulkhead_protocol::Usage::interfaces`].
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
        let received = counters.get(..4)?;
        let sent = counters.get(8..12)?;
        Some((name.to_owned(), [received, sent].concat().try_into().ok()?))
    };
    fs::read_to_string("/proc/net/dev")
        .unwrap_or_default()
        .lines()
        .filter_map(interface)
        .collect()
}

/// Waits until closed TCP sockets have sent their data, or for [`SEND_TIMEOUT`]. Programs close a socket and exit, and
/// leave the rest to the kernel, which here is about to end. No event tells when it has finished, so this polls.
pub async fn wait_until_sent() {
    let deadline = Instant::now() + SEND_TIMEOUT;
    while has_unsent_data() && Instant::now() < deadline {
        tokio::time::sleep(SEND_POLL_INTERVAL).await;
    }
}

/// Whether there are orphaned TCP sockets, and some socket's send queue is not empty.
fn has_unsent_data() -> bool {
    let read = |name: &str| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    if read("sockstat").contains(" orphan 0 ") {
        return false;
    }
    // The fifth column is `tx_queue:rx_queue`.
    let is_sending = |line: &str| {
        line.split_whitespace()
            .nth(4)
            .is_some_and(|queues| !queues.starts_with("00000000:"))
    };
    ["tcp", "tcp6"]
        .iter()
        .any(|table| read(table).lines().skip(1).any(is_sending))
}
