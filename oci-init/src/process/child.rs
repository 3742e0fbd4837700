//! A process that has just been started, until its streams are being relayed.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bulkhead_protocol::Process;
use rustix::process::Pid;
use tokio::sync::oneshot;

use super::endpoint::Endpoint;
use super::signal_group;

/// A process that has executed its program, with init's ends of its streams.
pub struct Child {
    /// The process's id in init's PID namespace.
    pub pid: Pid,
    /// The master side of the process's terminal, if it has one.
    pub terminal: Option<Arc<Endpoint>>,
    /// Where the process's input is written, if the host will send any.
    pub stdin: Option<Arc<Endpoint>>,
    /// Standard output and then standard error, or the terminal alone.
    pub outputs: Vec<Arc<Endpoint>>,
    /// Gives the exit code, once the process has been reaped.
    pub exit: oneshot::Receiver<u8>,
    /// Dropping this tells the thread that forked the process that the exit has been reported.
    pub _reported: oneshot::Sender<()>,
}

impl Child {
    /// Kills the process, with its process group if it still leads one.
    pub fn kill(&self) {
        // This fails only if the process has just ended by itself.
        let _ = signal_group(self.pid, libc::SIGKILL);
    }

    /// Registers init's ends of the streams with the runtime: a terminal, or the three pipes in their usual order.
    pub fn adopt_streams(&mut self, mut files: Vec<File>, process: &Process) -> io::Result<()> {
        let register = |file| Endpoint::new(file).map(Arc::new);
        let first = files.remove(0);
        if process.terminal.is_some() {
            let terminal = register(first)?;
            self.stdin = process.stdin.then(|| terminal.clone());
            self.outputs.push(terminal.clone());
            self.terminal = Some(terminal);
        } else if process.stdin {
            self.stdin = Some(register(first)?);
        }
        for file in files {
            self.outputs.push(register(file)?);
        }
        Ok(())
    }
}
