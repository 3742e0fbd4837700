use proptest::collection::vec;
use proptest::prelude::*;

use super::super::test_driver::{Driver, hostile_queue, with_bounded_allocation};
use super::connection::WINDOW;
use super::*;

const PORTS: Ports = Ports {
    host: FIRST_DIALLING_PORT + 1,
    guest: 7,
};

/// A guest with one open connection, and the host's end of it.
struct Call {
    driver: Driver,
    device: Vsock,
    host: UnixStream,
    window: u32,
}

impl Call {
    fn open(window: u32) -> Self {
        let switchboard = Switchboard::new().unwrap();
        let (host, theirs) = UnixStream::pair().unwrap();
        switchboard.dial(PORTS.guest, theirs, None).unwrap();
        let mut call = Self {
            driver: Driver::new(2),
            device: Vsock::new(switchboard),
            host,
            window,
        };
        call.driver.offer(0, &[], 4096);
        assert_eq!(call.hear(), Some((REQUEST, vec![])));
        call.say(PORTS, RESPONSE, 0, &[]);
        call
    }

    fn say(&mut self, ports: Ports, operation: u16, flags: u32, data: &[u8]) {
        let header = Header {
            destination_cid: HOST_CID.into(),
            length: u32::try_from(data.len()).unwrap().into(),
            flags: flags.into(),
            buffer_size: self.window.into(),
            ..Header::to_guest(
                Ports {
                    host: ports.guest,
                    guest: ports.host,
                },
                operation,
            )
        };
        self.driver.offer(1, &[header.as_bytes(), data].concat(), 0);
        self.driver.run(&mut self.device).unwrap();
    }

    fn hear(&mut self) -> Option<(u16, Vec<u8>)> {
        self.driver.run(&mut self.device).unwrap();
        let packet = self.driver.take(0)?;
        self.driver.offer(0, &[], 4096);
        let (header, data) = Header::read_from_prefix(&packet).unwrap();
        Some((header.operation.get(), data.to_vec()))
    }
}

#[test]
fn a_half_close_leaves_the_other_direction_open() {
    let mut call = Call::open(4096);
    call.host.write_all(b"question").unwrap();
    call.host.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(call.hear(), Some((DATA, b"question".to_vec())));
    assert_eq!(call.hear(), Some((SHUTDOWN, vec![])));
    call.say(PORTS, DATA, 0, b"answer");
    call.say(PORTS, SHUTDOWN, NO_MORE_SENDING, &[]);
    assert_eq!(io::read_to_string(&call.host).unwrap(), "answer");
}

#[test]
fn the_host_sends_no_more_than_the_guest_has_room_for() {
    let mut call = Call::open(3);
    call.host.write_all(b"abcde").unwrap();
    assert_eq!(call.hear(), Some((DATA, b"abc".to_vec())));
    assert_eq!(call.hear(), None);
    call.window = 10;
    call.say(PORTS, CREDIT_UPDATE, 0, &[]);
    assert_eq!(call.hear(), Some((DATA, b"de".to_vec())));
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let mut call = Call::open(4096);
    for _ in 0..2 * WINDOW as usize / MAX_PACKET + 8 {
        call.say(PORTS, DATA, 0, &[0; MAX_PACKET]);
    }
    assert!(std::iter::from_fn(|| call.hear()).any(|(operation, _)| operation == RESET));
}

#[test]
fn a_port_where_nobody_listens_refuses() {
    let mut call = Call::open(4096);
    call.say(Ports { host: 22, guest: 9 }, REQUEST, 0, &[]);
    assert_eq!(call.hear(), Some((RESET, vec![])));
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn malformed_chains_do_no_harm(queues in [hostile_queue(), hostile_queue()]) {
        let mut call = Call::open(4096);
        call.host.write_all(b"pending").unwrap();
        Driver::new(2).attack(&mut call.device, &queues);
    }

    #[test]
    fn no_order_of_packets_adds_a_connection(
        packets in vec((any::<bool>(), 0..9_u16, 0..4_u32, any::<u32>(), 0..3000_usize), 0..30),
    ) {
        let mut call = Call::open(4096);
        call.host.write_all(b"pending").unwrap();
        for (known, operation, flags, window, length) in packets {
            call.window = window;
            let ports = if known { PORTS } else { Ports { host: window, guest: flags } };
            with_bounded_allocation(|| call.say(ports, operation, flags, &vec![0; length]));
            call.hear();
        }
        prop_assert!(lock(&call.device.switchboard.lines).connections.len() <= 1);
    }
}
