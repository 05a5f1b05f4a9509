//! Tests of the whole broker: the same engine on a simulated disk and clock, and the built binary on real ones.

mod binary;
mod disk_contract;
mod formats;
mod fuzzing;
mod simulated;
mod support;
