//! Runs the workload, which is the container's main process, and the processes of `docker exec`, from the host's
//! request to the exit code. [`fork`] starts a process, and [`child_setup`] and [`isolation`] run in the child.

mod child_setup;
mod fork;
mod isolation;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bulkhead_protocol::{ExecRequest, Exit, Failure, Limits, ProcessName, Reply, Workload};
use tokio_vsock::VsockStream;

use self::fork::Role;
use crate::container::Container;
use crate::process::streams::{self, Streams};
use crate::{affinity, connection, lock, mounts, namespaces, runtime};

/// Serves a `Run` request, until the workload has ended.
pub async fn run(
    container: &Arc<Container>,
    host: VsockStream,
    mut workload: Box<Workload>,
) -> io::Result<()> {
    mounts::step::add_secrets(&mut workload.process.environment);
    *lock(&container.tmpfs_paths) = workload.tmpfs.iter().map(|one| one.path.clone()).collect();
    let role = Role::Workload(workload);
    supervise(container, host, ProcessName::Workload, role, None).await
}

/// Serves an `Exec` request, until its process has ended.
pub async fn exec(
    container: &Arc<Container>,
    host: VsockStream,
    request: ExecRequest,
) -> io::Result<()> {
    let role = container.processes.workload_pid().and_then(|workload| {
        Ok(Role::Exec {
            process: Box::new(request.process),
            workload,
            pidfd: namespaces::open_workload(container)?,
        })
    });
    let name = ProcessName::Exec(request.id);
    match role {
        Ok(role) => supervise(container, host, name, role, request.timeout).await,
        Err(failure) => refuse(host, failure).await,
    }
}

/// Answers a request with `failure`, and closes its connection.
async fn refuse(mut host: VsockStream, failure: Failure) -> io::Result<()> {
    connection::send(&mut host, &Reply::<()>::Err(failure)).await
}

/// Starts a process and tells `host` whether that worked. It then relays the process's streams over that connection,
/// and ends by sending its exit code.
async fn supervise(
    container: &Arc<Container>,
    host: VsockStream,
    name: ProcessName,
    role: Role,
    timeout: Option<Duration>,
) -> io::Result<()> {
    let Container {
        processes, group, ..
    } = &**container;
    let is_workload = name == ProcessName::Workload;
    let kills_before = is_workload.then(|| group.out_of_memory_kills());
    let mut child = match fork::launch(container, role).await {
        Ok(child) => child,
        Err(failure) => return refuse(host, failure).await,
    };
    // Init stays on one CPU only to make the start quick, and the start is over.
    affinity::unpin();
    let streams = Streams::new(host, &mut child, &name);
    processes.insert(name.clone(), &child, streams.clone());
    container.has_run.fetch_or(is_workload, Ordering::SeqCst);
    // The process runs on, and its output must be read, even if the host has gone.
    let _ = streams.send(&Reply::Ok(())).await;

    let exit = streams::relay(&streams, &mut child, timeout).await;
    if is_workload && let Some(network) = container.present_network() {
        // The host may end the VM once it has the exit, which would lose what closed TCP sockets have yet to send.
        network.tables.wait_until_sent().await;
    }
    let out_of_memory = kills_before.is_some_and(|before| group.out_of_memory_kills() > before);
    // The host may answer the exit with the next run, which must find the name free.
    processes.remove(&name);
    let sent = match exit {
        Ok(exit) => {
            streams
                .send(&Exit {
                    out_of_memory,
                    ..exit
                })
                .await
        }
        Err(error) => Err(error),
    };
    processes.note_exit_sent();
    streams.stop_input();
    sent
}

/// Freezes the workload, and waits until its output has been sent. Output that a snapshot held would be delivered
/// twice: by this guest, and by the restored one.
pub async fn prepare_checkpoint(container: &Arc<Container>) -> Reply<()> {
    let frozen = container.clone();
    runtime::unblock(move || frozen.group.set_frozen(true)).await?;
    container.processes.workload_streams()?.flush().await;
    Ok(())
}

/// Continues a workload that was restored from a checkpoint: applies `limits`, moves its streams to the connection
/// `host`, and thaws it.
pub async fn resume(
    container: Arc<Container>,
    host: VsockStream,
    limits: Limits,
) -> io::Result<()> {
    let limited = container.clone();
    let limited = runtime::unblock(move || limited.set_limits(&limits)).await;
    match limited.and_then(|()| container.processes.workload_streams()) {
        Ok(streams) => streams.reconnect(host).await?,
        Err(failure) => return refuse(host, failure).await,
    }
    runtime::unblock(move || container.group.set_frozen(false))
        .await
        .map_err(io::Error::other)
}
