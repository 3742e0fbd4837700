//! Listens on vsock, and dispatches the host's requests. Those about processes are served by tasks on the runtime. The
//! others block in the kernel, so each gets a thread, which takes the connection with it.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bulkhead_protocol::warm::WarmRequest;
use bulkhead_protocol::{READY_PORT, Reply, Request, Slot, Usage, frame};
use serde::Serialize;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio_vsock::{VMADDR_CID_ANY, VsockListener, VsockStream};

use crate::container::Container;
use crate::error::{self, Context};
use crate::{
    balloon, cgroup, clock, connection, launch, memory, mounts, prepare, root, runtime, transfers,
    warm,
};

/// How many connections may wait to be accepted.
const BACKLOG: i32 = 1024;

/// Tells the host that the guest has booted, and serves its requests for ever. Those about the whole guest come to the
/// `first` slot's port, which therefore stays open when its container has left.
pub async fn serve(first: Arc<Container>) -> Reply<Infallible> {
    memory::set_up()?;
    let listener = listen(Slot::FIRST)?;
    // This may block, since no other task has work yet.
    connection::dial(READY_PORT)?;
    Ok(accept(listener, first).await)
}

fn listen(slot: Slot) -> Reply<VsockListener> {
    // `VsockListener::bind` would give a backlog of only 128.
    let listener = Socket::new(Domain::VSOCK, Type::STREAM, None).context("open a vsock socket")?;
    listener
        .bind(&SockAddr::vsock(VMADDR_CID_ANY, slot.init_port()))
        .and_then(|()| listener.listen(BACKLOG))
        .context("listen on vsock")?;
    Ok(VsockListener::from(OwnedFd::from(listener)))
}

async fn accept(listener: VsockListener, container: Arc<Container>) -> Infallible {
    loop {
        match listener.accept().await.context("accept a request") {
            Ok((host, _)) => {
                let request = RequestFor {
                    container: container.clone(),
                    host,
                };
                tokio::spawn(async { log_unless_disconnected(request.handle().await) });
            }
            Err(failure) => error::log(failure),
        }
    }
}

fn open_slot(slot: Slot) -> Reply<()> {
    let listener = listen(slot)?;
    let container = Container::new(slot, None)?;
    let served = accept(listener, container.clone());
    container.spawn(async { match served.await {} });
    Ok(())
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

/// A connection from the host, and the container whose port it came to.
struct RequestFor {
    container: Arc<Container>,
    host: VsockStream,
}

impl RequestFor {
    /// Reads the connection's one request, and carries it out. The request's own failure goes to the host as its reply.
    async fn handle(mut self) -> io::Result<()> {
        let Self { container, host } = &mut self;
        match connection::read_frame(host).await?.message()? {
            Request::Run(workload) => launch::run(&self.container, self.host, workload).await,
            Request::Exec(exec) => launch::exec(&self.container, self.host, *exec).await,
            Request::Signal(signal) => {
                connection::send(host, &container.processes.signal_workload(signal)).await
            }
            Request::SignalExec(id, signal) => {
                connection::send(host, &container.processes.signal_exec(id, signal)).await
            }
            Request::Resize(name, size) => {
                connection::send(host, &container.processes.resize(&name, size)).await
            }
            Request::Warm(request) => self.handle_warm(request).await,
            Request::Prepare(preparation) => {
                self.reply(move |own| prepare::mount_root(own, &preparation))
            }
            Request::Mount(wanted) => self.reply(|own| mounts::set_up(own, wanted)),
            Request::PrepareWorkspace(wanted) => {
                self.reply(move |own| root::prepare_workspace(own, &wanted))
            }
            Request::FillMount(target) => self.reply(move |own| mounts::fill(own, &target)),
            Request::SetLimits(limits) => self.reply(move |own| own.set_limits(&limits)),
            Request::SetFrozen(frozen) => self.reply(move |own| own.group.set_frozen(frozen)),
            Request::SetNetwork(wanted) => {
                self.reply(move |own| prepare::set_network(own, &wanted))
            }
            Request::SetClock(time) => self.reply(move |_| clock::set(time)),
            Request::SyncClock => self.on_thread(|_, host| {
                let served = clock::synchronize(host);
                // This is the one request that comes regularly, so it serves as the balloon's timer.
                balloon::attach_if_worthwhile();
                served
            }),
            Request::Usage => self.reply(|own| usage(own)),
            Request::StatPath(path) => self.reply(move |own| transfers::stat_path(own, &path)),
            Request::Processes => self.on_thread(|own, host| transfers::list_processes(own, host)),
            Request::Changes => self.on_thread(|own, host| transfers::list_changes(own, host)),
            Request::Export => self.on_thread(|own, host| transfers::export(own, host)),
            Request::ReadArchive(path) => {
                self.on_thread(move |own, host| transfers::read_archive(own, host, &path))
            }
            Request::WriteArchive(extraction) => {
                self.on_thread(move |own, host| transfers::write_archive(own, host, &extraction))
            }
            Request::ApplyLayer => self.on_thread(|_, host| transfers::apply_layer(host)),
            Request::Commit => self.on_thread(|own, host| transfers::commit(own, host)),
            Request::MakeLayer(placement) => {
                self.on_thread(move |_, host| transfers::make_layer(host, &placement))
            }
            Request::ReadSources(patterns) => {
                self.on_thread(move |_, host| transfers::read_sources(host, &patterns))
            }
            Request::ReadTrees(paths) => {
                self.on_thread(move |_, host| transfers::read_trees(host, &paths))
            }
            Request::MountForStep(wanted) => {
                self.on_thread(move |own, host| transfers::mount_for_step(own, host, wanted))
            }
            Request::AddEmulator(emulator) => {
                self.on_thread(move |_, host| transfers::add_emulator(host, &emulator))
            }
            Request::Finish => self.on_thread(|own, host| transfers::finish(own, host)),
            Request::OpenSlot(slot) => self.reply(move |_| open_slot(slot)),
            Request::Release => self.reply(|own| own.release()),
        }
    }

    async fn handle_warm(mut self, request: WarmRequest) -> io::Result<()> {
        match request {
            WarmRequest::PrepareCheckpoint => {
                let prepared = launch::prepare_checkpoint(&self.container).await;
                connection::send(&mut self.host, &prepared).await
            }
            WarmRequest::Resume(limits) => launch::resume(self.container, self.host, limits).await,
            WarmRequest::Rehearse(rehearsal) => self.reply(|own| warm::rehearse(own, *rehearsal)),
            WarmRequest::Refresh(preparation) => {
                self.reply(move |_| prepare::refresh(&preparation))
            }
            WarmRequest::SyncDisk => self.reply(|own| own.sync_disk()),
            WarmRequest::SyncMappings => self.reply(|own| mounts::sync_mappings(own)),
            WarmRequest::SetAllFrozen(frozen) => {
                self.reply(move |_| cgroup::set_all_frozen(frozen))
            }
            WarmRequest::BecomeTemplate => self.reply(|_| warm::become_template()),
            WarmRequest::FinishRestore(preparation) => {
                self.reply(move |own| warm::finish_restore(own, &preparation))
            }
        }
    }

    /// Hands the connection to `serve`, on a thread of its own.
    fn on_thread(
        self,
        serve: impl FnOnce(&Arc<Container>, &Socket) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (container, host) = (self.container, connection::into_blocking(self.host)?);
        runtime::spawn_thread(Box::new(move || {
            log_unless_disconnected(serve(&container, &host));
        }))
    }

    /// Runs `work` on a thread of its own, and sends its result as the only reply.
    fn reply<T: Serialize>(
        self,
        work: impl FnOnce(&Arc<Container>) -> Reply<T> + Send + 'static,
    ) -> io::Result<()> {
        self.on_thread(|container, host| frame::send(host, &work(container)))
    }
}

fn usage(container: &Container) -> Reply<Usage> {
    // As on Docker, a container that has joined another's network has no counters for it.
    let own = container
        .present_network()
        .filter(|network| network.slot == container.slot);
    Ok(Usage {
        interfaces: own
            .map(|network| network.tables.traffic())
            .unwrap_or_default(),
        ..container.group.usage()?
    })
}
