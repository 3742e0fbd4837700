//! Why a VM ended, and the guest's serial console, whose last lines usually explain that.
//!
//! Both engines write the console here. The guest chooses its every byte, so only a bounded, printable tail is kept.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, OnceLock};

use crate::lock;
use crate::logging::printable;

/// How much of the console's end is kept. It holds a kernel panic with its backtrace.
const TAIL_BYTES: usize = 4096;
/// The length at which a line is cut off for the log.
const MAX_LINE_BYTES: usize = 512;
/// How each line that init writes to its standard error starts.
const INIT_PREFIX: &str = "oci-init: ";
/// What separates a cause from the console's tail in a message.
const TAIL_INTRODUCTION: &str = "; the console ended with:\n";
/// How Linux's last line ends when it shuts down. With no ACPI to power it off, it then halts for ever.
const SHUTDOWN_MESSAGES: [&[u8]; 3] = [b"System halted\r", b"halted instead\r", b"Power down\r"];

/// Why a VM ended. Any thread that finds that it cannot go on reports here, and the first report counts.
#[derive(Default)]
pub struct Termination {
    reason: OnceLock<String>,
    console: Mutex<ConsoleHistory>,
}

#[derive(Default)]
struct ConsoleHistory {
    /// The last [`TAIL_BYTES`] of output.
    tail: VecDeque<u8>,
    /// The start of the line that is being written.
    line: Vec<u8>,
    /// Init's latest line. If init dies, this says why, and the kernel's panic may push it out of the tail.
    last_init_line: String,
}

impl Termination {
    /// Records that the VM has ended or must end. The runner then stops it.
    pub fn report(&self, reason: impl Into<String>) {
        self.reason.get_or_init(|| reason.into());
    }

    /// Waits for a report, and returns its [`explanation`](Self::explanation).
    pub fn wait(&self) -> String {
        with_console_tail(self.reason.wait(), &self.console_tail())
    }

    /// Returns the reason and the console's last lines, once there is a report.
    pub fn explanation(&self) -> Option<String> {
        Some(with_console_tail(self.reason.get()?, &self.console_tail()))
    }

    /// Returns the console's last lines, as text that is safe to show on a terminal.
    pub fn console_tail(&self) -> String {
        let mut console = lock(&self.console);
        let tail = printable(&String::from_utf8_lossy(console.tail.make_contiguous()));
        if tail.contains(&console.last_init_line) {
            tail.trim().to_owned()
        } else {
            format!("{}\n...\n{}", console.last_init_line, tail.trim())
        }
    }
}

/// Adds the console's `tail` to the `cause` of a failure, unless it is empty or the cause already has one.
pub fn with_console_tail(cause: &str, tail: &str) -> String {
    if tail.is_empty() || cause.contains(TAIL_INTRODUCTION) {
        return cause.to_owned();
    }
    format!("{cause}{TAIL_INTRODUCTION}{tail}")
}

impl ConsoleHistory {
    fn push(&mut self, byte: u8) {
        if self.tail.len() == TAIL_BYTES {
            self.tail.pop_front();
        }
        self.tail.push_back(byte);
        if byte == b'\n' {
            self.log_line();
        } else if self.line.len() < MAX_LINE_BYTES {
            self.line.push(byte);
        }
    }

    fn log_line(&mut self) {
        let line = printable(&String::from_utf8_lossy(&self.line));
        self.line.clear();
        if line.starts_with(INIT_PREFIX) {
            tracing::warn!("{line}");
            self.last_init_line = line;
        } else if !line.is_empty() {
            tracing::debug!("{line}");
        }
    }

    fn ends_with(&self, text: &[u8]) -> bool {
        let start = self.tail.len().saturating_sub(text.len());
        self.tail.range(start..).eq(text)
    }
}

/// The host's end of the guest's serial port. It keeps the tail, logs each line, and recognises a shutdown.
pub struct Console(pub Arc<Termination>);

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut history = lock(&self.0.console);
        for &byte in bytes {
            history.push(byte);
            if byte == b'\r' && SHUTDOWN_MESSAGES.iter().any(|text| history.ends_with(text)) {
                self.0.report("the guest shut down");
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_output(text: &str) -> Arc<Termination> {
        let mut console = Console(Arc::default());
        console.write_all(text.as_bytes()).unwrap();
        console.0
    }

    #[test]
    fn the_first_reason_comes_with_a_printable_tail() {
        let termination = after_output("Kernel \x1b[31mpanic\x07\r\n");
        assert_eq!(termination.explanation(), None);
        termination.report("first");
        termination.report("second");
        assert_eq!(
            termination.wait(),
            "first; the console ended with:\nKernel [31mpanic"
        );
    }

    #[test]
    fn the_last_line_of_init_outlasts_a_long_backtrace() {
        let backtrace = " do_exit+0x10/0x20\r\n".repeat(1000);
        let termination = after_output(&format!("oci-init: mount /proc: no\r\n{backtrace}"));
        let tail = termination.console_tail();
        assert!(tail.starts_with("oci-init: mount /proc: no\n...\n"));
        assert!(tail.len() <= TAIL_BYTES + MAX_LINE_BYTES);
    }

    #[test]
    fn a_halt_ends_the_vm() {
        let termination = after_output("[ 1.0] reboot: System halted\r\n");
        let explanation = termination.explanation().unwrap();
        assert!(explanation.starts_with("the guest shut down"));
    }
}
