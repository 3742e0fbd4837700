//! Tests of the vsock device, which play the guest's driver.

use std::io;
use std::os::unix::net::UnixStream;

use proptest::collection::vec;
use proptest::prelude::*;

use super::super::test_driver::{Driver, hostile_queue, with_bounded_allocation};
use super::connection::BUF_ALLOC;
use super::muxer::FIRST_EPHEMERAL_PORT;
use super::packet::*;
use super::*;

const PORTS: Ports = Ports {
    host: FIRST_EPHEMERAL_PORT + 1,
    guest: 7,
};

/// A guest with one open connection, and the host's end of it.
struct Guest {
    driver: Driver,
    device: Vsock,
    host: UnixStream,
    buf_alloc: u32,
}

impl Guest {
    /// Completes a handshake that the host begins, with a guest whose receive buffer has `buf_alloc` bytes.
    fn connected(buf_alloc: u32) -> Self {
        let muxer = VsockMuxer::new().unwrap();
        let (host, theirs) = UnixStream::pair().unwrap();
        muxer.dial(PORTS.guest, theirs, None).unwrap();
        let mut guest = Self {
            driver: Driver::new(2),
            device: Vsock::new(muxer, Default::default()),
            host,
            buf_alloc,
        };
        guest.driver.offer(RX_QUEUE, &[], 4096);
        assert_eq!(guest.receive(), Some((VIRTIO_VSOCK_OP_REQUEST, vec![])));
        guest.send(PORTS, VIRTIO_VSOCK_OP_RESPONSE, 0, &[]);
        guest
    }

    /// Sends the device one packet from the guest.
    fn send(&mut self, ports: Ports, op: u16, flags: u32, data: &[u8]) {
        let header = Header {
            dst_cid: VMADDR_CID_HOST.into(),
            len: u32::try_from(data.len()).unwrap().into(),
            flags: flags.into(),
            buf_alloc: self.buf_alloc.into(),
            ..Header::to_guest(
                Ports {
                    host: ports.guest,
                    guest: ports.host,
                },
                op,
            )
        };
        self.driver
            .offer(TX_QUEUE, &[header.as_bytes(), data].concat(), 0);
        self.driver.run(&mut self.device).unwrap();
    }

    /// Returns the operation and the data of the device's next packet to the guest.
    fn receive(&mut self) -> Option<(u16, Vec<u8>)> {
        self.driver.run(&mut self.device).unwrap();
        let packet = self.driver.take(RX_QUEUE)?;
        self.driver.offer(RX_QUEUE, &[], 4096);
        let (header, data) = Header::read_from_prefix(&packet).unwrap();
        Some((header.op.get(), data.to_vec()))
    }
}

#[test]
fn a_half_close_leaves_the_other_direction_open() {
    let mut guest = Guest::connected(4096);
    guest.host.write_all(b"question").unwrap();
    guest.host.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(
        guest.receive(),
        Some((VIRTIO_VSOCK_OP_RW, b"question".to_vec()))
    );
    assert_eq!(guest.receive(), Some((VIRTIO_VSOCK_OP_SHUTDOWN, vec![])));
    guest.send(PORTS, VIRTIO_VSOCK_OP_RW, 0, b"answer");
    guest.send(
        PORTS,
        VIRTIO_VSOCK_OP_SHUTDOWN,
        VIRTIO_VSOCK_SHUTDOWN_SEND,
        &[],
    );
    assert_eq!(io::read_to_string(&guest.host).unwrap(), "answer");
}

#[test]
fn the_host_sends_no_more_than_the_guest_has_room_for() {
    let mut guest = Guest::connected(3);
    guest.host.write_all(b"abcde").unwrap();
    assert_eq!(guest.receive(), Some((VIRTIO_VSOCK_OP_RW, b"abc".to_vec())));
    assert_eq!(guest.receive(), None);
    guest.buf_alloc = 10;
    guest.send(PORTS, VIRTIO_VSOCK_OP_CREDIT_UPDATE, 0, &[]);
    assert_eq!(guest.receive(), Some((VIRTIO_VSOCK_OP_RW, b"de".to_vec())));
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let mut guest = Guest::connected(4096);
    for _ in 0..2 * BUF_ALLOC as usize / VIRTIO_VSOCK_MAX_PKT_BUF_SIZE + 8 {
        guest.send(
            PORTS,
            VIRTIO_VSOCK_OP_RW,
            0,
            &[0; VIRTIO_VSOCK_MAX_PKT_BUF_SIZE],
        );
    }
    assert!(std::iter::from_fn(|| guest.receive()).any(|(op, _)| op == VIRTIO_VSOCK_OP_RST));
}

#[test]
fn a_port_where_nobody_listens_refuses() {
    let mut guest = Guest::connected(4096);
    guest.send(
        Ports { host: 22, guest: 9 },
        VIRTIO_VSOCK_OP_REQUEST,
        0,
        &[],
    );
    assert_eq!(guest.receive(), Some((VIRTIO_VSOCK_OP_RST, vec![])));
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn malformed_chains_do_no_harm(queues in [hostile_queue(), hostile_queue()]) {
        let mut guest = Guest::connected(4096);
        guest.host.write_all(b"pending").unwrap();
        Driver::new(2).attack(&mut guest.device, &queues);
    }

    #[test]
    fn no_order_of_packets_adds_a_connection(
        packets in vec((any::<bool>(), 0..9_u16, 0..4_u32, any::<u32>(), 0..3000_usize), 0..30),
    ) {
        let mut guest = Guest::connected(4096);
        guest.host.write_all(b"pending").unwrap();
        for (known, op, flags, buf_alloc, length) in packets {
            guest.buf_alloc = buf_alloc;
            let ports = if known { PORTS } else { Ports { host: buf_alloc, guest: flags } };
            with_bounded_allocation(|| guest.send(ports, op, flags, &vec![0; length]));
            guest.receive();
        }
        prop_assert!(guest.device.muxer.connection_count() <= 1);
    }
}
