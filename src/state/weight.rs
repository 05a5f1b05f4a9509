//! Counts the memory that a table takes, so that the coordinator can refuse requests before the table is too large.

/// The sum of the estimated sizes of a table's items, in bytes. A table removes only what it has added before.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weight(pub usize);

impl Weight {
    pub fn add(&mut self, bytes: usize) {
        self.0 += bytes;
    }

    pub fn remove(&mut self, bytes: usize) {
        self.0 = self.0.checked_sub(bytes).expect("an item's weight was added before it is removed");
    }
}
