//! Containers' network namespaces. Each has one VLAN of the VM's network device for each of its networks.

mod netlink;
mod sockets;

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};

use bulkhead_protocol::{Failure, Interface, RESOLVER, Reply, Slot};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use self::netlink::{Netlink, Vlan};
pub use self::sockets::SocketTables;
use crate::error::{self, Context};
use crate::kernel::set_sysctl;
use crate::{connection, lock, runtime};

/// The index of `lo` in every network namespace.
const LOOPBACK_IFINDEX: u32 = 1;
/// The prefixes that Docker gives the addresses of `--link-local-ip`.
const LINK_LOCAL_PREFIX: u8 = 16;
const LINK_LOCAL_PREFIX_IPV6: u8 = 64;
/// Docker's own settings. As there, only loopback has IPv6 unless a network has it.
const SYSCTLS: [(&str, &str); 5] = [
    ("net.ipv4.ip_unprivileged_port_start", "0"),
    ("net.ipv4.ping_group_range", "0 2147483647"),
    ("net.ipv6.conf.default.disable_ipv6", "1"),
    ("net.ipv6.conf.lo.disable_ipv6", "0"),
    ("net.ipv4.conf.default.route_localnet", "1"),
];
/// The way to `scripts/guest-kernel/hostnet/`.
const HOSTNET: &str = "/proc/hostnet";

/// A socket in the guest's first namespace, which has the VM's network device and no process.
static OUTER: Mutex<Option<Netlink>> = Mutex::new(None);

/// A namespace for containers, and the interfaces that init has made in it.
pub struct Network {
    /// The slot of the container that it was made for, whose gateway its interfaces lead to.
    pub slot: Slot,
    pub tables: SocketTables,
    namespace: File,
    netlink: Netlink,
    interfaces: Mutex<Vec<Interface>>,
}

/// Moves init to the first container's namespace, and returns that. The VM's device stays behind, so that the container
/// sees only its own interfaces. Init must have no other thread yet.
pub fn set_up() -> Reply<Network> {
    *lock(&OUTER) = Some(Netlink::open().context("open netlink")?);
    set_sysctl("net.ipv6.conf.all.disable_ipv6", "1")?;
    Network::unshare(Slot::FIRST)
}

fn name(interface: &Interface) -> String {
    format!("eth{}", interface.vlan.saturating_sub(1))
}

impl Network {
    /// Makes a namespace with only a loopback device, for the container in `slot`.
    pub fn create(slot: Slot) -> Reply<Self> {
        runtime::on_own_thread(|| Self::unshare(slot))
    }

    fn unshare(slot: Slot) -> Reply<Self> {
        // SAFETY: the descriptor table is not unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("make a network namespace")?;
        for (name, value) in SYSCTLS {
            set_sysctl(name, value)?;
        }
        let netlink = Netlink::open().context("open netlink")?;
        netlink
            .bring_up_as(LOOPBACK_IFINDEX, "lo")
            .context("raise lo")?;
        Ok(Self {
            slot,
            tables: SocketTables::open().context("open the tables of sockets")?,
            namespace: File::open("/proc/thread-self/ns/net").context("open the namespace")?,
            netlink,
            interfaces: Mutex::default(),
        })
    }

    /// Moves the calling thread, and its later children, into the namespace.
    pub fn enter(&self) -> Reply<()> {
        move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context("enter the network namespace")
    }

    /// Adds and removes interfaces until they are those in `wanted`, and updates the routes.
    pub fn configure(&self, wanted: &[Interface]) -> Reply<()> {
        let mut present = lock(&self.interfaces);
        for gone in present.extract_if(.., |interface| !wanted.contains(interface)) {
            // A privileged workload may have deleted it already.
            if let Ok(index) = self.netlink.index_of(&name(&gone)) {
                error::log_if_failed(self.netlink.delete(index).context("delete an interface"));
            }
        }
        for interface in wanted {
            if !present.contains(interface) {
                self.add_vlan(interface)?;
                present.push(interface.clone());
                self.add_addresses(interface)?;
            }
        }
        self.replace_routes(wanted).context("set up the routes")
    }

    fn add_vlan(&self, interface: &Interface) -> Reply<()> {
        let tag = self.slot.tag_of(interface.vlan).ok_or_else(|| {
            Failure::other("a container in another's VM cannot be on so many networks")
        })?;
        let outer = lock(&OUTER);
        let add = || {
            let outer = outer.as_ref().ok_or(io::ErrorKind::NotFound)?;
            // The VM's device is renamed from `eth0`, since the kernel looks for a new VLAN's name in the device's
            // namespace too.
            let parent = outer
                .index_of("trunk")
                .or_else(|_| outer.index_of("eth0"))?;
            outer.bring_up_as(parent, "trunk")?;
            outer.add_vlan(&Vlan {
                parent,
                tag,
                name: &name(interface),
                mac: interface.mac,
                has_neighbours: !interface.is_on_host_network(),
                namespace: self.namespace.as_fd(),
            })
        };
        add().context("add an interface")
    }

    fn add_addresses(&self, interface: &Interface) -> Reply<()> {
        let name = name(interface);
        let index = self.netlink.index_of(&name).context("find an interface")?;
        let mut addresses = match &interface.host_addresses {
            Some(addresses) => addresses.clone(),
            None => vec![(interface.address.into(), interface.prefix)],
        };
        addresses.extend(
            interface
                .ipv6
                .map(|ipv6| (ipv6.address.into(), ipv6.prefix)),
        );
        addresses.extend(interface.link_local.iter().map(|address| match address {
            IpAddr::V4(_) => (*address, LINK_LOCAL_PREFIX),
            IpAddr::V6(_) => (*address, LINK_LOCAL_PREFIX_IPV6),
        }));
        if addresses.iter().any(|(address, _)| address.is_ipv6()) {
            self.enable_ipv6(&name)?;
        }
        for (address, prefix) in addresses {
            self.netlink
                .add_address(index, address, prefix)
                .context(format_args!("add the address {address}"))?;
        }
        if interface.is_on_host_network() {
            self.join_host(index)?;
        }
        Ok(())
    }

    /// The daemon has chosen the addresses, so the interface asks neither whether they are free nor for a router.
    fn enable_ipv6(&self, name: &str) -> Reply<()> {
        runtime::on_own_thread(|| {
            self.enter()?;
            ["accept_dad", "accept_ra", "disable_ipv6"]
                .iter()
                .try_for_each(|setting| set_sysctl(&format!("net.ipv6.conf.{name}.{setting}"), "0"))
        })
    }

    /// Has the kernel bind the namespace's ports on the host too, and extend its loopback through the interface `index`.
    fn join_host(&self, index: u32) -> Reply<()> {
        if !fs::exists(HOSTNET)? {
            return Err(Failure::other(
                "the host's network needs this release's guest kernel, which `bulkhead setup` builds",
            ));
        }
        let channel = connection::dial(self.slot.host_network_port())?;
        runtime::on_own_thread(|| {
            self.enter()?;
            fs::write(HOSTNET, format!("{} {index}", channel.as_raw_fd()))
                .context("join the host's network")
        })
    }

    fn replace_routes(&self, interfaces: &[Interface]) -> io::Result<()> {
        let Some(first) = interfaces.first() else {
            return Ok(());
        };
        let [any_ipv4, any_ipv6] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        if let Some(addresses) = &first.host_addresses {
            let index = self.netlink.index_of(&name(first))?;
            if addresses.iter().any(|(address, _)| address.is_ipv6()) {
                self.netlink.replace_direct_route(any_ipv6, index)?;
            }
            return self.netlink.replace_direct_route(any_ipv4, index);
        }
        // Being more specific, this wins over the loopback range, and takes no port from the workload.
        self.netlink
            .replace_route(RESOLVER.into(), 32, first.gateway.into())?;
        for any in [any_ipv4, any_ipv6] {
            let mut ways_out = interfaces.iter().filter(|interface| !interface.internal);
            if let Some((_, gateway)) = ways_out.find_map(|way| way.address_and_gateway(any)) {
                self.netlink.replace_route(any, 0, gateway)?;
            }
        }
        Ok(())
    }

    /// Removes the interfaces of a namespace whose container leaves, as Docker does. On the host's network they stay if
    /// other containers have joined it, and this returns whether they do.
    pub fn release(self: Arc<Self>) -> Reply<bool> {
        let is_on_host_network = lock(&self.interfaces)
            .iter()
            .any(Interface::is_on_host_network);
        let stays = is_on_host_network && Arc::strong_count(&self) > 1;
        if !stays {
            self.configure(&[])?;
        }
        Ok(stays)
    }
}
