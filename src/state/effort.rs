//! An estimate of processor time. A shard uses it to pause a costly read and serve others, without reading a clock.

/// The work done so far, in steps of about a fifth of a nanosecond. Whoever does work of unbounded size adds its cost
/// here, and pauses once a slice is full.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effort(usize);

impl Effort {
    /// One slice is a millisecond or two. Work pauses at the first point after that from which it can be resumed.
    pub const SLICE_STEPS: usize = 8 << 20;

    pub fn add(&mut self, steps: usize) {
        self.0 += steps;
    }

    pub fn steps(self) -> usize {
        self.0
    }

    pub fn fills_slice(self) -> bool {
        self.0 >= Effort::SLICE_STEPS
    }
}
