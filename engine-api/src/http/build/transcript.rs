//! Turns a build's reports into the lines that Docker's classic builder prints. Clients match on their wording.

use std::collections::VecDeque;

use bollard_stubs::models::ImageId;
use bulkhead_vmm::records::Stream;

use crate::build::{BuildError, Report};
use crate::error::Error;
use crate::http::progress::Line;
use crate::http::pull::render;
use crate::http::response::Sink;

/// How much of its latest output a quiet build keeps, to show if it fails.
const MAX_WITHHELD: usize = 4 << 20;
const ANSI_BRIGHT_RED: &str = "\x1b[91m";
const ANSI_RESET: &str = "\x1b[0m";

/// Writes one build's output to its client.
pub struct Transcript {
    sink: Sink,
    /// Whether the client asked for nothing but the image's id.
    is_quiet: bool,
    /// The latest lines of a quiet build.
    withheld: VecDeque<String>,
    withheld_bytes: usize,
    /// The first bytes of a character on standard output that the next chunk completes.
    unfinished_stdout: Vec<u8>,
    /// The same for standard error.
    unfinished_stderr: Vec<u8>,
}

/// Decodes the `unfinished` bytes and `chunk` as UTF-8. A character that is cut off at the end is left in `unfinished`.
fn decode(unfinished: &mut Vec<u8>, chunk: &[u8]) -> String {
    let mut bytes = [&std::mem::take(unfinished), chunk].concat();
    let tail = bytes
        .utf8_chunks()
        .last()
        .map_or(&[][..], |last| last.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
        *unfinished = bytes.split_off(bytes.len() - tail.len());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Transcript {
    pub fn new(sink: Sink, is_quiet: bool) -> Self {
        Self {
            sink,
            is_quiet,
            withheld: VecDeque::new(),
            withheld_bytes: 0,
            unfinished_stdout: Vec::new(),
            unfinished_stderr: Vec::new(),
        }
    }

    /// Sends a line, or withholds it if the build is quiet.
    async fn write(&mut self, line: Line) {
        let line = line.encode();
        if !self.is_quiet {
            return self.sink.send(line).await;
        }
        self.withheld_bytes += line.len();
        self.withheld.push_back(line);
        while self.withheld_bytes > MAX_WITHHELD {
            self.withheld_bytes -= self.withheld.pop_front().unwrap_or_default().len();
        }
    }

    /// Writes the lines for one report.
    pub async fn report(&mut self, report: Report) {
        let text = match report {
            Report::Pull(progress) => return self.write(render(progress)).await,
            Report::StageBuilt(id) => {
                let aux = ImageId {
                    id: Some(id.to_string()),
                };
                return self.write(Line::Built { aux }).await;
            }
            Report::Built(id) if self.is_quiet => {
                let stream = format!("{id}\n");
                return self.sink.json(&Line::Stream { stream }).await;
            }
            Report::Step {
                stage: _,
                number,
                count,
                text,
            } => {
                // As on Docker, the end of this line is a message of its own.
                let stream = format!("Step {number}/{count} : {text}");
                self.write(Line::Stream { stream }).await;
                "\n".to_owned()
            }
            // Only BuildKit builds have tasks.
            Report::Task(_) | Report::Transferred { .. } | Report::Done(_) | Report::Failed(_) => {
                return;
            }
            Report::Triggers(count) => format!(
                "# Executing {count} build trigger{}\n",
                if count == 1 { "" } else { "s" }
            ),
            Report::Cached => " ---> Using cache\n".to_owned(),
            Report::Running(id) => format!(" ---> Running in {}\n", id.short()),
            Report::Output(Stream::Stdout, chunk) => decode(&mut self.unfinished_stdout, &chunk),
            Report::Output(Stream::Stderr, chunk) => {
                format!(
                    "{ANSI_BRIGHT_RED}{}{ANSI_RESET}",
                    decode(&mut self.unfinished_stderr, &chunk)
                )
            }
            Report::Removed(id) => format!(" ---> Removed intermediate container {}\n", id.short()),
            Report::Reached(id) => {
                format!(" ---> {}\n", id.as_ref().map_or("", |id| id.id().short()))
            }
            Report::Warning(text) => format!("[Warning] {text}\n"),
            Report::Built(id) => format!("Successfully built {}\n", id.id().short()),
            Report::Tagged(name) => format!("Successfully tagged {}\n", name.familiar()),
        };
        self.write(Line::Stream { stream: text }).await;
    }

    /// Ends the output with the build's error, after all that a quiet build had withheld.
    pub async fn fail(mut self, failure: BuildError) {
        let BuildError {
            mut error,
            exit_code,
            location,
        } = failure;
        if let Some(location) = location {
            error = Error::Invalid(format!(
                "{error} (Dockerfile line {})",
                location.lines.start()
            ));
        }
        self.write(Line::error(&error, exit_code)).await;
        for line in self.withheld {
            self.sink.send(line).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_survives_being_cut_anywhere(text in "[aé€😀]{0,8}", size in 1..6_usize) {
            let mut unfinished = Vec::new();
            let joined: String = text.as_bytes().chunks(size).map(|chunk| decode(&mut unfinished, chunk)).collect();
            prop_assert_eq!(joined, text);
        }
    }
}
