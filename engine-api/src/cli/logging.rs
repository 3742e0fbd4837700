//! The daemon's log: how much it holds, and whose lines.

use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::settings::LogLevel;

/// A line's target is the path of the module that logs it, and the names of all our crates begin with this.
const OWN_TARGET_PREFIX: &str = "bulkhead";

/// Sends the log to standard error. From then on `LevelFilter::current()` is `level`, which is where runners take
/// theirs from.
pub fn init(level: LogLevel) {
    subscriber(level.into(), std::io::stderr).init();
}

/// Libraries' lines are left out at every level, because the HTTP and registry clients log URLs and tokens.
fn subscriber(
    level: LevelFilter,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    tracing_subscriber::fmt()
        .with_max_level(level)
        // On a full disk, the report that a line could not be written would go to the same log, and panic.
        .log_internal_errors(false)
        .with_writer(writer)
        .with_target(false)
        .finish()
        .with(Targets::new().with_target(OWN_TARGET_PREFIX, level))
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::ValueEnum;

    #[test]
    fn debug_shows_our_crates_and_no_library() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = subscriber(LevelFilter::DEBUG, log.reopen().unwrap());
        tracing::subscriber::with_default(subscriber, || {
            tracing::debug!("daemon");
            tracing::debug!(target: "bulkhead_vmm::client", "vmm");
            tracing::debug!(target: "oci_client::client", "token");
            tracing::warn!(target: "hyper_util::client", "url");
        });
        let text = std::fs::read_to_string(log.path()).unwrap();
        let messages: Vec<_> = text
            .lines()
            .filter_map(|line| line.split_whitespace().last())
            .collect();
        assert_eq!(messages, ["daemon", "vmm"]);
    }

    /// `LevelFilter::current()` is the hint of the installed subscriber.
    #[test]
    fn the_chosen_level_is_the_current_one() {
        for level in LogLevel::value_variants() {
            let level = LevelFilter::from(*level);
            let hint = subscriber(level, std::io::sink).max_level_hint();
            assert_eq!(hint, Some(level));
        }
    }
}
