//! The ports of a container on the host's network. The guest's kernel reports each `bind`, `listen` and last `close`
//! (`scripts/guest-kernel/hostnet/`), and waits until the same has been done on the host.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use socket2::Socket;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Change, Gateway};
use crate::binder::{Binder, Binding};
use crate::network::Transport;

// These mirror `hostnet/protocol.h`.
const HOSTNET_BIND: u32 = 1;
const HOSTNET_LISTEN: u32 = 2;
const HOSTNET_CLOSE: u32 = 3;
const HOSTNET_UDP: u16 = 1 << 0;
const HOSTNET_IPV6: u16 = 1 << 1;
const HOSTNET_V6ONLY: u16 = 1 << 2;

/// The most sockets that a guest may have bound at a time.
const MAX_SOCKETS: usize = 4096;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Request {
    socket: u64,
    operation: u32,
    flags: u16,
    port: u16,
    address: [u8; 16],
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Reply {
    error: u16,
    port: u16,
}

/// A socket of the host's, which the guest's sockets on the same address and port have in common.
struct HostSocket {
    /// It is gone once the gateway has it: at once for UDP, and from the first `listen` for TCP.
    idle: Option<Socket>,
    users: usize,
}

/// The ports that one guest has bound.
struct HostPorts {
    gateway: Gateway,
    binder: Binder,
    /// What each of the guest's sockets is bound to, by its cookie.
    by_cookie: HashMap<u64, Binding>,
    sockets: HashMap<Binding, HostSocket>,
}

impl Request {
    fn binding(&self) -> Binding {
        let address = Ipv6Addr::from(self.address);
        let is_ipv6 = self.flags & HOSTNET_IPV6 != 0;
        let address = if is_ipv6 {
            IpAddr::V6(address)
        } else {
            address.to_canonical()
        };
        Binding {
            transport: match self.flags & HOSTNET_UDP {
                0 => Transport::Tcp,
                _ => Transport::Udp,
            },
            address: SocketAddr::new(address, self.port),
            is_ipv6_only: self.flags & HOSTNET_V6ONLY != 0,
        }
    }
}

/// Answers the requests on `guest` until that connection ends, and then closes every port.
pub fn serve(guest: &UnixStream, binder: Binder, gateway: Gateway) -> io::Result<()> {
    let mut ports = HostPorts {
        gateway,
        binder,
        by_cookie: HashMap::new(),
        sockets: HashMap::new(),
    };
    let ended = loop {
        if let Err(error) = ports.answer_one(guest) {
            break error;
        }
    };
    for cookie in Vec::from_iter(ports.by_cookie.keys().copied()) {
        ports.close(cookie)?;
    }
    if crate::is_disconnect(&ended) {
        Ok(())
    } else {
        Err(ended)
    }
}

impl HostPorts {
    fn answer_one(&mut self, mut guest: &UnixStream) -> io::Result<()> {
        let request = Request::read_from_io(guest)?;
        let outcome = match request.operation {
            HOSTNET_BIND => self.bind(request.socket, request.binding()),
            HOSTNET_LISTEN => self.listen(request.socket).map(|()| 0),
            HOSTNET_CLOSE => self.close(request.socket).map(|()| 0),
            _ => Err(Errno::INVAL.into()),
        };
        let reply = match outcome {
            Ok(port) => Reply { error: 0, port },
            Err(error) => {
                let number = error.raw_os_error().unwrap_or(libc::ENETDOWN);
                let error = number.try_into().unwrap_or(u16::MAX);
                Reply { error, port: 0 }
            }
        };
        guest.write_all(reply.as_bytes())
    }

    /// Returns the port that was bound. Whether two of the guest's sockets may have the same one is for its kernel to say.
    fn bind(&mut self, cookie: u64, mut binding: Binding) -> io::Result<u16> {
        if self.by_cookie.contains_key(&cookie) {
            return Err(Errno::INVAL.into());
        }
        if self.by_cookie.len() == MAX_SOCKETS {
            return Err(Errno::NOBUFS.into());
        }
        if let Some(shared) = self.sockets.get_mut(&binding) {
            shared.users += 1;
        } else {
            let (socket, port) = self.binder.bind(binding)?;
            crate::descriptors::check_not_reserved(&socket)?;
            binding.address.set_port(port);
            let mut idle = Some(socket);
            if let Some(socket) = idle.take_if(|_| binding.transport == Transport::Udp) {
                self.gateway.apply(Change::OpenHostPort(binding, socket))?;
            }
            self.sockets.insert(binding, HostSocket { idle, users: 1 });
        }
        self.by_cookie.insert(cookie, binding);
        Ok(binding.address.port())
    }

    fn listen(&mut self, cookie: u64) -> io::Result<()> {
        let binding = *self.by_cookie.get(&cookie).ok_or(Errno::INVAL)?;
        let host = self.sockets.get_mut(&binding).ok_or(Errno::INVAL)?;
        if let Some(socket) = &host.idle {
            self.binder.listen(socket)?;
        }
        match host.idle.take() {
            Some(socket) => self.gateway.apply(Change::OpenHostPort(binding, socket)),
            None => Ok(()),
        }
    }

    fn close(&mut self, cookie: u64) -> io::Result<()> {
        let Some(binding) = self.by_cookie.remove(&cookie) else {
            return Ok(());
        };
        if let Entry::Occupied(mut host) = self.sockets.entry(binding) {
            host.get_mut().users -= 1;
            if host.get().users == 0 && host.remove().idle.is_none() {
                self.gateway.apply(Change::CloseHostPort(binding))?;
            }
        }
        Ok(())
    }
}
