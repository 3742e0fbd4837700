//! Takes the daemon's connections. A runner that has no descriptor or thread for a request refuses that request, and
//! goes on.

use std::fmt::Display;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bulkhead_protocol::{Failure, Reply, frame};

use super::server::Server;

/// How long to wait if not even a refusal is possible. No event says when a descriptor is free again.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// How long a request that will be refused has to arrive. No other is accepted meanwhile.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves each connection on a thread of its own, until the server's container has left its VM.
pub fn serve(server: &Arc<Server>) {
    let listener = &server.container.listener;
    // Closing this descriptor makes room for a connection that is to be refused.
    let mut spare = None;
    loop {
        spare = spare.or_else(|| listener.try_clone().ok());
        match listener.accept() {
            Ok((connection, _)) => serve_on_thread(connection, server.clone()),
            Err(_) if server.container.is_closed() => return,
            Err(_) if spare.take().is_some() => {
                // `accept` fails without waiting for a connection, so descriptors may be free again when one comes.
                if let Ok((connection, _)) = listener.accept() {
                    match listener.try_clone() {
                        Ok(_) => serve_on_thread(connection, server.clone()),
                        Err(error) => refuse(&connection, error),
                    }
                }
            }
            Err(error) => {
                tracing::warn!("accept a request: {error}");
                std::thread::sleep(RETRY_DELAY);
            }
        }
    }
}

fn serve_on_thread(connection: UnixStream, server: Arc<Server>) {
    // The connection follows through a channel, so that it is still here if no thread starts.
    let (sender, receiver) = mpsc::channel();
    let spawned = crate::spawn("request", move || {
        // Hanging up is how the daemon ends a stream or cancels a request.
        if let Ok(connection) = receiver.recv()
            && let Err(error) = server.handle(connection)
            && !crate::is_disconnect(&error)
        {
            tracing::warn!("serve a request: {error}");
        }
    });
    match spawned {
        // This cannot fail, since the thread waits for it.
        Ok(_) => drop(sender.send(connection)),
        Err(error) => refuse(&connection, error),
    }
}

/// Answers the request on a connection with a failure.
fn refuse(daemon: &UnixStream, cause: impl Display) {
    let message = format!("the container's runner cannot take a request now: {cause}");
    tracing::warn!("{message}");
    let answer = || -> io::Result<()> {
        daemon.set_read_timeout(Some(REFUSAL_TIMEOUT))?;
        // A request that is left unread would reset the connection, and lose the reply. Its files are discarded.
        io::Read::read_exact(&mut &*daemon, &mut [0])?;
        frame::read(daemon)?;
        frame::send(daemon, &Reply::<()>::Err(Failure::other(&message)))
    };
    // If this fails, the daemon finds the connection closed, which fails its request too.
    let _ = answer();
}
