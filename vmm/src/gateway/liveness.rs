//! Lets a program in the guest notice that the far end of a TCP connection is dead.
//!
//! The gateway acknowledges the guest's segments itself, so `SO_KEEPALIVE` and `TCP_USER_TIMEOUT` would never fire. To
//! make them work, it acknowledges the guest's last byte, and answers a keep-alive probe, only once the host's socket
//! has heard from the real peer. The guest's own timers then decide when to give up.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use smoltcp::wire::{IpProtocol, TcpPacket, TcpSeqNumber};
use socket2::{Socket, TcpKeepalive};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::packet::IpPacket;

/// The bounds on how often the host's socket is asked. An acknowledgement raises no event.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(2);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The window scale (RFC 7323) of a flow with the largest buffers.
const MAX_WINDOW_SHIFT: u8 = 4;
// Linux's limits on the settings of keep-alives.
const MAX_TCP_KEEPINTVL: Duration = Duration::from_secs(32767);
const MAX_TCP_KEEPCNT: u32 = 127;

/// Linux's `struct tcp_info`, as far as it is needed.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
struct TcpInfo {
    _before_probes: [u8; 3],
    /// The keep-alive or zero-window probes that have gone unanswered.
    tcpi_probes: u8,
    _before_unacked: [u8; 20],
    /// The segments that have been sent and not acknowledged.
    tcpi_unacked: u32,
    _before_last_ack_recv: [u8; 28],
    /// The milliseconds since the peer's last segment.
    tcpi_last_ack_recv: u32,
    _before_notsent_bytes: [u8; 84],
    tcpi_notsent_bytes: u32,
}

impl TcpInfo {
    /// Returns `None` for the unix socket that leads to the DNS server.
    fn of(socket: &Socket) -> Option<Self> {
        let mut info = Self::new_zeroed();
        let mut length = libc::socklen_t::try_from(size_of::<Self>()).ok()?;
        let buffer = info.as_mut_bytes().as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `length` bytes, and any bytes are a valid `TcpInfo`.
        let status = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_TCP,
                libc::TCP_INFO,
                buffer,
                &mut length,
            )
        };
        (status == 0).then_some(info)
    }

    /// Whether the peer has shown that it is alive, given that the guest has been waiting for that for `waited`.
    fn confirms(&self, waited: Duration, is_probed: bool) -> bool {
        if u128::from(self.tcpi_last_ack_recv) <= waited.as_millis() {
            return true;
        }
        match (self.tcpi_unacked, self.tcpi_notsent_bytes) {
            (0, 0) => !is_probed,
            // The peer's window is closed, so the host sends it nothing but probes of its own, minutes apart.
            (0, _) => self.tcpi_probes <= 1,
            _ => false,
        }
    }
}

/// The fields of a segment that only acknowledges.
#[derive(Clone, Copy)]
pub struct Acknowledgement {
    pub sequence: TcpSeqNumber,
    pub acknowledged: TcpSeqNumber,
    pub window: u16,
}

/// What one connection's guest has been told, and what it has yet to be.
#[derive(Default)]
pub struct Liveness {
    /// Since when the guest has been waiting for a sign of the peer.
    waiting_since: Option<Instant>,
    /// Whether it waits for the answer to a keep-alive probe.
    is_probed: bool,
    /// Whether it has been told less than the stack has to say.
    is_owed: bool,
    /// The stack's latest acknowledgement, as it was before any byte was held back.
    latest: Option<Acknowledgement>,
    /// The latest acknowledgement number that the guest was sent.
    told: Option<TcpSeqNumber>,
}

impl Liveness {
    /// Notes a packet from the guest. Returns true for a keep-alive probe, which the stack must not get: one is sent to
    /// the real peer instead.
    pub fn intercept(&mut self, packet: &[u8], host: &Socket) -> bool {
        let Some(packet) = IpPacket::parse(packet) else {
            return false;
        };
        let Ok(segment) = TcpPacket::new_checked(packet.payload) else {
            return false;
        };
        // Linux's probe is an empty segment whose number is one below the next. With a closed window, it is asking
        // whether that has opened.
        let is_probe = segment.segment_len() == 0
            && !segment.rst()
            && self.latest.is_some_and(|latest| {
                latest.window > 0 && segment.seq_number() + 1 == latest.acknowledged
            })
            && probe_peer(host);
        if is_probe || !segment.payload().is_empty() {
            self.waiting_since.get_or_insert_with(Instant::now);
        }
        self.is_probed |= is_probe;
        self.is_owed |= is_probe;
        is_probe
    }

    /// Notes a packet from the stack to the guest. While the peer has not been heard from, it is changed to acknowledge
    /// one byte less.
    pub fn adjust(&mut self, packet: &mut [u8]) {
        let Some(parsed) = IpPacket::parse(packet).filter(|ip| ip.protocol == IpProtocol::Tcp)
        else {
            return;
        };
        let (source, destination) = (parsed.source, parsed.destination);
        let header_length = parsed.bytes.len() - parsed.payload.len();
        let mut segment = TcpPacket::new_unchecked(&mut packet[header_length..]);
        if !segment.ack() || segment.rst() {
            return;
        }
        let acknowledged = segment.ack_number();
        let end = segment.seq_number() + segment.segment_len();
        self.latest = Some(Acknowledgement {
            // A retransmission ends before what has been sent already.
            sequence: self.latest.map_or(end, |latest| latest.sequence.max(end)),
            acknowledged,
            // Only a SYN's window is not scaled.
            window: segment.window_len() >> if segment.syn() { MAX_WINDOW_SHIFT } else { 0 },
        });
        if self.waiting_since.is_some() && self.told.is_some_and(|told| told < acknowledged) {
            segment.set_ack_number(acknowledged - 1);
            segment.fill_checksum(&source.into(), &destination.into());
            self.is_owed = true;
        }
        self.told = Some(segment.ack_number());
    }

    /// Asks the host's socket about the peer, unless that is known to have closed its side. Once the peer has been heard
    /// from, returns the acknowledgement that the guest is owed.
    pub fn check(&mut self, host: &Socket, is_closed: bool) -> Option<Acknowledgement> {
        let waited = self.waiting_since?.elapsed();
        if !is_closed
            && TcpInfo::of(host).is_some_and(|info| !info.confirms(waited, self.is_probed))
        {
            return None;
        }
        self.waiting_since = None;
        self.is_probed = false;
        let owed = self.latest.filter(|_| std::mem::take(&mut self.is_owed))?;
        self.told = Some(owed.acknowledged);
        Some(owed)
    }

    /// Returns how soon [`check`](Self::check) has to be called again, if at all.
    pub fn next_check(&self) -> Option<Duration> {
        Some((self.waiting_since?.elapsed() / 2).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL))
    }
}

/// Has the host send the peer one keep-alive probe, and returns whether it can. Setting the idle time restarts the timer,
/// and the long interval keeps the host from repeating the probe by itself.
fn probe_peer(host: &Socket) -> bool {
    let once = TcpKeepalive::new()
        .with_time(Duration::from_secs(1))
        .with_interval(MAX_TCP_KEEPINTVL)
        .with_retries(MAX_TCP_KEEPCNT);
    host.set_tcp_keepalive(&once).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_lie_where_linux_has_them() {
        use std::mem::offset_of;
        assert_eq!(
            [
                offset_of!(TcpInfo, tcpi_probes),
                offset_of!(TcpInfo, tcpi_unacked),
                offset_of!(TcpInfo, tcpi_last_ack_recv),
            ],
            [
                offset_of!(libc::tcp_info, tcpi_probes),
                offset_of!(libc::tcp_info, tcpi_unacked),
                offset_of!(libc::tcp_info, tcpi_last_ack_recv),
            ]
        );
    }

    #[test]
    fn a_silent_peer_counts_as_alive_only_while_nothing_awaits_its_answer() {
        let silent = |tcpi_unacked, tcpi_notsent_bytes, tcpi_probes| TcpInfo {
            tcpi_unacked,
            tcpi_notsent_bytes,
            tcpi_probes,
            tcpi_last_ack_recv: 5000,
            ..TcpInfo::new_zeroed()
        };
        let second = Duration::from_secs(1);
        assert!(silent(0, 0, 0).confirms(second, false));
        assert!(!silent(0, 0, 1).confirms(second, true));
        assert!(!silent(1, 0, 0).confirms(second, false));
        assert!(silent(1, 0, 0).confirms(second * 5, false));
        assert!(silent(0, 99, 0).confirms(second, true));
        assert!(!silent(0, 99, 2).confirms(second, true));
    }
}
