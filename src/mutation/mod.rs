//! Switches with which a test disables one safety guard, to show that its checker notices the loss.
//!
//! They exist only with the `testing` feature. In any other build `is_disabled!` is the constant `false`.

/// Whether the test on this thread has disabled a guard.
macro_rules! is_disabled {
    ($guard:ident) => {{
        #[cfg(feature = "testing")]
        let is_disabled = $crate::mutation::switches::Guard::$guard.is_disabled();
        #[cfg(not(feature = "testing"))]
        let is_disabled = false;
        is_disabled
    }};
}

#[cfg(feature = "testing")]
pub mod switches;
