//! A build's reports in the classic builder's words, which clients match on.

use std::collections::VecDeque;

use bulkhead_vmm::records::Stream;
use serde_json::{Value, json};

use crate::build::{Failure, Report};
use crate::http::pull::render;
use crate::http::response::Sink;

/// How much of its latest output a quiet build keeps, to show if it fails.
const MAX_WITHHELD: usize = 4 << 20;

pub struct Transcript {
    sink: Sink,
    is_quiet: bool,
    withheld: VecDeque<String>,
    withheld_bytes: usize,
    /// For standard output and error: the start of a character that the next chunk completes.
    unfinished: [Vec<u8>; 2],
}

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
            unfinished: Default::default(),
        }
    }

    async fn line(&mut self, line: Value) {
        let line = format!("{line}\r\n");
        if !self.is_quiet {
            return self.sink.send(line).await;
        }
        self.withheld_bytes += line.len();
        self.withheld.push_back(line);
        while self.withheld_bytes > MAX_WITHHELD {
            self.withheld_bytes -= self.withheld.pop_front().unwrap_or_default().len();
        }
    }

    pub async fn tell(&mut self, report: Report) {
        let text = match report {
            Report::Pull(progress) => return self.line(render(progress)).await,
            Report::StageBuilt(id) => return self.line(json!({"aux": {"ID": id}})).await,
            Report::Built(id) if self.is_quiet => {
                return self.sink.json(&json!({"stream": format!("{id}\n")})).await;
            }
            Report::Step {
                number,
                count,
                text,
            } => {
                self.line(json!({"stream": format!("Step {number}/{count} : {text}")}))
                    .await;
                "\n".to_owned()
            }
            Report::Triggers(count) => format!(
                "# Executing {count} build trigger{}\n",
                if count == 1 { "" } else { "s" }
            ),
            Report::Cached => " ---> Using cache\n".to_owned(),
            Report::Running(id) => format!(" ---> Running in {}\n", id.short()),
            Report::Output(Stream::Stdout, chunk) => decode(&mut self.unfinished[0], &chunk),
            Report::Output(Stream::Stderr, chunk) => {
                format!("\x1b[91m{}\x1b[0m", decode(&mut self.unfinished[1], &chunk))
            }
            Report::Removed(id) => format!(" ---> Removed intermediate container {}\n", id.short()),
            Report::Reached(id) => {
                format!(" ---> {}\n", id.as_ref().map_or("", |id| id.id().short()))
            }
            Report::Warning(text) => format!("[Warning] {text}\n"),
            Report::Built(id) => format!("Successfully built {}\n", id.id().short()),
            Report::Tagged(name) => format!("Successfully tagged {}\n", name.familiar()),
        };
        self.line(json!({"stream": text})).await;
    }

    pub async fn fail(mut self, Failure { error, exit_code }: Failure) {
        let mut detail = json!({"message": error.to_string()});
        if let Some(code) = exit_code {
            detail["code"] = json!(code);
        }
        self.line(json!({"errorDetail": detail, "error": error.to_string()}))
            .await;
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
