//! Tests of the virtio-fs device, against servers that the tests play.

use std::os::unix::net::UnixStream;

use proptest::prelude::*;

use super::*;
use crate::frames;
use crate::virtio::test_driver::{Driver, hostile_queue};

fn attach(device: &FileSystem, number: u16) -> UnixStream {
    let (ours, server) = UnixStream::pair().unwrap();
    device.servers.attach(ServerNumber(number), ours).unwrap();
    server
}

fn attached() -> (FileSystem, UnixStream) {
    let device = FileSystem::new(FileServers::new().unwrap());
    let server = attach(&device, 1);
    (device, server)
}

fn error_in(reply: Option<Vec<u8>>) -> i32 {
    OutHeader::read_from_bytes(&reply.unwrap()).unwrap().error
}

fn request(unique: u64) -> Vec<u8> {
    let header = InHeader {
        unique,
        ..InHeader::default()
    };
    header.as_bytes().to_vec()
}

#[test]
fn a_request_that_waits_holds_up_no_other() {
    let (mut device, mut server) = attached();
    let mut driver = Driver::new(2);
    driver.offer(1, &request(2), 64);
    driver.offer(1, &request(4), 64);
    driver.run(&mut device).unwrap();
    let reply = OutHeader {
        len: 16,
        error: 0,
        unique: 4,
    };
    server
        .write_all(&[&16_u32.to_be_bytes(), reply.as_bytes()].concat())
        .unwrap();
    driver.run(&mut device).unwrap();
    assert_eq!(driver.take(1).unwrap(), reply.as_bytes());
    assert_eq!(driver.take(1), None);
}

#[test]
fn a_deleted_file_is_forgotten_before_the_next_write() {
    let (mut device, server) = attached();
    let mut driver = Driver::new(2);
    let with_opcode = |opcode: u32| InHeader {
        opcode,
        unique: opcode.into(),
        ..InHeader::default()
    };
    device.forgets_due += Duration::from_secs(3600);
    driver.offer(0, with_opcode(FUSE_FORGET).as_bytes(), 0);
    driver.offer(1, with_opcode(FUSE_WRITE).as_bytes(), 64);
    driver.run(&mut device).unwrap();
    let (mut requests, _) = frames::split(server).unwrap();
    for opcode in [FUSE_FORGET, FUSE_WRITE] {
        let request = requests.receive().unwrap().unwrap();
        assert_eq!(request, with_opcode(opcode).as_bytes());
    }
}

#[test]
fn without_a_server_requests_fail() {
    let mut driver = Driver::new(2);
    driver.offer(1, &request(2), 64);
    let mut device = FileSystem::new(FileServers::new().unwrap());
    driver.run(&mut device).unwrap();
    assert_eq!(error_in(driver.take(1)), -libc::ESHUTDOWN);
}

#[test]
fn a_request_goes_to_the_server_of_its_node_and_fails_when_that_is_detached() {
    let (mut device, first) = attached();
    let second = attach(&device, 2);
    let header = InHeader {
        nodeid: ServerNumber(2).root_nodeid(),
        ..InHeader::default()
    };
    let mut driver = Driver::new(2);
    driver.offer(1, header.as_bytes(), 64);
    driver.run(&mut device).unwrap();
    let [mut first, mut second] = [first, second].map(|end| frames::split(end).unwrap().0);
    assert_eq!(first.receive().unwrap(), None);
    let received = InHeader::read_from_bytes(second.receive().unwrap().unwrap());
    assert_eq!(received.unwrap().nodeid, FUSE_ROOT_ID);

    device.servers.detach(ServerNumber(2));
    driver.run(&mut device).unwrap();
    assert_eq!(error_in(driver.take(1)), -libc::ESHUTDOWN);
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn malformed_chains_are_survived(first in hostile_queue(), second in hostile_queue()) {
        let (mut device, _server) = attached();
        Driver::new(2).attack(&mut device, &[first, second]);
    }
}
