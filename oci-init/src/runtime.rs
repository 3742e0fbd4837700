//! Init's async runtime, and the way off it for work that blocks.
//!
//! The main thread runs every task that waits for the host or for a process: the listener, each process's streams and
//! the relayed sockets. Work that can block in the kernel, such as a mount or an archive, gets a thread for as long as
//! it takes.
//!
//! Those threads are not tokio's blocking pool. A pooled thread would keep the CPU affinity that it was born with, and
//! the pool panics when it cannot start a thread, which in PID 1 ends the guest.

use std::{io, thread};

use bulkhead_protocol::{Failure, Reply};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::error::Context;

/// Runs `future` to its end on a new runtime, which uses the calling thread alone.
pub fn block_on<T>(future: impl Future<Output = Reply<T>>) -> Reply<T> {
    let runtime = Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .build();
    runtime.context("start the runtime")?.block_on(future)
}

/// Starts `work` on a new thread, from which it can spawn tasks on the caller's runtime.
pub fn spawn_thread(work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    let runtime = Handle::current();
    thread::Builder::new().spawn(move || {
        let _entered = runtime.enter();
        work();
    })?;
    Ok(())
}

/// Runs `work` on a new thread, and blocks until its result. Whatever root or namespace it enters ends with that thread.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Reply<T> + Send) -> Reply<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new()
            .spawn_scoped(scope, work)
            .context("start a thread")?;
        worker
            .join()
            .map_err(|_| Failure::other("a thread panicked"))?
    })
}

/// Runs `work` on a new thread, and waits for its result.
pub async fn unblock(work: impl FnOnce() -> Reply<()> + Send + 'static) -> Reply<()> {
    let (sender, result) = oneshot::channel();
    // The send fails only if nobody waits for the result any more.
    spawn_thread(Box::new(move || drop(sender.send(work())))).context("start a thread")?;
    result.await.map_err(Failure::other)?
}
