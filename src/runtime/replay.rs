//! Makes a simulation repeatable, and shows that it is. Both apply only to the simulation's own thread.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::{Rc, Weak};

thread_local! {
    static IDS: RefCell<Weak<SeededIds>> = const { RefCell::new(Weak::new()) };
    static TRACE: RefCell<Option<DefaultHasher>> = const { RefCell::new(None) };
}

/// While one of these exists, the ids that would be random on its thread come from a seed.
pub struct SeededIds(RefCell<fastrand::Rng>);

impl SeededIds {
    /// If this thread has a source already, `seed` is ignored and that source is shared, so that the nodes of one
    /// simulation never draw the same id.
    pub fn share(seed: u64) -> Rc<SeededIds> {
        let new = || Rc::new(SeededIds(fastrand::Rng::with_seed(seed).into()));
        let ids = IDS.with_borrow(Weak::upgrade).unwrap_or_else(new);
        IDS.set(Rc::downgrade(&ids));
        ids
    }

    /// `None` outside a simulation.
    pub fn draw() -> Option<u64> {
        Some(IDS.with_borrow(Weak::upgrade)?.0.borrow_mut().u64(..))
    }
}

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
