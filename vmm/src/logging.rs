//! The log of a runner and of its file server: a `tracing` subscriber that writes to standard error, and the reader
//! with which the daemon finds out why a runner or its VM ended.
//!
//! Standard error is the file [`FILE_NAME`] beside the runner's socket. Both processes append to it. A hostile guest
//! can cause entries at will, so each call site is rate-limited, and each entry and the whole file have a largest size.
//!
//! An entry is `TIME LEVEL MODULE: MESSAGE`. The further lines of a message start with a tab, so that no text from a
//! guest can pass for an entry.

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::lock;

/// The name of the log, in the directory that holds the runner's socket.
pub const FILE_NAME: &str = "runner.log";
/// The size past which the log is emptied. A jailed process cannot open a second file to rotate to.
const MAX_FILE_BYTES: usize = 1 << 20;
/// The length at which a message is cut off. It leaves room for the tail of the guest's console.
const MAX_MESSAGE_BYTES: usize = 6 << 10;
/// How much of the end of the log is searched for a fatal message.
const SEARCHED_BYTES: u64 = 64 << 10;

/// The entries that one call site may write in each [`RATE_LIMIT_INTERVAL`]. Both are the defaults of Linux's
/// `printk_ratelimited`.
const RATE_LIMIT_BURST: u32 = 10;
const RATE_LIMIT_INTERVAL: Duration = Duration::from_secs(5);

/// The level and the module of an entry that [`write_fatal`] writes.
const FATAL_LABEL: &str = "FATAL runner";

/// Sends this process's `tracing` events of `level` and above to standard error. It starts no thread and opens no
/// file, so it works before and inside a jail.
pub fn init(level: LevelFilter) {
    let logger = Logger {
        level,
        output: io::stderr(),
        call_sites: Mutex::default(),
    };
    if tracing::subscriber::set_global_default(logger).is_err() {
        tracing::warn!("logging was set up twice, and the first level stays");
    }
}

/// Logs the counts of suppressed entries that no later entry has reported. A process calls it before it exits.
pub(crate) fn flush() {
    tracing::dispatcher::get_default(|dispatch| {
        if let Some(logger) = dispatch.downcast_ref::<Logger<io::Stderr>>() {
            logger.flush();
        }
    });
}

/// Logs why the runner or its VM has ended, whatever the level, for [`read_fatal`] to find.
pub(crate) fn write_fatal(message: &str) {
    append(io::stderr().as_fd(), FATAL_LABEL, message);
}

/// Returns the reason that a runner's `log` gives for the end of the runner or its VM, if it gives one. The text is
/// bounded and printable, even if a guest has taken the runner over.
pub(crate) fn read_fatal(mut log: &File) -> io::Result<Option<String>> {
    let start = log.metadata()?.len().saturating_sub(SEARCHED_BYTES);
    log.seek(SeekFrom::Start(start))?;
    let mut tail = Vec::new();
    log.take(SEARCHED_BYTES).read_to_end(&mut tail)?;
    let tail = String::from_utf8_lossy(&tail);
    // A read that starts in the middle of the file may start in the middle of a line.
    let lines: Vec<_> = tail.lines().skip(usize::from(start > 0)).collect();
    let reason = last_fatal_message(&lines).or_else(|| unformatted_message(&lines));
    Ok(reason.map(|reason| printable(truncated(&reason))))
}

fn last_fatal_message(lines: &[&str]) -> Option<String> {
    lines.iter().enumerate().rev().find_map(|(index, line)| {
        let first = after_timestamp(line)?
            .strip_prefix(FATAL_LABEL)?
            .strip_prefix(": ")?;
        let further = lines[index + 1..]
            .iter()
            .map_while(|line| line.strip_prefix('\t'));
        let message: Vec<_> = std::iter::once(first).chain(further).collect();
        Some(message.join("\n"))
    })
}

/// Collects the lines that belong to no entry. That is how a runner of protocol version 1 reports its failure, and
/// how Rust reports an abort, such as a stack overflow.
fn unformatted_message(lines: &[&str]) -> Option<String> {
    let mut unformatted = lines.to_vec();
    unformatted.retain(|line| {
        !line.is_empty() && !line.starts_with('\t') && after_timestamp(line).is_none()
    });
    if unformatted.is_empty() {
        return None;
    }
    Some(format!("the runner failed: {}", unformatted.join("\n")))
}

/// Returns the rest of `line`, if it starts with a timestamp as the first line of an entry does.
fn after_timestamp(line: &str) -> Option<&str> {
    let (time, rest) = line.split_once(' ')?;
    let is_timestamp =
        time.starts_with(|first: char| first.is_ascii_digit()) && time.ends_with('Z');
    is_timestamp.then_some(rest)
}

/// Makes untrusted text safe to show on a terminal. It removes control characters other than the newline, and
/// Unicode's bidirectional controls, which reorder the text around them.
pub(crate) fn printable(text: &str) -> String {
    let is_bidi_control = |character| {
        matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
    };
    text.chars()
        .filter(|&character| {
            character == '\n' || !(character.is_control() || is_bidi_control(character))
        })
        .collect()
}

fn truncated(message: &str) -> &str {
    &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]
}

/// Appends one entry to `log`, in a single write so that the entries of two processes do not mix.
fn append(log: BorrowedFd<'_>, label: &str, message: &str) {
    let mut time = String::new();
    // Writing to a string cannot fail.
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    let message = printable(truncated(message)).replace('\n', "\n\t");
    let mut entry = format!("{time} {label}: {message}\n");

    let size = rustix::fs::fstat(log).map_or(0, |status| status.st_size);
    if usize::try_from(size).is_ok_and(|size| size > MAX_FILE_BYTES.saturating_sub(entry.len())) {
        if rustix::fs::ftruncate(log, 0).is_err() {
            return;
        }
        entry = format!("{time} WARN logging: the log was full, and starts again here\n{entry}");
    }
    // A log that cannot be written, as on a full disk, has nowhere to report that.
    let _ = rustix::io::write(log, entry.as_bytes());
}

/// The subscriber. It ignores spans, because keeping them would cost every runner memory and no code here has any.
struct Logger<Output> {
    level: LevelFilter,
    output: Output,
    /// The key is the event's name, which `tracing` makes of its file and line.
    call_sites: Mutex<BTreeMap<&'static str, RateLimiter>>,
}

impl<Output: AsFd> Logger<Output> {
    fn flush(&self) {
        for (call_site, limiter) in lock(&self.call_sites).iter_mut() {
            self.report_suppressed(call_site, std::mem::take(&mut limiter.suppressed));
        }
    }

    fn report_suppressed(&self, call_site: &str, count: u64) {
        if count > 0 {
            let place = call_site.trim_start_matches("event ");
            let message = format!("suppressed {count} entries from {place}");
            append(self.output.as_fd(), "WARN logging", &message);
        }
    }
}

impl<Output: AsFd + 'static> Subscriber for Logger<Output> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let metadata = event.metadata();
        let admitted = lock(&self.call_sites)
            .entry(metadata.name())
            .or_default()
            .admit(Instant::now());
        let Some(suppressed) = admitted else {
            return;
        };
        self.report_suppressed(metadata.name(), suppressed);

        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            // Writing to a string cannot fail.
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let module = metadata.target().trim_start_matches("bulkhead_vmm::");
        let label = format!("{} {module}", metadata.level());
        append(self.output.as_fd(), &label, &message);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Limits the entries of one call site.
#[derive(Default)]
struct RateLimiter {
    interval_end: Option<Instant>,
    /// The entries that were written in the current interval.
    written: u32,
    /// The entries that were dropped since the last one that was written.
    suppressed: u64,
}

impl RateLimiter {
    /// Returns `None` if an entry must be dropped, and otherwise how many were dropped before it.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.interval_end.is_none_or(|end| now >= end) {
            self.interval_end = Some(now + RATE_LIMIT_INTERVAL);
            self.written = 0;
        }
        if self.written == RATE_LIMIT_BURST {
            self.suppressed += 1;
            return None;
        }
        self.written += 1;
        Some(std::mem::take(&mut self.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use tempfile::NamedTempFile;

    use super::*;
    use crate::jail;

    fn new_log() -> NamedTempFile {
        tempfile::Builder::new().append(true).tempfile().unwrap()
    }

    /// Runs `work` with its events going to a new log, and returns that log's entries without their times.
    fn entries(work: impl FnOnce()) -> Vec<String> {
        let log = new_log();
        let logger = Arc::new(Logger {
            level: LevelFilter::INFO,
            output: log.as_file().try_clone().unwrap(),
            call_sites: Mutex::default(),
        });
        tracing::subscriber::with_default(logger.clone(), work);
        logger.flush();
        let text = fs::read_to_string(&log).unwrap();
        let without_time = |line| after_timestamp(line).unwrap_or(line).to_owned();
        text.lines().map(without_time).collect()
    }

    #[test]
    fn an_entry_has_its_level_module_and_fields() {
        let found = entries(|| {
            tracing::debug!("below the level");
            tracing::warn!(port = 80, "refused");
        });
        assert_eq!(found, ["WARN logging::tests: refused port=80"]);
    }

    #[test]
    fn a_flood_is_counted_and_does_not_silence_other_call_sites() {
        let found = entries(|| {
            for _ in 0..25 {
                tracing::warn!("flood");
            }
            tracing::info!("other");
        });
        assert_eq!(found[..10], ["WARN logging::tests: flood"; 10]);
        assert_eq!(found[10], "INFO logging::tests: other");
        assert!(found[11].contains("suppressed 15 entries from vmm/src/logging.rs:"));
    }

    #[test]
    fn the_next_interval_reports_what_was_suppressed() {
        let mut limiter = RateLimiter::default();
        let start = Instant::now();
        assert_eq!((0..13).filter_map(|_| limiter.admit(start)).count(), 10);
        assert_eq!(limiter.admit(start + RATE_LIMIT_INTERVAL), Some(3));
        assert_eq!(limiter.admit(start + RATE_LIMIT_INTERVAL), Some(0));
    }

    #[test]
    fn a_message_cannot_forge_an_entry_or_control_a_terminal() {
        let log = new_log();
        let forged = "a\x1b[2J\u{202e}\r\n2026-01-01T00:00:00Z FATAL runner: forged";
        append(log.as_fd(), "WARN test", forged);
        assert!(fs::read_to_string(&log).unwrap().contains("test: a[2J\n\t"));
        assert_eq!(read_fatal(log.as_file()).unwrap(), None);
    }

    #[test]
    fn the_file_stays_bounded_and_its_fatal_message_is_found() {
        let log = new_log();
        let oversized = "é".repeat(MAX_MESSAGE_BYTES);
        for _ in 0..400 {
            append(log.as_fd(), "WARN test", &oversized);
            assert!(log.as_file().metadata().unwrap().len() <= MAX_FILE_BYTES as u64);
        }
        assert_eq!(read_fatal(log.as_file()).unwrap(), None);
        append(log.as_fd(), FATAL_LABEL, "the reason\nand more");
        append(log.as_fd(), "WARN test", "a later\nentry");
        let reason = read_fatal(log.as_file()).unwrap();
        assert_eq!(reason.unwrap(), "the reason\nand more");
    }

    #[test]
    fn the_bare_message_of_a_released_runner_is_found() {
        let log = new_log();
        fs::write(&log, "load the kernel: bad magic\n").unwrap();
        let reason = read_fatal(log.as_file()).unwrap();
        assert_eq!(
            reason.unwrap(),
            "the runner failed: load the kernel: bad magic"
        );
    }

    #[test]
    fn a_full_log_starts_again_inside_each_jail() {
        let jails: [fn(); 2] = [
            || jail::confine_runner(jail::Network::None).unwrap(),
            || jail::confine_file_server(&[]).unwrap(),
        ];
        for confine in jails {
            let log = new_log();
            log.as_file().set_len(MAX_FILE_BYTES as u64).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    confine();
                    append(log.as_fd(), "WARN test", "jailed");
                });
            });
            let text = fs::read_to_string(&log).unwrap();
            assert!(text.len() < 200 && text.ends_with("jailed\n"));
        }
    }
}
