//! Each test confines a thread just as the product confines a process, and tries things on files of its own making.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use super::*;

#[derive(Clone, Copy, Debug)]
enum Jail {
    Runner,
    Gateway,
    Emulator,
    FileServer,
    Binder,
}

const JAILS: [Jail; 5] = [
    Jail::Runner,
    Jail::Gateway,
    Jail::Emulator,
    Jail::FileServer,
    Jail::Binder,
];

fn inside<T: Send>(jail: Jail, attempt: impl FnOnce() -> T + Send) -> T {
    let kernel = tempfile::tempfile().unwrap();
    let confined = || {
        match jail {
            Jail::Runner => confine_runner(Network::None).unwrap(),
            Jail::Gateway => confine_runner(Network::Outbound).unwrap(),
            Jail::FileServer => confine_file_server(&[]).unwrap(),
            Jail::Binder => confine_binder().unwrap(),
            Jail::Emulator => confine_emulator("/usr/bin/cat".as_ref(), Some(&kernel)).unwrap(),
        }
        attempt()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

/// The attempt fails in every jail, and works outside, which shows that the jail is what stopped it.
fn assert_forbidden<T>(attempt: impl Fn() -> io::Result<T> + Sync) {
    for jail in JAILS {
        assert!(
            inside(jail, || attempt().is_err()),
            "allowed in the {jail:?} jail"
        );
    }
    attempt().unwrap();
}

#[test]
fn another_containers_disk_cannot_be_read_written_or_changed() {
    let data_root = tempfile::tempdir().unwrap();
    let disk = data_root.path().join("disk");
    fs::write(&disk, "secret").unwrap();
    assert_forbidden(|| fs::read(&disk));
    assert_forbidden(|| fs::write(&disk, "mine"));
    assert_forbidden(|| fs::set_permissions(&disk, Permissions::from_mode(0o666)));
    assert_forbidden(|| fs::remove_file(&disk));
}

#[test]
fn the_home_directory_cannot_be_read() {
    let home = std::env::home_dir().unwrap();
    assert_forbidden(|| File::open(&home));
    assert_forbidden(|| File::open("Cargo.toml"));
}

#[test]
fn no_unix_socket_can_be_dialled() {
    let directory = tempfile::tempdir().unwrap();
    let api = directory.path().join("api.sock");
    let _listener = UnixListener::bind(&api).unwrap();
    assert_forbidden(|| UnixStream::connect(&api));
    assert_forbidden(UnixDatagram::pair);
}

#[test]
fn only_a_binder_can_open_a_port() {
    let opens = |jail| inside(jail, || TcpListener::bind("127.0.0.1:0").is_ok());
    assert_eq!(JAILS.map(opens), [false, false, false, false, true]);
}

#[test]
fn no_program_can_be_run() {
    assert_forbidden(|| Command::new("/usr/bin/true").status());
    for jail in JAILS {
        // Were this to work, the test process would end with a failure.
        let error = inside(jail, || Command::new("/usr/bin/false").exec());
        assert!(
            matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EACCES)),
            "{error}"
        );
    }
}

#[test]
fn no_other_process_can_be_signalled() {
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let pid = rustix::process::Pid::from_child(&child);
    assert_forbidden(|| {
        Ok(rustix::process::pidfd_open(
            pid,
            rustix::process::PidfdFlags::empty(),
        )?)
    });
    assert_forbidden(|| {
        Ok(rustix::process::kill_process(
            pid,
            rustix::process::Signal::KILL,
        )?)
    });
    child.wait().unwrap();
}

#[test]
fn what_was_handed_over_stays_usable() {
    let mut file = File::open("/dev/zero").unwrap();
    assert_eq!(inside(Jail::Runner, || file.read(&mut [1; 4]).unwrap()), 4);
}

#[test]
fn only_a_gateway_can_dial_an_ip_address() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let dials = |jail| inside(jail, || std::net::TcpStream::connect(address).is_ok());
    assert_eq!(JAILS.map(dials), [false, true, false, false, false]);
}

#[test]
fn a_socket_of_a_pair_cannot_be_aimed_at_the_api() {
    let directory = tempfile::tempdir().unwrap();
    let api = directory.path().join("api.sock");
    let _listener = UnixListener::bind(&api).unwrap();
    let address = rustix::net::SocketAddrUnix::new(&api).unwrap();
    let redial = || {
        let (orphan, _) = UnixStream::pair().unwrap();
        rustix::net::connect(orphan, &address)
    };
    assert_eq!(
        inside(Jail::Gateway, redial),
        Err(rustix::io::Errno::ISCONN)
    );
}

#[test]
fn a_file_server_writes_only_in_its_writable_shares_and_sets_no_setuid_bit() {
    let top = tempfile::tempdir().unwrap();
    let [work, fixed] = ["work", "fixed"].map(|name| {
        fs::create_dir(top.path().join(name)).unwrap();
        File::open(top.path().join(name)).unwrap()
    });
    let shares = [(&work, false), (&fixed, true)]
        .map(|(root, is_read_only)| SharedPath { root, is_read_only });
    let confined = || {
        confine_file_server(&shares).unwrap();
        assert!(
            File::create(top.path().join("fixed/new")).is_err()
                && File::create(top.path().join("new")).is_err()
        );
        let file = File::create(top.path().join("work/new")).unwrap();
        file.set_permissions(Permissions::from_mode(0o755)).unwrap();
        assert!(
            file.set_permissions(Permissions::from_mode(0o4755))
                .is_err()
        );
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
}
