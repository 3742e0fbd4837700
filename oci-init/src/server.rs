//! Listens on vsock, and handles each of the host's requests on a thread of its own.

use std::convert::Infallible;
use std::io::{self, BufWriter, Write};
use std::sync::atomic::Ordering;
use std::sync::{Arc, RwLock};
use std::thread;

use bulkhead_protocol::frame::{self, DataReader, DataWriter, MAX_DATA};
use bulkhead_protocol::{
    Extraction, INIT_PORT, PathStatus, Preparation, READY_PORT, Reply, Request,
};
use libc::{VMADDR_CID_ANY, VMADDR_CID_HOST};
use serde::Serialize;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::error::{self, Context};
use crate::{
    archive, balloon, boot, cgroup, changes, copy, disks, file_ops, mounts, network, process, root,
    top, warm,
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
pub fn serve() -> Reply<Infallible> {
    let open = || Socket::new(Domain::VSOCK, Type::STREAM, None).context("open a vsock socket");
    let listener = open()?;
    listener
        .bind(&SockAddr::vsock(VMADDR_CID_ANY, INIT_PORT))
        .and_then(|()| listener.listen(BACKLOG))
        .context("listen on vsock")?;
    open()?
        .connect(&SockAddr::vsock(VMADDR_CID_HOST, READY_PORT))
        .context("greet the host")?;
    loop {
        let accepted = listener.accept().and_then(|(connection, _)| {
            thread::Builder::new()
                .spawn(move || log_unless_disconnected(handle(&Arc::new(connection))))
        });
        error::log_if_failed(accepted.context("accept a request"));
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
fn handle(connection: &Arc<Socket>) -> io::Result<()> {
    let host = &**connection;
    let request = frame::receive(host)?;
    let is_copy = matches!(
        request,
        Request::Export | Request::ReadArchive(_) | Request::WriteArchive(_)
    );
    let _copying = is_copy.then(|| COPIES.read());
    let _committing = matches!(request, Request::Commit).then(|| COMMITS.read());
    match request {
        Request::Warm(request) => warm::handle(connection, request),
        Request::Prepare(preparation) => frame::send(host, &prepare(&preparation)),
        Request::Mount(wanted) => frame::send(host, &mounts::set_up(wanted)),
        Request::FillMount(target) => frame::send(host, &mounts::fill(&target)),
        Request::Run(workload) => process::run(connection, workload),
        Request::Exec(exec) => process::exec(connection, *exec),
        Request::Signal(signal) => frame::send(host, &process::signal_workload(signal)),
        Request::Resize(name, size) => frame::send(host, &process::resize(&name, size)),
        Request::SetLimits(limits) => frame::send(host, &cgroup::set_limits(&limits)),
        Request::SetFrozen(frozen) => frame::send(host, &cgroup::set_frozen(frozen)),
        Request::SetNetwork(wanted) => frame::send(host, &network::configure(wanted)),
        Request::SetClock(time) => {
            let set = boot::set_clock(time);
            // This is the one request that comes regularly, so it serves as the balloon's timer.
            balloon::attach_if_worthwhile();
            frame::send(host, &set)
        }
        Request::Usage => frame::send(host, &cgroup::usage()),
        Request::Processes => reply_then(host, || {
            for process in top::list()? {
                frame::send(host, &process)?;
            }
            Ok(())
        }),
        Request::Changes => reply_then(host, || {
            changes::list(&mut |change| frame::send(host, &change))
        }),
        Request::Export => reply_then(host, || {
            send_tar(host, root::OVERLAY, |sink| {
                archive::pack("/".as_ref(), "".as_ref(), sink)
            })
        }),
        Request::StatPath(path) => frame::send(host, &stat_path(&path)),
        Request::ReadArchive(path) => reply_twice(host, stat_path(&path), || {
            send_tar(host, mounts::copy_root(), |sink| copy::pack(&path, sink))
        }),
        Request::WriteArchive(extraction) => write_archive(host, &extraction),
        Request::ApplyLayer => reply_then(host, || disks::apply_layer(DataReader::new(host))),
        Request::Commit => reply_then(host, || commit(host)),
        Request::MakeLayer(placement) => reply_then(host, || {
            send_tar(host, "/", |sink| {
                file_ops::make_layer(&placement, host, sink)
            })
        }),
        Request::ReadSources(patterns) => reply_then(host, || {
            disks::with_image(|| {
                send_tar(host, disks::IMAGE_TREE, |sink| {
                    file_ops::pack_sources(&patterns, sink)
                })
            })
        }),
        Request::Finish => finish(host),
    }
}

/// Gives the guest the time and entropy, and mounts the container's root.
pub fn prepare(preparation: &Preparation) -> Reply<()> {
    process::HAS_RUN.store(false, Ordering::SeqCst);
    boot::set_clock(preparation.time)?;
    boot::add_entropy(preparation.entropy)?;
    root::mount(&preparation.files)
}

fn stat_path(path: &str) -> Reply<PathStatus> {
    root::in_chroot(mounts::copy_root(), || copy::status(path))
}

fn write_archive(host: &Socket, extraction: &Extraction) -> io::Result<()> {
    let checked = root::in_chroot(mounts::copy_root(), || copy::check_destination(extraction));
    reply_twice(host, checked, || {
        root::in_chroot(mounts::copy_root(), || {
            copy::unpack(DataReader::new(host), extraction)
        })
    })
}

/// Waits for the host's end frame, and then sends the container's changes as a layer.
fn commit(host: &Socket) -> Reply<()> {
    io::copy(&mut DataReader::new(host), &mut io::sink())?;
    disks::sync_scratch()?;
    send_tar(host, "/", |sink| changes::CONTAINER.pack(sink))
}

/// Waits for the transfers that are under way and syncs the disk. The host ends the VM when it has the reply.
fn finish(host: &Socket) -> io::Result<()> {
    process::wait_for_streams();
    let _no_copies = COPIES.write();
    let _no_commits = process::HAS_RUN
        .load(Ordering::SeqCst)
        .then(|| COMMITS.write());
    error::log_if_failed(disks::sync_scratch());
    frame::send(host, &Reply::Ok(()))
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
