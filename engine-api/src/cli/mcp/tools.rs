//! The tools that a model can call. Their doc comments are what the model reads.

use std::future::pending;
use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::StatusCode;
use rmcp::handler::server::wrapper::{Json, Parameters};
use rmcp::model::{Implementation, ServerCapabilities, ServerConfig};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler, tool, tool_handler, tool_router};

use super::exec::{Exec, Output};
use super::messages::{
    CreateArguments, Encoding, ExecArguments, ExecResult, FilePart, ForkArguments, LogsArguments,
    ReadArguments, RemoveArguments, SandboxList, Streams, WriteArguments,
};
use super::options::WORKSPACE;
use super::sandboxes::{Description, Sandboxes, has_status};

// The tools' descriptions repeat these limits.
const MAX_OUTPUT_BYTES: usize = 32 << 10;
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
const MAX_TIMEOUT_SECONDS: u32 = 3600;
const DEFAULT_READ_BYTES: usize = 64 << 10;
const MAX_FILE_BYTES: usize = 8 << 20;
const DEFAULT_LOG_LINES: u32 = 200;
/// Linux takes no longer argument than 128 KiB.
const MAX_COMMAND_BYTES: usize = 100 << 10;

/// Prints the size of the file `$1` on standard error, and `$3` of its bytes from the one numbered `$2` on standard output.
const READ_SCRIPT: &str = r#"test -d "$1" && { echo "it is a directory" >&2; exit 1; }
wc -c <"$1" >&2 && tail -c "+$2" <"$1" | head -c "$3""#;
/// Copies standard input to the file `$1`.
const WRITE_SCRIPT: &str = r#"mkdir -p -- "$(dirname -- "$1")" && cat >"$1""#;

/// Words a failure for the model, with what to do next.
fn explain(error: anyhow::Error) -> String {
    let advice = if has_status(&error, StatusCode::NOT_FOUND) {
        ". The sandbox has expired or been removed: make a new one with sandbox_create."
    } else if has_status(&error, StatusCode::CONFLICT) {
        ". If the sandbox has stopped, sandbox_logs may say why, and sandbox_create makes a new one."
    } else if has_status(&error, StatusCode::FORBIDDEN) {
        ". Remove sandboxes that you no longer need, or tell the user."
    } else {
        ""
    };
    format!("{error:#}{advice}")
}

type Outcome<T> = Result<Json<T>, String>;

#[derive(Clone)]
pub struct Tools(Arc<Sandboxes>);

impl Tools {
    pub fn new(sandboxes: Arc<Sandboxes>) -> Self {
        Self(sandboxes)
    }

    async fn exec(
        &self,
        given: ExecArguments,
        cancelled: impl Future<Output = ()>,
    ) -> anyhow::Result<ExecResult> {
        let timeout_seconds = given.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        ensure!(
            (1..=MAX_TIMEOUT_SECONDS).contains(&timeout_seconds),
            "Give a timeout_seconds from 1 to {MAX_TIMEOUT_SECONDS}."
        );
        ensure!(
            given.command.len() <= MAX_COMMAND_BYTES,
            "The command is over {MAX_COMMAND_BYTES} bytes. Write it to a file with sandbox_write_file, and run that."
        );
        let exec = Exec {
            arguments: &["sh", "-c", &given.command],
            input: given.stdin.as_deref().unwrap_or_default().as_bytes(),
            timeout_seconds,
            limit: MAX_OUTPUT_BYTES,
        };
        let (exit, output) = exec
            .run(&self.0.client, &self.0.route(&given.sandbox)?, cancelled)
            .await?;
        Ok(ExecResult {
            exit_code: exit.exit_code,
            timed_out: exit.timed_out,
            streams: output.into(),
            note: exit.timed_out.then(|| {
                format!("It was killed after {timeout_seconds} s. Give a longer timeout_seconds, or run it in the background.")
            }),
        })
    }

    /// Runs one of our scripts, which has to succeed, as the sandbox's user. Its first argument is a path.
    async fn run_script(
        &self,
        sandbox: &str,
        script: &str,
        arguments: &[&str],
        input: &[u8],
    ) -> anyhow::Result<Output> {
        let exec = Exec {
            arguments: &[&["sh", "-c", script, "sh"], arguments].concat(),
            input,
            timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
            limit: MAX_FILE_BYTES,
        };
        let (exit, output) = exec
            .run(&self.0.client, &self.0.route(sandbox)?, pending())
            .await?;
        if exit.exit_code == 0 {
            return Ok(output);
        }
        let cause: String = match exit.timed_out {
            true => "it took too long".to_owned(),
            false => output
                .stderr
                .into_text()
                .trim()
                .chars()
                .take(MAX_OUTPUT_BYTES)
                .collect(),
        };
        anyhow::bail!(
            "{:?} cannot be used: {cause}. Look at it with sandbox_exec and ls -l. You can write in {WORKSPACE} and /tmp.",
            arguments[0]
        )
    }

    async fn read_file(&self, given: ReadArguments) -> anyhow::Result<FilePart> {
        let (offset, length) = (
            given.offset.unwrap_or(0),
            given.length.unwrap_or(DEFAULT_READ_BYTES),
        );
        ensure!(
            (1..=MAX_FILE_BYTES).contains(&length),
            "Give a length from 1 to {MAX_FILE_BYTES}, and read on with offset."
        );
        let arguments = [
            given.path.as_str(),
            &offset.saturating_add(1).to_string(),
            &length.to_string(),
        ];
        let output = self
            .run_script(&given.sandbox, READ_SCRIPT, &arguments, &[])
            .await?;
        let size = output
            .stderr
            .into_text()
            .split_whitespace()
            .next()
            .and_then(|size| size.parse().ok());
        let size = size.context("The image's wc gave no size. Read the file with sandbox_exec.")?;
        Ok(FilePart::new(output.stdout.into_bytes(), offset, size))
    }

    async fn write_file(&self, given: WriteArguments) -> anyhow::Result<String> {
        let bytes = match given.encoding {
            Encoding::Utf8 => given.content.into_bytes(),
            Encoding::Base64 => (BASE64_STANDARD
                .decode(given.content.replace(char::is_whitespace, "")))
            .context("The content is not base64. For text, leave encoding out")?,
        };
        ensure!(
            bytes.len() <= MAX_FILE_BYTES,
            "The content is over {MAX_FILE_BYTES} bytes. Write it in parts, and join them with cat."
        );
        self.run_script(&given.sandbox, WRITE_SCRIPT, &[&given.path], &bytes)
            .await?;
        Ok(format!("Wrote {} bytes to {}.", bytes.len(), given.path))
    }

    async fn logs(&self, given: LogsArguments) -> anyhow::Result<Streams> {
        let tail = given.tail.unwrap_or(DEFAULT_LOG_LINES);
        let path = format!(
            "{}/logs?stdout=1&stderr=1&tail={tail}",
            self.0.route(&given.sandbox)?
        );
        Ok(
            Output::read(self.0.client.download(&path).await?, MAX_OUTPUT_BYTES)
                .await?
                .into(),
        )
    }
}

#[tool_router]
impl Tools {
    /// Starts a new Linux sandbox, in a virtual machine of its own, and returns its id.
    #[tool]
    async fn sandbox_create(
        &self,
        Parameters(given): Parameters<CreateArguments>,
    ) -> Outcome<Description> {
        let created = self
            .0
            .create(given.image.as_deref(), given.command.as_deref())
            .await;
        created.map(Json).map_err(explain)
    }

    /// Runs a shell command in /workspace, and returns its exit code and both streams. Of a stream over 32 KiB, the start
    /// and the end are returned. To leave a server running, with its output in sandbox_logs: `server >/proc/1/fd/1 2>&1 &`.
    #[tool]
    async fn sandbox_exec(
        &self,
        Parameters(given): Parameters<ExecArguments>,
        context: RequestContext<RoleServer>,
    ) -> Outcome<ExecResult> {
        self.exec(given, context.ct.cancelled())
            .await
            .map(Json)
            .map_err(explain)
    }

    /// Reads a file, or a part of one, as text or else as base64.
    #[tool(annotations(read_only_hint = true))]
    async fn sandbox_read_file(
        &self,
        Parameters(given): Parameters<ReadArguments>,
    ) -> Outcome<FilePart> {
        self.read_file(given).await.map(Json).map_err(explain)
    }

    /// Creates or replaces a file, and any folders above it.
    #[tool]
    async fn sandbox_write_file(
        &self,
        Parameters(given): Parameters<WriteArguments>,
    ) -> Result<String, String> {
        self.write_file(given).await.map_err(explain)
    }

    /// Returns the last output of a sandbox's main process, at most 32 KiB of each stream.
    #[tool(annotations(read_only_hint = true))]
    async fn sandbox_logs(&self, Parameters(given): Parameters<LogsArguments>) -> Outcome<Streams> {
        self.logs(given).await.map(Json).map_err(explain)
    }

    /// Lists your sandboxes.
    #[tool(annotations(read_only_hint = true))]
    async fn sandbox_list(&self) -> Outcome<SandboxList> {
        self.0
            .list()
            .await
            .map(|sandboxes| Json(SandboxList { sandboxes }))
            .map_err(explain)
    }

    /// Copies a sandbox with its files and its running processes, to try several things from one state. The copies expire
    /// when it does.
    #[tool]
    async fn sandbox_fork(
        &self,
        Parameters(given): Parameters<ForkArguments>,
    ) -> Outcome<SandboxList> {
        let forks = self.0.fork(&given.sandbox, given.count.unwrap_or(1)).await;
        forks
            .map(|sandboxes| Json(SandboxList { sandboxes }))
            .map_err(explain)
    }

    /// Removes a sandbox and its files.
    #[tool]
    async fn sandbox_remove(
        &self,
        Parameters(given): Parameters<RemoveArguments>,
    ) -> Result<String, String> {
        self.0.remove(&given.sandbox).await.map_err(explain)?;
        Ok(format!("Removed {}.", given.sandbox))
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        let options = &self.0.options;
        // Both were checked at the start.
        let (destinations, secrets) = (options.destinations(), options.secret_names());
        let mut instructions = format!(
            "Run code in sandboxes. The default image is {}, and others must fit {}. ",
            options.image,
            options.allowed_images()
        );
        instructions += &match destinations.unwrap_or_default().join(", ").as_str() {
            "" => "A sandbox has no network.".to_owned(),
            list => format!("A sandbox can reach only {list}."),
        };
        for name in secrets.unwrap_or_default() {
            instructions += &format!(
                " ${name} holds a placeholder, which becomes the real secret in a header of an HTTPS request to its host."
            );
        }
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("bulkhead", env!("CARGO_PKG_VERSION")))
            .with_instructions(instructions)
    }
}
