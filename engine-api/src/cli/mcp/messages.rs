//! The tools' arguments and results. Their doc comments are what the model reads.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

use super::exec::Output;
use super::sandboxes::Description;

/// How a file's bytes are written as a string.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Encoding {
    #[default]
    Utf8,
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateArguments {
    /// A container image. Leave it out for the default.
    pub image: Option<String>,
    /// A shell command to run as the main process, such as a server. The sandbox stops when it ends. Leave it out for a
    /// sandbox that waits for sandbox_exec.
    pub command: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecArguments {
    /// The sandbox's id.
    pub sandbox: String,
    /// A command for sh, of at most 100 KiB.
    pub command: String,
    /// Text for its standard input.
    pub stdin: Option<String>,
    /// When it is killed: 60 unless given, and at most 3600.
    pub timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadArguments {
    /// The sandbox's id.
    pub sandbox: String,
    /// The file, absolute or from /workspace.
    pub path: String,
    /// How many bytes to skip.
    pub offset: Option<u64>,
    /// The most bytes to read: 65536 unless given, and at most 8 MiB.
    pub length: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteArguments {
    /// The sandbox's id.
    pub sandbox: String,
    /// The file, absolute or from /workspace.
    pub path: String,
    /// All that the file is to hold, which is at most 8 MiB.
    pub content: String,
    /// Use base64 for a binary file.
    #[serde(default)]
    pub encoding: Encoding,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogsArguments {
    /// The sandbox's id.
    pub sandbox: String,
    /// How many of the last lines to return: 200 unless given.
    pub tail: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkArguments {
    /// The sandbox's id.
    pub sandbox: String,
    /// How many copies to make: 1 unless given.
    pub count: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveArguments {
    /// The sandbox's id.
    pub sandbox: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Streams {
    pub stdout: String,
    pub stderr: String,
}

#[derive(Serialize, JsonSchema)]
pub struct ExecResult {
    pub exit_code: u8,
    pub timed_out: bool,
    #[serde(flatten)]
    pub streams: Streams,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct FilePart {
    pub content: String,
    /// base64 if the bytes are not UTF-8.
    pub encoding: Encoding,
    /// The whole file's size in bytes.
    pub size: u64,
    /// The offset to read on from, if this is not the file's end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_offset: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct SandboxList {
    pub sandboxes: Vec<Description>,
}

impl From<Output> for Streams {
    fn from(output: Output) -> Self {
        Self {
            stdout: output.stdout.into_text(),
            stderr: output.stderr.into_text(),
        }
    }
}

impl FilePart {
    /// Describes `bytes`, which are from `offset` on in a file of `size` bytes.
    pub fn new(mut bytes: Vec<u8>, offset: u64, size: u64) -> Self {
        let end = |bytes: &[u8]| {
            Some(offset.saturating_add(bytes.len() as u64)).filter(|end| *end < size)
        };
        // A character that the end of this part would split is left for the next.
        if let Err(error) = str::from_utf8(&bytes)
            && error.error_len().is_none()
            && error.valid_up_to() > 0
            && end(&bytes).is_some()
        {
            bytes.truncate(error.valid_up_to());
        }
        let next_offset = end(&bytes);
        let (content, encoding) = match String::from_utf8(bytes) {
            Ok(text) => (text, Encoding::Utf8),
            Err(error) => (BASE64_STANDARD.encode(error.as_bytes()), Encoding::Base64),
        };
        Self {
            content,
            encoding,
            size,
            next_offset,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_a_text_ends_at_a_whole_character() {
        let part = FilePart::new("aé".as_bytes()[..2].to_vec(), 10, 20);
        assert_eq!((part.content.as_str(), part.next_offset), ("a", Some(11)));
        let end = FilePart::new("aé".as_bytes()[..2].to_vec(), 18, 20);
        assert_eq!((end.content.as_str(), end.next_offset), ("YcM=", None));
    }
}
