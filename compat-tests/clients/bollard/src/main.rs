//! A bollard client for tests/test_clients.py. It pulls the image named by its argument, runs it,
//! attaches and execs, and prints the result of each step.

use std::error::Error;

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::errors::Error as DockerError;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerCreateBody, ExecConfig};
use bollard::query_parameters::{AttachContainerOptions, CreateImageOptions};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let image = std::env::args().nth(1).ok_or("name an image")?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let docker = Docker::connect_with_defaults()?.negotiate_version().await?;
        pull(&docker, &image).await?;
        run(&docker, image).await
    })
}

async fn pull(docker: &Docker, image: &str) -> Result<()> {
    let options = CreateImageOptions {
        from_image: Some(image.into()),
        ..Default::default()
    };
    let mut progress = docker.create_image(Some(options), None, None);
    let mut status = None;
    while let Some(line) = progress.try_next().await? {
        status = line.status;
    }
    println!("pull: {}", status.unwrap_or_default());
    Ok(())
}

async fn run(docker: &Docker, image: String) -> Result<()> {
    let body = ContainerCreateBody {
        image: Some(image),
        cmd: shell("echo started; tr a-z A-Z; echo ended >&2; exit 3"),
        open_stdin: Some(true),
        stdin_once: Some(true),
        ..Default::default()
    };
    let id = docker.create_container(None, body).await?.id;
    let options = AttachContainerOptions {
        stream: true,
        stdin: true,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    let mut attached = docker.attach_container(&id, Some(options)).await?;
    docker.start_container(&id, None).await?;
    exec(docker, &id).await?;

    attached.input.write_all(b"typed\n").await?;
    attached.input.shutdown().await?;
    println!("attach: {}", collect(attached.output).await?);
    match docker.wait_container(&id, None).next().await {
        // This is how bollard reports any exit code but zero.
        Some(Err(DockerError::DockerContainerWaitError { code, .. })) => println!("wait: {code}"),
        other => println!("wait: {other:?}"),
    }
    Ok(docker.remove_container(&id, None).await?)
}

async fn exec(docker: &Docker, container: &str) -> Result<()> {
    let config = ExecConfig {
        cmd: shell("rev; echo warned >&2; exit 5"),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..Default::default()
    };
    let id = docker.create_exec(container, config).await?.id;
    let StartExecResults::Attached { mut input, output } = docker.start_exec(&id, None).await?
    else {
        return Err("the exec did not attach".into());
    };
    input.write_all(b"typed\n").await?;
    input.shutdown().await?;
    let printed = collect(output).await?;
    let code = docker.inspect_exec(&id).await?.exit_code;
    println!("exec: {printed} {}", code.ok_or("the exec has no exit code")?);
    Ok(())
}

fn shell(script: &str) -> Option<Vec<String>> {
    Some(vec!["sh".into(), "-c".into(), script.into()])
}

/// Reads a stream to its end, and returns its stdout and its stderr, each in quotes.
async fn collect(
    mut output: impl Stream<Item = std::result::Result<LogOutput, DockerError>> + Unpin,
) -> Result<String> {
    let (mut stdout, mut stderr) = (String::new(), String::new());
    while let Some(frame) = output.try_next().await? {
        match frame {
            LogOutput::StdOut { .. } => stdout += &frame.to_string(),
            LogOutput::StdErr { .. } => stderr += &frame.to_string(),
            _ => return Err(format!("not a frame of stdout or stderr: {frame}").into()),
        }
    }
    Ok(format!("{stdout:?} {stderr:?}"))
}
