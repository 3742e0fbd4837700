//! The routes on a container's files: `docker cp`, `docker export` and `docker diff`.

use base64::prelude::{BASE64_STANDARD, Engine};
use bollard_stubs::models::{ChangeType, FilesystemChange};
use bulkhead_protocol::{Change, ChangeKind, PathStatus};
use hyper::StatusCode;
use rustix::fs::{FileType, Mode};
use serde::Serialize;

use super::request::Request;
use super::response::{self, Answer, TAR};
use crate::containers::{Container, Download, WriteOptions};
use crate::error::{Error, Result};

/// The bits of Go's `fs.FileMode`, which has the file type and the special bits in other places than `st_mode` has.
mod go_mode {
    pub const DIR: u32 = 1 << 31;
    pub const SYMLINK: u32 = 1 << 27;
    pub const DEVICE: u32 = 1 << 26;
    pub const NAMED_PIPE: u32 = 1 << 25;
    pub const SOCKET: u32 = 1 << 24;
    pub const SETUID: u32 = 1 << 23;
    pub const SETGID: u32 = 1 << 22;
    pub const CHAR_DEVICE: u32 = 1 << 21;
    pub const STICKY: u32 = 1 << 20;
    pub const PERM: u32 = 0o777;
}

/// What the header `X-Docker-Container-Path-Stat` says of a file, as JSON in base64.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PathStat<'a> {
    name: &'a str,
    size: u64,
    mode: u32,
    mtime: String,
    link_target: &'a str,
}

fn path(request: &Request) -> Result<String> {
    request
        .param("path")
        .map(str::to_owned)
        .ok_or_else(|| Error::invalid("bad parameter: path cannot be empty"))
}

/// Gives a guest's "not found" Docker's wording, which has the container's `name` as the client gave it.
fn name_missing(name: &str, container: &Container, path: &str) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::NotFound(_) if !container.is_removed() => Error::NotFound(format!(
            "Could not find the file {path} in container {name}"
        )),
        other => other,
    }
}

fn to_go_mode(st_mode: u32) -> u32 {
    let file_type = match FileType::from_raw_mode(st_mode) {
        FileType::Directory => go_mode::DIR,
        FileType::Symlink => go_mode::SYMLINK,
        FileType::BlockDevice => go_mode::DEVICE,
        FileType::CharacterDevice => go_mode::DEVICE | go_mode::CHAR_DEVICE,
        FileType::Fifo => go_mode::NAMED_PIPE,
        FileType::Socket => go_mode::SOCKET,
        FileType::RegularFile | FileType::Unknown => 0,
    };
    let mut mode = file_type | (st_mode & go_mode::PERM);
    for (unix_bit, go_bit) in [
        (Mode::SUID, go_mode::SETUID),
        (Mode::SGID, go_mode::SETGID),
        (Mode::SVTX, go_mode::STICKY),
    ] {
        if st_mode & unix_bit.bits() != 0 {
            mode |= go_bit;
        }
    }
    mode
}

fn with_path_stat(answer: Answer, status: &PathStatus) -> Answer {
    let (seconds, nanoseconds) = status.modified;
    let modified = jiff::Timestamp::new(seconds, nanoseconds.try_into().unwrap_or(0));
    let stat = PathStat {
        name: &status.name,
        size: status.size,
        mode: to_go_mode(status.mode),
        mtime: modified.unwrap_or_default().to_string(),
        link_target: status.link_target.as_deref().unwrap_or_default(),
    };
    let encoded = BASE64_STANDARD.encode(response::encode(&stat));
    answer.with_header("x-docker-container-path-stat", &encoded)
}

fn tar(mut download: Download) -> Answer {
    response::streamed(TAR, async move |sink| {
        while let Some(chunk) = download.next().await? {
            sink.send(chunk).await;
        }
        Ok(())
    })
}

/// Handles `HEAD /containers/{name}/archive`, which describes one file in a header.
pub async fn stat(request: Request) -> Result<Answer> {
    let (container, path) = (request.container()?, path(&request)?);
    let status =
        container
            .stat_path(&path)
            .await
            .map_err(name_missing(&request.name, &container, &path))?;
    Ok(with_path_stat(response::empty(StatusCode::OK), &status))
}

/// Handles `GET /containers/{name}/archive`, which copies files out as a tar.
pub async fn read(request: Request) -> Result<Answer> {
    let (container, path) = (request.container()?, path(&request)?);
    let (status, download) = container.read_archive(&path).await.map_err(name_missing(
        &request.name,
        &container,
        &path,
    ))?;
    Ok(with_path_stat(tar(download), &status))
}

/// Handles `PUT /containers/{name}/archive`, which unpacks the body in a directory.
pub async fn write(request: Request) -> Result<Answer> {
    let options = WriteOptions {
        allow_type_change: !request.flag("noOverwriteDirNonDir"),
        owned_by_user: request.flag("copyUIDGID"),
    };
    let (container, path) = (request.container()?, path(&request)?);
    let written = container.write_archive(&path, options, request.body).await;
    written.map_err(name_missing(&request.name, &container, &path))?;
    Ok(response::empty(StatusCode::OK))
}

/// Handles `GET /containers/{name}/export`, which copies the whole root out as a tar.
pub async fn export(request: Request) -> Result<Answer> {
    request.container()?.export().await.map(tar)
}

/// Handles `GET /containers/{name}/changes`, which lists the paths that differ from the image.
pub async fn changes(request: Request) -> Result<Answer> {
    let render = |Change { path, kind, .. }| FilesystemChange {
        path,
        kind: match kind {
            ChangeKind::Modified => ChangeType::_0,
            ChangeKind::Added => ChangeType::_1,
            ChangeKind::Deleted => ChangeType::_2,
        },
    };
    let changes = request.container()?.changes().await?;
    Ok(response::json(
        &changes.into_iter().map(render).collect::<Vec<_>>(),
    ))
}
