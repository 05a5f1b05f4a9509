//! Turns lines into batches of messages, on a thread of its own so that a slow source does not stall the connection.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tokio::sync::mpsc;

use super::json_line;
use super::outgoing::{Metadata, Outgoing};
use crate::client::messages::{self, Receipt, WriteRequest};
use crate::client::{Cluster, Error, Queue};
use crate::message::properties;
use crate::message::send::Item;
use crate::model::names;
use crate::words::time;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";
/// A batch stays within both limits, unless it is one larger message.
const BATCH_BYTES_MAX: usize = 256 << 10;
const BATCH_MESSAGES_MAX: usize = 1024;
/// What a message takes in a batch, beside its body and its properties.
const BATCH_ENTRY_BYTES: usize = 22;
const BATCHES_QUEUED_MAX: usize = 2;

/// The values of `--format`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// A body
    Lines,
    /// An object with body or body_base64, and any of tag, keys, properties, delay and deliver_at
    Jsonl,
}

/// The messages of one request, which follow one another in the input. It is never empty when it is sent.
#[derive(Default)]
pub struct Batch {
    /// Each message with its line number, unless it came from the command line.
    pub messages: Vec<(Option<u64>, Outgoing)>,
    pub bytes: usize,
    /// How much of the input had been read when the last message was added.
    pub input_bytes: u64,
}

impl Batch {
    pub async fn send(&self, cluster: &Cluster, queue: &Queue) -> Result<Receipt, Error> {
        let messages = self.messages.iter().map(|(_, message)| message);
        let items = messages.map(|it| Item { user_flag: 0, body: &it.body, properties: &it.properties });
        let items = &items.collect::<Vec<_>>();
        messages::write(cluster, queue, WriteRequest { items, system_flag: 0, born_ms: time::now_ms() }).await
    }
}

/// How each line of the input becomes a message.
pub struct LineRules {
    pub format: Format,
    pub topic: String,
    /// What the flags give to every message.
    pub metadata: Metadata,
    /// The broker's limit, for a message and for a batch.
    pub body_bytes_max: usize,
}

/// Starts reading `source`, and returns a channel of its batches in order. An error comes after the batches of all
/// earlier lines, and ends the channel.
pub fn read(source: File, rules: LineRules) -> mpsc::Receiver<Result<Batch>> {
    let (out, batches) = mpsc::channel(BATCHES_QUEUED_MAX);
    std::thread::spawn(move || {
        let source = BufReader::with_capacity(BATCH_BYTES_MAX, source);
        let mut reader = Reader { source, rules, input_bytes: 0, open: Batch::default(), out };
        let outcome = reader.run();
        reader.flush();
        if let Err(error) = outcome {
            // Nobody listens once a send has failed.
            let _ = reader.out.blocking_send(Err(error));
        }
    });
    batches
}

/// Reads lines, and gathers their messages into the open batch until it is full or the input pauses.
struct Reader {
    source: BufReader<File>,
    rules: LineRules,
    input_bytes: u64,
    open: Batch,
    out: mpsc::Sender<Result<Batch>>,
}

impl Reader {
    fn run(&mut self) -> Result<()> {
        let mut number = 0;
        while !self.out.is_closed() {
            number += 1;
            // The next read may wait, and what has come so far must not wait with it.
            if memchr::memchr(b'\n', self.source.buffer()).is_none() {
                self.flush();
            }
            let at_line = || format!("line {number}");
            let Some(line) = self.read_line(number).with_context(at_line)? else { break };
            if !line.trim_ascii().is_empty() {
                let message = self.parse(line).with_context(at_line)?;
                self.add(number, message);
            }
        }
        Ok(())
    }

    /// Returns the next line without its ending, and without the byte order mark that each of several
    /// joined files can start with.
    fn read_line(&mut self, number: u64) -> Result<Option<Vec<u8>>> {
        let bytes_max = match self.rules.format {
            Format::Lines => self.rules.body_bytes_max + 8,
            // JSON takes up to six bytes for one.
            Format::Jsonl => 7 * (self.rules.body_bytes_max + properties::BYTES_MAX),
        };
        let mut line = Vec::new();
        self.input_bytes += self.source.by_ref().take(bytes_max as u64).read_until(b'\n', &mut line)? as u64;
        if line.is_empty() {
            return Ok(None);
        } else if number == 1 && (line.starts_with(b"\xFF\xFE") || line.starts_with(b"\xFE\xFF")) {
            bail!("the input is UTF-16: save it as UTF-8");
        } else if number == 1 && !line.ends_with(b"\n") && line.trim_ascii().contains(&b'\r') {
            bail!(
                "the input's lines end in CR alone: save it with LF or CRLF, or pass it through `tr '\\r' '\\n'`"
            );
        } else if line.len() == bytes_max {
            bail!("it is too long: a body is limited to {} bytes", self.rules.body_bytes_max);
        }
        line.pop_if(|last| *last == b'\n');
        line.pop_if(|last| *last == b'\r');
        if line.starts_with(BYTE_ORDER_MARK) {
            line.drain(..BYTE_ORDER_MARK.len());
        }
        Ok(Some(line))
    }

    fn parse(&self, line: Vec<u8>) -> Result<Outgoing> {
        let LineRules { format, topic, metadata, body_bytes_max } = &self.rules;
        let message = if *format == Format::Lines {
            Outgoing::new(topic, line, metadata)?
        } else {
            let (body, metadata) = json_line::parse(&line, metadata)?;
            Outgoing::new(topic, body, &metadata)?
        };
        ensure!(message.body.len() <= *body_bytes_max, "a body is limited to {body_bytes_max} bytes");
        Ok(message)
    }

    fn add(&mut self, number: u64, message: Outgoing) {
        let bytes = message.body.len() + message.properties.len();
        let goes_alone = message.is_timed || names::is_group_topic(&self.rules.topic);
        let batch_bytes = self.open.bytes + bytes + BATCH_ENTRY_BYTES * (self.open.messages.len() + 1);
        if goes_alone || batch_bytes > BATCH_BYTES_MAX.min(self.rules.body_bytes_max) {
            self.flush();
        }
        self.open.messages.push((Some(number), message));
        self.open.bytes += bytes;
        self.open.input_bytes = self.input_bytes;
        if goes_alone || self.open.messages.len() == BATCH_MESSAGES_MAX {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if !self.open.messages.is_empty() {
            // `run` notices if nobody listens.
            let _ = self.out.blocking_send(Ok(std::mem::take(&mut self.open)));
        }
    }
}
