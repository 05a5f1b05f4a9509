//! The bound on sends in flight, in count and in bytes.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::client::{Error, Result};

/// Grants permits in the order in which they were asked for, so a large send is not starved by small ones.
pub struct Permits {
    sends: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
    bytes_max: usize,
    wait_max: Duration,
}

/// Room for one send and its bytes. Dropping it is the only way to release the room, so that happens exactly once.
#[must_use]
pub struct Permit {
    _send: OwnedSemaphorePermit,
    _bytes: OwnedSemaphorePermit,
}

impl Permits {
    pub fn new(sends_max: usize, bytes_max: usize, wait_max: Duration) -> Permits {
        let pool = |size: usize| Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS)));
        Permits { sends: pool(sends_max), bytes: pool(bytes_max), bytes_max, wait_max }
    }

    /// Takes nothing if it fails or is cancelled.
    pub async fn acquire(&self, bytes: usize) -> Result<Permit> {
        let bytes_max = self.bytes_max;
        let bytes = match u32::try_from(bytes) {
            Ok(fitting) if bytes <= bytes_max => fitting,
            _ => {
                return Err(Error::Invalid(format!(
                    "a send of {bytes} bytes is over the {bytes_max} allowed in flight"
                )));
            }
        };
        let both = async {
            let send = self.sends.clone().acquire_owned().await.expect("it is never closed");
            let bytes = self.bytes.clone().acquire_many_owned(bytes).await.expect("it is never closed");
            Permit { _send: send, _bytes: bytes }
        };
        // Tokio makes a busy task yield even when there is room, which a timeout of zero would take for a lack of it.
        timeout(self.wait_max, tokio::task::coop::unconstrained(both)).await.map_err(|_| Error::PermitTimeout)
    }

    /// The sends and the bytes that could start now.
    #[cfg(test)]
    pub fn free(&self) -> (usize, usize) {
        (self.sends.available_permits(), self.bytes.available_permits())
    }
}
