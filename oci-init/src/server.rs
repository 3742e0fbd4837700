//! Takes the host's requests, each on a thread of its own.

use std::convert::Infallible;
use std::io::{self, BufWriter, Write};
use std::sync::atomic::Ordering;
use std::sync::{Arc, RwLock};
use std::thread;

use bulkhead_protocol::frame::{self, DataReader, DataWriter, MAX_DATA};
use bulkhead_protocol::{INIT_PORT, Preparation, READY_PORT, Reply, Request};
use libc::{VMADDR_CID_ANY, VMADDR_CID_HOST};
use serde::Serialize;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::error::Context;
use crate::{
    archive, balloon, boot, cgroup, changes, copy, disks, mounts, network, process, root, top,
    warm, workbench,
};

/// Held shared by each copy, so that one under way outlasts the workload's exit.
static COPIES: RwLock<()> = RwLock::new(());
/// The same for commits. One may be waiting for a workload that then fails to start, and is not waited for in turn.
static COMMITS: RwLock<()> = RwLock::new(());

pub fn serve() -> Reply<Infallible> {
    let open = || Socket::new(Domain::VSOCK, Type::STREAM, None).context("open a vsock socket");
    let listener = open()?;
    listener
        .bind(&SockAddr::vsock(VMADDR_CID_ANY, INIT_PORT))
        .and_then(|()| listener.listen(1024))
        .context("listen on vsock")?;
    open()?
        .connect(&SockAddr::vsock(VMADDR_CID_HOST, READY_PORT))
        .context("greet the host")?;
    loop {
        let accepted = listener.accept().and_then(|(connection, _)| {
            thread::Builder::new().spawn(move || handle(&Arc::new(connection)))
        });
        if let Err(error) = accepted {
            eprintln!("oci-init: accept a request: {error}");
        }
    }
}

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
        Request::Warm(warming) => warm::handle(connection, warming),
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
            // This is the one request that comes regularly.
            balloon::attach_if_worthwhile();
            frame::send(host, &set)
        }
        Request::Usage => frame::send(host, &cgroup::usage()),
        Request::Processes => two_replies(host, Ok(()), |()| {
            top::list()?
                .iter()
                .try_for_each(|process| Ok(frame::send(host, process)?))
        }),
        Request::Changes => two_replies(host, Ok(()), |()| {
            changes::walk(&mut |change| frame::send(host, &change))
        }),
        Request::Export => two_replies(host, Ok(()), |()| {
            send_tar(host, root::OVERLAY, |sink| {
                archive::pack("/".as_ref(), "".as_ref(), sink)
            })
        }),
        Request::StatPath(path) => {
            frame::send(host, &root::within(mounts::view(), || copy::status(&path)))
        }
        Request::ReadArchive(path) => two_replies(
            host,
            root::within(mounts::view(), || copy::status(&path)),
            |_| send_tar(host, mounts::view(), |sink| copy::pack(&path, sink)),
        ),
        Request::WriteArchive(extraction) => {
            let checked = root::within(mounts::view(), || copy::check_destination(&extraction));
            two_replies(host, checked, |()| {
                root::within(mounts::view(), || {
                    copy::unpack(DataReader::new(host), &extraction)
                })
            })
        }
        Request::ApplyLayer => {
            two_replies(host, Ok(()), |()| disks::apply_layer(DataReader::new(host)))
        }
        Request::Commit => two_replies(host, Ok(()), |()| {
            io::copy(&mut DataReader::new(host), &mut io::sink())?;
            disks::sync_scratch()?;
            send_tar(host, "/", |sink| changes::CONTAINER.pack(sink))
        }),
        Request::MakeLayer(placement) => two_replies(host, Ok(()), |()| {
            send_tar(host, "/", |sink| {
                workbench::make_layer(&placement, host, sink)
            })
        }),
        Request::ReadSources(patterns) => two_replies(host, Ok(()), |()| {
            disks::with_image(|| {
                send_tar(host, disks::IMAGE_TREE, |sink| {
                    workbench::pack_sources(&patterns, sink)
                })
            })
        }),
        Request::Finish => {
            process::wait_for_streams();
            let _no_copies = COPIES.write();
            let _no_commits = process::HAS_RUN
                .load(Ordering::SeqCst)
                .then(|| COMMITS.write());
            let _ = disks::sync_scratch();
            frame::send(host, &Reply::Ok(()))
        }
    }
}

pub fn prepare(preparation: &Preparation) -> Reply<()> {
    process::HAS_RUN.store(false, Ordering::SeqCst);
    boot::set_clock(preparation.time)?;
    boot::add_entropy(preparation.entropy)?;
    root::mount(&preparation.files)
}

/// Sends `first` and, unless that is a failure, the result of `work`.
fn two_replies<T: Serialize>(
    host: &Socket,
    first: Reply<T>,
    work: impl FnOnce(T) -> Reply<()>,
) -> io::Result<()> {
    frame::send(host, &first)?;
    first.map_or(Ok(()), |value| frame::send(host, &work(value)))
}

fn send_tar(
    host: &Socket,
    root: &str,
    pack: impl FnOnce(&mut dyn Write) -> Reply<()> + Send,
) -> Reply<()> {
    root::within(root, || {
        let mut sink = BufWriter::with_capacity(MAX_DATA, DataWriter(host));
        pack(&mut sink)?;
        Ok(sink.flush()?)
    })
}
