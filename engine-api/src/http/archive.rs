//! The routes on a container's files.

use base64::prelude::{BASE64_STANDARD, Engine};
use bulkhead_protocol::{Change, ChangeKind, PathStatus};
use hyper::StatusCode;
use rustix::fs::FileType;
use serde_json::json;

use super::request::Request;
use super::response::{self, Answer};
use crate::containers::Download;
use crate::error::{Error, Result};

fn path(request: &Request) -> Result<String> {
    request
        .text("path")
        .map(str::to_owned)
        .ok_or_else(|| Error::invalid("bad parameter: path cannot be empty"))
}

/// Go's `os.FileMode`, which has the file type and the special bits in other places than `st_mode`.
fn go_mode(mode: u32) -> u32 {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => 1 << 31,
        FileType::Symlink => 1 << 27,
        FileType::BlockDevice => 1 << 26,
        FileType::CharacterDevice => 1 << 26 | 1 << 21,
        FileType::Fifo => 1 << 25,
        FileType::Socket => 1 << 24,
        FileType::RegularFile | FileType::Unknown => 0,
    };
    let special = [(0o4000, 1 << 23), (0o2000, 1 << 22), (0o1000, 1 << 20)];
    special
        .iter()
        .filter(|(unix, _)| mode & unix != 0)
        .fold(kind | mode & 0o777, |all, (_, go)| all | go)
}

fn with_status(answer: Answer, status: &PathStatus) -> Answer {
    let modified =
        jiff::Timestamp::new(status.modified.0, status.modified.1.try_into().unwrap_or(0))
            .unwrap_or_default();
    let status = json!({
        "name": status.name,
        "size": status.size,
        "mode": go_mode(status.mode),
        "mtime": modified.to_string(),
        "linkTarget": status.link_target.as_deref().unwrap_or_default(),
    });
    answer.with_header(
        "x-docker-container-path-stat",
        &BASE64_STANDARD.encode(status.to_string()),
    )
}

fn tar(mut download: Download) -> Answer {
    response::streamed("application/x-tar", async move |sink| {
        while let Some(chunk) = download.next().await? {
            sink.send(chunk).await;
        }
        Ok(())
    })
}

pub async fn stat(request: Request) -> Result<Answer> {
    Ok(with_status(
        response::empty(StatusCode::OK),
        &request.container()?.stat_path(&path(&request)?).await?,
    ))
}

pub async fn read(request: Request) -> Result<Answer> {
    let (status, download) = request.container()?.read_archive(&path(&request)?).await?;
    Ok(with_status(tar(download), &status))
}

pub async fn write(request: Request) -> Result<Answer> {
    let (allow_type_change, as_user) = (
        !request.flag("noOverwriteDirNonDir"),
        request.flag("copyUIDGID"),
    );
    request
        .container()?
        .write_archive(&path(&request)?, allow_type_change, as_user, request.body)
        .await?;
    Ok(response::empty(StatusCode::OK))
}

pub async fn export(request: Request) -> Result<Answer> {
    request.container()?.export().await.map(tar)
}

pub async fn changes(request: Request) -> Result<Answer> {
    let render = |Change { path, kind, .. }| {
        let kind = match kind {
            ChangeKind::Modified => 0,
            ChangeKind::Added => 1,
            ChangeKind::Deleted => 2,
        };
        json!({"Path": path, "Kind": kind})
    };
    Ok(response::json(
        &request
            .container()?
            .changes()
            .await?
            .into_iter()
            .map(render)
            .collect(),
    ))
}
