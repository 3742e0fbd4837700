//! What `/proc/net` says of one namespace's interfaces and sockets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;

/// How long the workload's exit waits for closed sockets to send what they still hold.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const SEND_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A file in `/proc/net`. It stays about the namespace in which it was opened, whichever thread reads it.
struct Table(Mutex<File>);

impl Table {
    fn open(name: &str) -> io::Result<Self> {
        Ok(Self(
            File::open(format!("/proc/thread-self/net/{name}"))?.into(),
        ))
    }

    fn read(&self) -> String {
        let mut file = lock(&self.0);
        let mut text = String::new();
        // The kernel fails only for want of memory, and then the table counts as empty.
        let _ = file.rewind().and_then(|()| file.read_to_string(&mut text));
        text
    }
}

/// The tables of one namespace.
pub struct SocketTables {
    devices: Table,
    summary: Table,
    tcp: [Table; 2],
}

impl SocketTables {
    /// Opens those of the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            devices: Table::open("dev")?,
            summary: Table::open("sockstat")?,
            tcp: [Table::open("tcp")?, Table::open("tcp6")?],
        })
    }

    /// Returns the counters of each interface but `lo`, in the order of [`bulkhead_protocol::Usage::interfaces`].
    pub fn traffic(&self) -> BTreeMap<String, [u64; 8]> {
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
        self.devices.read().lines().filter_map(interface).collect()
    }

    /// Waits until closed TCP sockets have sent their data, or for [`SEND_TIMEOUT`]. Programs close a socket and exit, and
    /// leave the rest to the kernel, which here is about to end. No event tells when it has finished, so this polls.
    pub async fn wait_until_sent(&self) {
        let deadline = Instant::now() + SEND_TIMEOUT;
        while self.has_unsent_data() && Instant::now() < deadline {
            tokio::time::sleep(SEND_POLL_INTERVAL).await;
        }
    }

    /// Whether a TCP socket that no process has open has something in its send queue.
    fn has_unsent_data(&self) -> bool {
        if self.summary.read().contains(" orphan 0 ") {
            return false;
        }
        let is_sending = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, _, queues, _, _, _, _, inode, ..] => {
                inode == "0" && !queues.starts_with("00000000:")
            }
            _ => false,
        };
        (self.tcp.iter()).any(|table| table.read().lines().skip(1).any(is_sending))
    }
}
