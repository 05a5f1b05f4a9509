//! Turns runs into tables, an HTML page and files of results.

mod files;
mod group;
mod hdr;
mod page;
mod tables;

pub use files::{OutputFiles, read_runs, write_page};
pub use group::{RunGroup, groups, spreads};
pub use tables::{
    FAILOVER_HEADER, LATENCY_HEADER, THROUGHPUT_HEADER, failover_rows, faults, latency_rows, throughput_row,
    warnings,
};
