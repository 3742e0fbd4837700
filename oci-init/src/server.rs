//! Listens on vsock, and dispatches the host's requests. Those about processes are served by tasks on the runtime. The
//! others block in the kernel, so each gets a thread, which takes the connection with it.

use std::convert::Infallible;
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::sync::RwLock;
use std::sync::atomic::Ordering;

use bulkhead_protocol::frame::{self, DataReader, DataWriter, MAX_DATA};
use bulkhead_protocol::step::StepMounts;
use bulkhead_protocol::warm::WarmRequest;
use bulkhead_protocol::{
    Extraction, INIT_PORT, PathStatus, Placement, Preparation, READY_PORT, Reply, Request,
};
use serde::Serialize;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockListener, VsockStream};

use crate::error::{self, Context};
use crate::{
    archive, balloon, cgroup, changes, clock, connection, copy, disks, file_ops, mounts, network,
    process, root, runtime, top, warm,
};

/// Each copy holds this for reading and `Finish` takes it for writing, so that a copy which is under way outlasts the
/// workload's exit.
static COPIES: RwLock<()> = RwLock::new(());
/// The same as [`COPIES`], for commits. `Finish` takes it only if the workload has run, because a commit may be waiting
/// for a workload that then fails to start.
static COMMITS: RwLock<()> = RwLock::new(());

/// How many connections may wait to be accepted.
const BACKLOG: i32 = 1024;

/// Tells the host that the guest has booted, and serves its requests for ever.
pub async fn serve() -> Reply<Infallible> {
    let open = || Socket::new(Domain::VSOCK, Type::STREAM, None).context("open a vsock socket");
    // `VsockListener::bind` would give a backlog of only 128.
    let listener = open()?;
    listener
        .bind(&SockAddr::vsock(VMADDR_CID_ANY, INIT_PORT))
        .and_then(|()| listener.listen(BACKLOG))
        .context("listen on vsock")?;
    let listener = VsockListener::from(OwnedFd::from(listener));
    // This may block, since there is no other task yet.
    open()?
        .connect(&SockAddr::vsock(VMADDR_CID_HOST, READY_PORT))
        .context("greet the host")?;
    loop {
        match listener.accept().await.context("accept a request") {
            Ok((host, _)) => {
                tokio::spawn(async { log_unless_disconnected(handle(host).await) });
            }
            Err(failure) => error::log(failure),
        }
    }
}

/// Logs why a request could not be served. That the host hung up is no error: it does so whenever its client leaves.
fn log_unless_disconnected(served: io::Result<()>) {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    if let Err(error) = served
        && !matches!(
            error.kind(),
            BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof
        )
    {
        error::log(format_args!("serve a request: {error}"));
    }
}

/// Reads a connection's one request, and carries it out. The request's own failure goes to the host as its reply.
async fn handle(mut host: VsockStream) -> io::Result<()> {
    match connection::read_frame(&mut host).await?.message()? {
        Request::Run(workload) => process::run(host, workload).await,
        Request::Exec(exec) => process::exec(host, *exec).await,
        Request::Signal(signal) => {
            connection::send(&mut host, &process::signal_workload(signal)).await
        }
        Request::Resize(name, size) => {
            connection::send(&mut host, &process::resize(&name, size)).await
        }
        Request::Warm(WarmRequest::PrepareCheckpoint) => {
            connection::send(&mut host, &process::prepare_checkpoint().await).await
        }
        Request::Warm(WarmRequest::Resume(limits)) => process::resume(host, limits).await,
        Request::Warm(WarmRequest::Rehearse(rehearsal)) => {
            reply_on_thread(host, || warm::rehearse(*rehearsal))
        }
        Request::Warm(WarmRequest::Refresh(preparation)) => {
            reply_on_thread(host, move || warm::refresh(&preparation))
        }
        Request::Warm(WarmRequest::BecomeTemplate) => reply_on_thread(host, warm::become_template),
        Request::Warm(WarmRequest::FinishRestore(preparation)) => {
            reply_on_thread(host, move || warm::finish_restore(&preparation))
        }
        Request::Prepare(preparation) => reply_on_thread(host, move || prepare(&preparation)),
        Request::Mount(wanted) => reply_on_thread(host, || mounts::set_up(wanted)),
        Request::FillMount(target) => reply_on_thread(host, move || mounts::fill(&target)),
        Request::SetLimits(limits) => reply_on_thread(host, move || cgroup::set_limits(&limits)),
        Request::SetFrozen(frozen) => reply_on_thread(host, move || cgroup::set_frozen(frozen)),
        Request::SetNetwork(wanted) => reply_on_thread(host, || network::configure(wanted)),
        Request::SetClock(time) => reply_on_thread(host, move || clock::set(time)),
        Request::SyncClock => on_thread(host, |host| {
            let served = clock::synchronize(host);
            // This is the one request that comes regularly, so it serves as the balloon's timer.
            balloon::attach_if_worthwhile();
            served
        }),
        Request::Usage => reply_on_thread(host, cgroup::usage),
        Request::StatPath(path) => reply_on_thread(host, move || stat_path(&path)),
        Request::Processes => on_thread(host, list_processes),
        Request::Changes => on_thread(host, list_changes),
        Request::Export => on_thread(host, export),
        Request::ReadArchive(path) => on_thread(host, move |host| read_archive(host, &path)),
        Request::WriteArchive(extraction) => {
            on_thread(host, move |host| write_archive(host, &extraction))
        }
        Request::ApplyLayer => on_thread(host, apply_layer),
        Request::Commit => on_thread(host, commit),
        Request::MakeLayer(placement) => on_thread(host, move |host| make_layer(host, &placement)),
        Request::ReadSources(patterns) => {
            on_thread(host, move |host| read_sources(host, &patterns))
        }
        Request::ReadTrees(paths) => on_thread(host, move |host| read_trees(host, &paths)),
        Request::MountForStep(wanted) => on_thread(host, move |host| mount_for_step(host, wanted)),
        Request::Finish => on_thread(host, finish),
    }
}

/// Hands the connection to `serve`, on a thread of its own.
fn on_thread(
    host: VsockStream,
    serve: impl FnOnce(&Socket) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let host = connection::into_blocking(host)?;
    runtime::spawn_thread(Box::new(move || log_unless_disconnected(serve(&host))))
}

/// Runs `work` on a thread of its own, and sends its result as the only reply.
fn reply_on_thread<T: Serialize>(
    host: VsockStream,
    work: impl FnOnce() -> Reply<T> + Send + 'static,
) -> io::Result<()> {
    on_thread(host, |host| frame::send(host, &work()))
}

/// Gives the guest the time and entropy, and mounts the container's root.
pub fn prepare(preparation: &Preparation) -> Reply<()> {
    process::HAS_RUN.store(false, Ordering::SeqCst);
    warm::refresh(preparation)?;
    root::mount(&preparation.files)
}

fn stat_path(path: &str) -> Reply<PathStatus> {
    root::in_chroot(mounts::copy_root(), || copy::status(path))
}

fn list_processes(host: &Socket) -> io::Result<()> {
    reply_then(host, || {
        for process in top::list()? {
            frame::send(host, &process)?;
        }
        Ok(())
    })
}

fn list_changes(host: &Socket) -> io::Result<()> {
    reply_then(host, || {
        changes::list(&mut |change| frame::send(host, &change))
    })
}

fn export(host: &Socket) -> io::Result<()> {
    let _copying = COPIES.read();
    reply_then(host, || {
        send_tar(host, root::OVERLAY, |sink| {
            archive::pack("/".as_ref(), "".as_ref(), sink)
        })
    })
}

fn read_archive(host: &Socket, path: &str) -> io::Result<()> {
    let _copying = COPIES.read();
    reply_twice(host, stat_path(path), || {
        send_tar(host, mounts::copy_root(), |sink| copy::pack(path, sink))
    })
}

fn write_archive(host: &Socket, extraction: &Extraction) -> io::Result<()> {
    let _copying = COPIES.read();
    let checked = root::in_chroot(mounts::copy_root(), || copy::check_destination(extraction));
    reply_twice(host, checked, || {
        root::in_chroot(mounts::copy_root(), || {
            copy::unpack(DataReader::new(host), extraction)
        })
    })
}

fn apply_layer(host: &Socket) -> io::Result<()> {
    reply_then(host, disks::apply_layer)
}

/// Waits for the host's end frame, and then sends the container's changes as a layer.
fn commit(host: &Socket) -> io::Result<()> {
    let _committing = COMMITS.read();
    reply_then(host, || {
        io::copy(&mut DataReader::new(host), &mut io::sink())?;
        disks::sync_scratch()?;
        send_tar(host, "/", |sink| changes::CONTAINER.pack(sink))
    })
}

fn make_layer(host: &Socket, placement: &Placement) -> io::Result<()> {
    reply_then(host, || {
        send_tar(host, "/", |sink| {
            file_ops::make_layer(placement, host, sink)
        })
    })
}

fn read_sources(host: &Socket, patterns: &[String]) -> io::Result<()> {
    reply_then(host, || {
        disks::with_image(|| {
            send_tar(host, disks::IMAGE_TREE, |sink| {
                file_ops::pack_sources(patterns, sink)
            })
        })
    })
}

fn read_trees(host: &Socket, paths: &[String]) -> io::Result<()> {
    reply_then(host, || {
        disks::with_image(|| {
            send_tar(host, disks::IMAGE_TREE, |sink| {
                file_ops::pack_trees(paths, sink)
            })
        })
    })
}

fn mount_for_step(host: &Socket, wanted: StepMounts) -> io::Result<()> {
    let _committing = COMMITS.read();
    frame::send(host, &Reply::Ok(()))?;
    let mounted = match mounts::step::set_up(wanted, host) {
        Ok(mounted) => mounted,
        Err(failure) => return frame::send(host, &Reply::<()>::Err(failure)),
    };
    reply_then(host, || {
        io::copy(&mut DataReader::new(host), &mut io::sink())?;
        mounted.release()
    })
}

/// Waits for the transfers that are under way and syncs the disk. The host ends the VM when it has the reply.
fn finish(host: &Socket) -> io::Result<()> {
    process::wait_for_streams();
    let _no_copies = COPIES.write();
    let _no_commits = process::HAS_RUN
        .load(Ordering::SeqCst)
        .then(|| COMMITS.write());
    frame::send(host, &disks::sync_scratch())
}

/// Sends `first` as the first reply. Unless that is a failure, runs `transfer` and sends its result as the second.
fn reply_twice<T: Serialize>(
    host: &Socket,
    first: Reply<T>,
    transfer: impl FnOnce() -> Reply<()>,
) -> io::Result<()> {
    frame::send(host, &first)?;
    if first.is_ok() {
        frame::send(host, &transfer())?;
    }
    Ok(())
}

/// Does as [`reply_twice`], for a request that has nothing to check before its transfer.
fn reply_then(host: &Socket, transfer: impl FnOnce() -> Reply<()>) -> io::Result<()> {
    reply_twice(host, Ok(()), transfer)
}

/// Runs `pack` with the directory `root` as its root, and sends what it writes to the host in data frames.
fn send_tar(
    host: &Socket,
    root: &str,
    pack: impl FnOnce(&mut dyn Write) -> Reply<()> + Send,
) -> Reply<()> {
    root::in_chroot(root, || {
        let mut sink = BufWriter::with_capacity(MAX_DATA, DataWriter(host));
        pack(&mut sink)?;
        Ok(sink.flush()?)
    })
}
