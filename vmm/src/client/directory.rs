//! The directory in which a runner has its socket and its log.

use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_protocol::Failure;
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::connection::Connection;
use crate::runner::protocol::{OPENING_BYTE, Request};
use crate::{descriptors, logging};

/// The name of the socket that a runner listens on.
pub const SOCKET_NAME: &str = "runner.sock";

/// A runner's directory. A socket's path may have only 107 bytes, so it is reached through an open descriptor.
#[derive(Clone)]
pub struct RunnerDirectory(Arc<File>);

impl RunnerDirectory {
    /// Opens the directory at `path`.
    pub async fn open(path: &Path) -> io::Result<Self> {
        let directory = tokio::fs::File::open(path).await?;
        Ok(Self(Arc::new(directory.into_std().await)))
    }

    fn path_of(&self, name: &str) -> PathBuf {
        Path::new(&descriptors::path(&self.0)).join(name)
    }

    /// Runs `work`, which uses the file system, off the async runtime's threads.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let directory = self.clone();
        tokio::task::spawn_blocking(move || work(&directory)).await?
    }

    /// Removes the socket and the log of an earlier runner, which may still be writing to that log for other containers.
    /// It then makes a new socket.
    fn replace_socket(&self) -> io::Result<UnixListener> {
        for name in [SOCKET_NAME, logging::FILE_NAME] {
            match fs::remove_file(self.path_of(name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                outcome => outcome?,
            }
        }
        UnixListener::bind(self.path_of(SOCKET_NAME))
    }

    /// Makes the socket and the empty log of a new runner, in place of those of an earlier one.
    pub async fn create_socket_and_log(&self) -> io::Result<(UnixListener, File)> {
        self.blocking(|directory| Ok((directory.replace_socket()?, directory.append_to_log()?)))
            .await
    }

    /// Makes the socket of a container that joins the runner in `other`, and a link to that runner's log.
    pub async fn create_socket_beside(&self, other: Self) -> io::Result<UnixListener> {
        self.blocking(move |directory| {
            let listener = directory.replace_socket()?;
            fs::hard_link(
                other.path_of(logging::FILE_NAME),
                directory.path_of(logging::FILE_NAME),
            )?;
            Ok(listener)
        })
        .await
    }

    fn append_to_log(&self) -> io::Result<File> {
        let path = self.path_of(logging::FILE_NAME);
        File::options().append(true).create(true).open(path)
    }

    /// Opens the runner's log for a file server or a binder to append to.
    pub async fn open_log(&self) -> io::Result<File> {
        self.blocking(Self::append_to_log).await
    }

    /// Moves the socket and the log to the directory at `path`, and returns that one. It blocks.
    pub fn move_files_to(&self, path: &Path) -> io::Result<Self> {
        let target = Self(Arc::new(File::open(path)?));
        for name in [logging::FILE_NAME, SOCKET_NAME] {
            fs::rename(self.path_of(name), target.path_of(name))?;
        }
        Ok(target)
    }

    /// Connects to the runner, and sends the opening byte with `files`. It does not wait for the runner to accept.
    pub async fn connect(&self, files: &[File]) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(self.path_of(SOCKET_NAME)).await?;
        let send_files = || descriptors::send(&stream, OPENING_BYTE, files);
        stream.async_io(Interest::WRITABLE, send_files).await?;
        Ok(stream)
    }

    /// Sends `request` on a new connection, without waiting for a reply.
    pub async fn send(&self, request: &Request, files: &[File]) -> io::Result<Connection> {
        let mut connection = Connection::new(self.connect(files).await?, self.clone());
        connection.writer.send(request).await?;
        Ok(connection)
    }

    /// Turns an `error` on a connection to the runner or its guest into a failure that gives the cause. When a runner
    /// or its VM ends, the cause is in the log before any connection closes.
    pub async fn explain(&self, error: io::Error) -> Failure {
        let logged = self.blocking(|directory| {
            logging::read_fatal(&File::open(directory.path_of(logging::FILE_NAME))?)
        });
        match logged.await {
            Ok(Some(cause)) => return Failure::other(cause),
            Ok(None) => {}
            Err(error) => tracing::debug!("read a runner's log: {error}"),
        }
        if error.kind() == io::ErrorKind::InvalidData {
            return Failure::other(error);
        }
        tracing::debug!("lost a connection to a runner: {error}");
        Failure::other("the VM ended unexpectedly")
    }
}
