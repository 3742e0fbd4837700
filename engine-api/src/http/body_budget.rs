//! Bounds the memory that the bodies of all requests take together.

use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{Error, Result};

/// The most bytes of large bodies that are held at once.
const TOTAL: usize = 128 << 20;
/// A body up to this size is not counted, so that usual requests never wait for another client's large ones.
pub const UNCOUNTED: usize = 64 << 10;
/// How long a request waits for others to finish.
const TIMEOUT: Duration = Duration::from_secs(60);

static BUDGET: Semaphore = Semaphore::const_new(TOTAL);

/// Room for one body, which is given back when this is dropped.
pub type Reservation = SemaphorePermit<'static>;

/// Waits until there is room for a body of `length` bytes.
pub async fn reserve(length: usize) -> Result<Option<Reservation>> {
    if length <= UNCOUNTED {
        return Ok(None);
    }
    let wanted = BUDGET.acquire_many(length.try_into().unwrap_or(u32::MAX));
    match tokio::time::timeout(TIMEOUT, wanted).await {
        Ok(Ok(reservation)) => Ok(Some(reservation)),
        _ => Err(Error::Unavailable(format!(
            "the requests under way are over the limit of {TOTAL} bytes for their bodies together"
        ))),
    }
}
