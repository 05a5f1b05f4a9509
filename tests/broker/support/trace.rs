//! Hashes all that happens in a simulation, to show that a seed replays exactly.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

thread_local!(static TRACE: RefCell<Option<DefaultHasher>> = const { RefCell::new(None) });

/// Calls `run`, and returns a hash of all that it has passed to [`record`], in order.
pub fn hash_trace(run: impl FnOnce()) -> u64 {
    TRACE.set(Some(DefaultHasher::new()));
    run();
    TRACE.take().expect("traces do not nest").finish()
}

/// Adds an event to the trace, if one is being taken.
pub fn record(event: impl Hash) {
    TRACE.with_borrow_mut(|trace| {
        if let Some(hasher) = trace {
            event.hash(hasher);
        }
    });
}
