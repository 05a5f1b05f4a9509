//! Makes the ids of a simulation repeatable.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

thread_local! {
    static IDS: RefCell<Weak<SeededIds>> = const { RefCell::new(Weak::new()) };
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
