//! Readies a guest that waits for a container, or one that is saved or restored.

use bulkhead_protocol::Reply;
use bulkhead_protocol::warm::Warming;

pub fn handle(warming: Warming) -> Reply<()> {
    match warming {}
}
