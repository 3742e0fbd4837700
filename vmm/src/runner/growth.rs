//! Answers a guest's requests for more memory, within what its containers' limits allow.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bulkhead_protocol::memory::{GROWTH_PORT, Grant};
use bulkhead_protocol::{Failure, Reply, frame};

use super::guest::Guest;
use crate::machine::{GUEST_TIMEOUT, SECTION_MIB};

/// Serves the guest's requests from now on.
pub fn serve(guest: &Arc<Guest>) {
    let served = guest.clone();
    guest.vsock.listen(GROWTH_PORT, move |stream| {
        let guest = served.clone();
        let answered = move || {
            if let Err(error) = answer(&guest, &stream) {
                tracing::warn!("answer a request for memory: {error}");
            }
        };
        if let Err(error) = crate::spawn("growth", answered) {
            tracing::warn!("start a thread: {error}");
        }
    });
}

fn answer(guest: &Guest, stream: &UnixStream) -> io::Result<()> {
    stream.set_read_timeout(Some(GUEST_TIMEOUT))?;
    let bytes: u64 = frame::receive(stream)?;
    let wanted = u32::try_from(bytes >> 20).unwrap_or(u32::MAX);
    let allowed = guest.update_occupancy(|slots| slots.allowed_memory_mib());
    let allowed = allowed.saturating_sub(guest.machine.boot_memory_mib());
    // Rounding up lets a limit that ends within a section be reached.
    let granted = wanted.min(allowed).checked_next_multiple_of(SECTION_MIB);
    let granted = granted.unwrap_or(u32::MAX);
    tracing::info!(
        "the guest asks for {wanted} MiB beyond what it booted with, and may have {granted}"
    );
    let reply: Reply<Grant> = guest.machine.grow(granted).map_err(Failure::other);
    frame::send(stream, &reply)
}
