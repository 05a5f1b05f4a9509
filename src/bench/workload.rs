//! Describes what one run measures.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::message::BODY_BYTES_MAX;

/// The kind of traffic that a run makes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Time each send until its answer
    Send,
    /// Also time each message until a waiting consumer has it
    EndToEnd,
    /// Send --backlog bytes
    Fill,
    /// Pull all that the topic holds
    Drain,
    /// Fill, then drain what was filled
    Backlog,
}

impl Mode {
    /// The value of `--mode`.
    pub fn name(self) -> String {
        self.to_possible_value().expect("no mode is hidden").get_name().into()
    }
}

/// How a run checks that the acknowledged messages were stored.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// Read every message back, and compare its id and body
    Ids,
    /// See only that the queues grew by enough: for long runs, or with retention at work
    Offsets,
}

/// All the settings of one run. `kerolox bench` builds it from flags, a file and defaults.
#[derive(Clone)]
pub struct Workload {
    /// Names the broker, or whatever else sets this run apart from others of the workload.
    pub label: Option<String>,
    /// The name of the workload's file, without its extension.
    pub name: Option<String>,
    pub mode: Mode,
    pub topic: String,
    /// The queues on each broker, if the topic has to be created.
    pub queues: u32,
    pub body_bytes: usize,
    /// Messages in one send.
    pub batch: u32,
    /// How many sends, or pulls of a drain, may wait for their answer.
    pub in_flight: usize,
    /// The connections to each broker. Consumers get as many again.
    pub connections: usize,
    /// Messages a second, in an open loop. `None` is a closed loop, which sends whenever an answer makes room.
    pub rate: Option<u64>,
    pub pull_size: u32,
    pub warm_up: Duration,
    pub duration: Duration,
    /// The bytes of bodies that a fill sends.
    pub backlog_bytes: u64,
    pub check: Check,
    /// How long the broker may be silent.
    pub timeout: Duration,
}

impl Workload {
    /// What each message adds to a batch beside its body.
    pub(super) const BATCH_ENTRY_BYTES: usize = 85;

    /// The time that is measured, counted from the start of the load. A fill or a drain has no set end.
    pub fn window(&self) -> Range<Duration> {
        match self.mode {
            Mode::Send | Mode::EndToEnd => self.warm_up..self.warm_up + self.duration,
            Mode::Fill | Mode::Drain | Mode::Backlog => Duration::ZERO..Duration::MAX,
        }
    }

    pub fn validate(&self) -> Result<()> {
        let bytes = (self.body_bytes + Workload::BATCH_ENTRY_BYTES) * self.batch as usize;
        ensure!(
            self.batch == 1 || bytes <= BODY_BYTES_MAX,
            "a batch would take {bytes} bytes, and no broker takes over 8128KiB: lower --batch or --size"
        );
        Ok(())
    }
}
