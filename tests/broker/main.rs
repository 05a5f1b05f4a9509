//! Tests of the whole broker: the same engine on a simulated disk and clock, and the built binary on real ones.

mod binary;
mod disk_contract;
mod simulated;
mod support;
