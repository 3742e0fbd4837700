//! A client of QMP, QEMU's monitor protocol, for saving and loading a VM. Each message is a line of JSON. A guest may
//! have taken QEMU over, so its lines have a limit in length and in time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::descriptors;
use crate::machine::GUEST_TIMEOUT;

const MAX_LINE_LENGTH: u64 = 64 << 10;
/// How many events may come before the message that is waited for.
const MAX_EVENTS: usize = 1000;
/// The name under which QEMU knows its end of a migration's socket.
const STREAM_NAME: &str = "state";

/// The parts of QEMU's messages that we use.
#[derive(Deserialize)]
struct Message {
    #[serde(rename = "return")]
    result: Option<Value>,
    error: Option<Refusal>,
    event: Option<String>,
    #[serde(default)]
    data: Value,
}

#[derive(Deserialize)]
struct Refusal {
    desc: String,
}

/// Which way a migration carries the VM's state.
#[derive(Clone, Copy)]
pub enum Direction {
    Save,
    Load,
}

/// Our end of the monitor's connection.
pub struct Monitor {
    connection: BufReader<UnixStream>,
    /// Whether the negotiation that precedes all other commands is done. It waits until there is a command.
    is_negotiated: bool,
    /// The last status that an event has given of the current migration.
    migration_status: String,
}

impl Monitor {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(GUEST_TIMEOUT))?;
        Ok(Self {
            connection: BufReader::new(socket),
            is_negotiated: false,
            migration_status: String::new(),
        })
    }

    fn receive(&mut self) -> anyhow::Result<Message> {
        let mut line = String::new();
        let mut limited = (&mut self.connection).take(MAX_LINE_LENGTH);
        if limited
            .read_line(&mut line)
            .context("QEMU does not answer")?
            == 0
        {
            bail!("QEMU has ended");
        }
        let message: Message = serde_json::from_str(&line).context("read QEMU's answer")?;
        if message.event.as_deref() == Some("MIGRATION") {
            let status = message.data["status"].as_str();
            status
                .unwrap_or_default()
                .clone_into(&mut self.migration_status);
        }
        Ok(message)
    }

    /// Runs a command, and waits for its result. `arguments` is an object, or `()` for none.
    pub fn execute(&mut self, command: &str, arguments: impl Serialize) -> anyhow::Result<()> {
        if !std::mem::replace(&mut self.is_negotiated, true) {
            self.execute("qmp_capabilities", ())?;
        }
        let request = match serde_json::to_value(arguments)? {
            Value::Null => json!({"execute": command}),
            arguments => json!({"execute": command, "arguments": arguments}),
        };
        let socket = self.connection.get_mut();
        socket.write_all(request.to_string().as_bytes())?;
        for _ in 0..MAX_EVENTS {
            let message = self.receive()?;
            if let Some(Refusal { desc }) = message.error {
                bail!("QEMU refused {command}: {desc}");
            }
            if message.result.is_some() {
                return Ok(());
            }
        }
        bail!("QEMU does not answer {command}")
    }

    /// Has QEMU save or load the state of a stopped VM, except for the memory that it shares with us. Returns the
    /// socket that carries the state.
    pub fn begin_migration(&mut self, direction: Direction) -> anyhow::Result<UnixStream> {
        let on = |name| json!({"capability": name, "state": true});
        let capabilities = [on("x-ignore-shared"), on("events")];
        self.execute(
            "migrate-set-capabilities",
            json!({"capabilities": capabilities}),
        )?;

        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(GUEST_TIMEOUT))?;
        ours.set_write_timeout(Some(GUEST_TIMEOUT))?;
        // QEMU keeps a descriptor that came with white space for the next `getfd`.
        let theirs = File::from(OwnedFd::from(theirs));
        descriptors::send(self.connection.get_ref(), b' ', &[theirs])?;
        self.execute("getfd", json!({"fdname": STREAM_NAME}))?;

        self.migration_status.clear();
        let address = json!({"uri": format!("fd:{STREAM_NAME}")});
        match direction {
            Direction::Save => {
                // The default is 128 MiB a second, which is meant for a network.
                self.execute(
                    "migrate-set-parameters",
                    json!({"max-bandwidth": 1_u64 << 40}),
                )?;
                self.execute("migrate", address)?;
            }
            Direction::Load => self.execute("migrate-incoming", address)?,
        }
        Ok(ours)
    }

    /// Waits for the end of the migration, and fails unless it has worked.
    pub fn finish_migration(&mut self) -> anyhow::Result<()> {
        for _ in 0..MAX_EVENTS {
            match self.migration_status.as_str() {
                "completed" => return Ok(()),
                "failed" | "cancelled" => break,
                _ => self.receive()?,
            };
        }
        bail!("QEMU could not transfer the VM's state")
    }
}
