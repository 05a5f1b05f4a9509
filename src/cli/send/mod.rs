//! `kerolox send`: sends one message, or one for each line of its input.
//!
//! `input` reads lines into batches, `pipeline` keeps the batches in flight, and `report` records what became of each
//! line.

mod input;
mod json_line;
mod outgoing;
mod pipeline;
mod report;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use indicatif::ProgressBar;
use input::{Batch, Format, LineRules};
use outgoing::{Due, Metadata, Outgoing};
use pipeline::Pipeline;
use report::Report;
use serde_json::json;

use super::help::examples;
use super::interrupt::Interrupt;
use super::{Common, print, progress};
use crate::client::messages::{self, Receipt};
use crate::client::{Cluster, Queue};
use crate::words::time;

/// The arguments of `kerolox send`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("One message", "kerolox send orders '{\"id\":1042}' --tag paid --key order-1042 --property region=eu"),
    ("In half an hour", "kerolox send reminders 'call back' --delay 30m"),
    ("Each line of a file, in order", "kerolox send orders --file orders.txt --quiet"),
    ("Copy a topic", "kerolox consume orders --to-end --json | kerolox send archive --format jsonl --quiet"),
]))]
pub struct SendCommand {
    topic: String,
    /// The message [default: each line of --file, or of standard input, that is not blank]
    #[arg(conflicts_with_all = ["file", "format"])]
    body: Option<String>,
    /// Read the lines from this file; - is standard input
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// What a line holds
    #[arg(long, value_enum, default_value = "lines")]
    format: Format,
    /// A tag for consumers to filter by
    #[arg(long)]
    tag: Option<String>,
    /// A key to find the message by; may be repeated
    #[arg(long)]
    key: Vec<String>,
    /// A property for consumers to read or filter by; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = property)]
    property: Vec<(String, String)>,
    /// Deliver after this long, such as 30s or 2h
    #[arg(long, value_name = "TIME", value_parser = time::duration_ms)]
    delay: Option<i64>,
    /// Deliver at this time, such as 2026-01-31T12:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = time::instant_ms, conflicts_with = "delay")]
    deliver_at: Option<i64>,
    /// The queue, counted over all brokers [default: one at random, for all the lines, which keeps their order]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    /// Print only the total, and no receipt for each message
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    common: Common,
}

impl SendCommand {
    pub async fn run(self) -> Result<()> {
        let metadata = Metadata {
            tag: self.tag.clone(),
            keys: self.key.clone(),
            properties: self.property.iter().cloned().collect(),
            due: self.delay.map(Due::AfterMs).or(self.deliver_at.map(Due::AtMs)),
        };
        // This also finds a fault in the flags before a line can be blamed for it.
        let single =
            Outgoing::new(&self.topic, self.body.clone().unwrap_or_default().into_bytes(), &metadata)?;
        let source = if self.body.is_none() { Some(self.open()?) } else { None };
        let cluster = self.common.cluster()?;
        let queues = cluster.checked_send_queues(&self.topic).await?;
        let index = self.queue.unwrap_or_else(|| fastrand::usize(..queues.len()));
        let queue = queues
            .get(index)
            .with_context(|| format!("topic {} has queues 0 to {}", self.topic, queues.len() - 1))?;
        let sent = match source {
            Some(source) => self.send_lines(&cluster, queue, source, metadata).await?,
            None => {
                let batch = Batch { messages: vec![(None, single)], ..Batch::default() };
                self.print_receipts(queue, &batch, &batch.send(&cluster, queue).await?)?;
                1
            }
        };
        if sent == 0 {
            eprintln!("Warning: the input is empty, so nothing was sent.");
        }
        if !self.quiet {
            Ok(())
        } else if self.common.json {
            print::json(&json!({ "topic": self.topic, "sent": sent }))
        } else {
            print::line(format!("Sent {} to {}.", print::count(sent, "message"), self.topic))
        }
    }

    fn open(&self) -> Result<File> {
        match self.file.as_ref().filter(|path| path.as_os_str() != "-") {
            Some(path) if path.is_dir() => bail!("{} is a directory: give --file a file", path.display()),
            Some(path) => File::open(path).with_context(|| format!("cannot read {}", path.display())),
            None => Ok(io::stdin().as_fd().try_clone_to_owned()?.into()),
        }
    }

    /// Returns how many messages were sent. After a failure no further batch starts, but those in flight are awaited.
    async fn send_lines(
        &self,
        cluster: &Cluster,
        queue: &Queue,
        source: File,
        metadata: Metadata,
    ) -> Result<u64> {
        let size = source.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        let bar = if source.is_terminal() {
            eprintln!("Each line is sent as a message. End with Ctrl-D.");
            ProgressBar::hidden()
        } else if self.quiet {
            progress::bytes(size)
        } else {
            progress::unless_printing(|| progress::bytes(size))
        };
        let mut pipeline = Pipeline::new(cluster, queue, messages::keeps_order(cluster, queue).await?);
        let body_bytes_max = messages::body_bytes_max(cluster, queue).await?;
        let mut interrupt = Interrupt::watch()?;
        let rules = LineRules { format: self.format, topic: self.topic.clone(), metadata, body_bytes_max };
        let mut batches = input::read(source, rules);
        let mut report = Report::default();
        let mut has_more = true;
        loop {
            let is_reading = has_more && !report.has_failed();
            tokio::select! {
                biased;
                () = interrupt.wait(), if is_reading => report.stop(anyhow::anyhow!("interrupted")),
                (batch, outcome) = pipeline.next(), if !pipeline.is_empty() => {
                    bar.set_position(batch.input_bytes);
                    if let Ok(receipt) = &outcome
                        && let Err(error) = self.print_receipts(queue, &batch, receipt)
                    {
                        report.stop(error);
                    }
                    report.add(&batch, outcome.err());
                }
                batch = batches.recv(), if is_reading && pipeline.has_room() => match batch {
                    Some(Ok(batch)) => pipeline.push(batch),
                    Some(Err(error)) => report.stop(error),
                    None => has_more = false,
                },
                else => return report.finish(!has_more),
            }
        }
    }

    fn print_receipts(&self, queue: &Queue, batch: &Batch, receipt: &Receipt) -> Result<()> {
        if self.quiet {
            return Ok(());
        }
        let mut out = String::new();
        let topic = &queue.topic;
        for (index, (line, Outgoing { id, is_delayed, .. })) in batch.messages.iter().enumerate() {
            // A delayed message gets its offset when it is delivered.
            let offset = (!is_delayed).then_some(receipt.offset + index as u64);
            if self.common.json {
                let value = json!({
                    "id": id, "offset_id": receipt.offset_ids.get(index), "topic": topic, "broker": queue.broker,
                    "queue": if *is_delayed { queue.id } else { receipt.queue }, "offset": offset, "line": line,
                });
                out += &value.to_string();
            } else if let Some(offset) = offset {
                out += &format!("Sent {id} to {topic}, queue {}, offset {offset}.", receipt.queue);
            } else {
                out += &format!("Sent {id} to {topic}, to be delivered later.");
            }
            out.push('\n');
        }
        print::ignore_closed(print::raw(out.as_bytes()))
    }
}

fn property(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && !value.is_empty() => Ok((name.into(), value.into())),
        _ => Err("expected NAME=VALUE, with neither empty".into()),
    }
}
