//! `kerolox log dump`: prints the records of the log or of a checkpoint.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Args, value_parser};
use serde_json::{Value, json};

use super::records::{self, KINDS, Payload};
use crate::cli::data_dir::DataDir;
use crate::cli::help::examples;
use crate::cli::{print, progress, stored};
use crate::client::messages::Stored;
use crate::log::inspect::Step;
use crate::log::record::{self, KIND_RELEASE};
use crate::log::{Directory, Position, Record, TopicId, Walk};
use crate::message::properties::{TAGS, UNIQUE_KEY};
use crate::state::change::CatalogChange;

/// Output is written when this much has gathered, and at the end of each frame.
const OUTPUT_BYTES: usize = 64 << 10;

/// The arguments of `kerolox log dump`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("The records round a position", "kerolox log dump --data-dir /var/lib/kerolox --from 134217728 --count 20"),
    ("Every offset that a group has committed", "kerolox log dump --kind offset --group billing"),
    ("Rescue a topic's messages for `send --format jsonl`", "kerolox log dump --topic orders --kind message,release --json | jq -c .message"),
]))]
pub struct Dump {
    #[command(flatten)]
    data_dir: DataDir,
    /// Start at this position [default: the oldest segment]
    #[arg(long, value_name = "POSITION")]
    from: Option<u64>,
    /// Stop before this position
    #[arg(long, value_name = "POSITION")]
    to: Option<u64>,
    /// Only records of these kinds
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', value_parser = PossibleValuesParser::new(KINDS.iter().map(|(_, name)| name)))]
    kind: Vec<String>,
    /// Only this topic's records
    #[arg(long)]
    topic: Option<String>,
    /// Only this group's settings, subscriptions, locks and offsets
    #[arg(long)]
    group: Option<String>,
    /// Only messages with this key or id
    #[arg(long, conflicts_with = "group")]
    key: Option<String>,
    /// Stop after this many records
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print the newest checkpoint, which is the whole state at a segment's end, instead of the log
    #[arg(long, conflicts_with_all = ["from", "to"])]
    checkpoint: bool,
    /// Print JSON, one record on each line, with whole bodies
    #[arg(long)]
    json: bool,
}

impl Dump {
    pub fn run(self) -> Result<()> {
        if let (Some(from), Some(to)) = (self.from, self.to)
            && from >= to
        {
            bail!("--to must lie beyond --from");
        }
        let path = self.data_dir.options()?.data_dir;
        let (disk, is_running) = super::open(&path)?;
        // A dump that waits in a pager must not keep a broker from starting.
        disk.unlock()?;
        let directory = Directory::open(&disk)?.ok_or_else(|| super::no_log(&path))?;
        let left = self.count.unwrap_or(u64::MAX);
        let mut printer =
            Printer { options: &self, topics: HashMap::new(), out: String::new(), left, faults: 0 };
        if self.checkpoint {
            printer.print_checkpoint(&directory)?;
        } else {
            printer.print_log(&directory, is_running)?;
        }
        let places = print::count(printer.faults, "place");
        ensure!(
            printer.faults == 0,
            "{places} could not be read: `kerolox log verify` checks the whole directory"
        );
        Ok(())
    }
}

/// Filters and prints records as they are read, and counts the places that cannot be read.
struct Printer<'a> {
    options: &'a Dump,
    /// The name of each topic that the log has had.
    topics: HashMap<TopicId, String>,
    out: String,
    /// How many more records `--count` allows.
    left: u64,
    faults: u64,
}

impl Printer<'_> {
    fn print_checkpoint(&mut self, directory: &Directory) -> Result<()> {
        let newest = directory.listing.checkpoints.last();
        let records = directory
            .checkpoint(*newest.context("there is no checkpoint until the log's first segment is full")?)?;
        self.note_topics(&records);
        self.print_header();
        record::iter(&records, Position(0)).try_for_each(|record| self.print(&record, None))?;
        self.flush()
    }

    fn print_log(&mut self, directory: &Directory, is_running: bool) -> Result<()> {
        let Directory { listing, geometry, .. } = directory;
        let first = listing.segments.first().map_or(Position(0), |segment| segment.0);
        let (from, mut to) = (self.options.from.map_or(first, Position), self.options.to.map(Position));
        if is_running {
            let marked = directory.marked.unwrap_or_default();
            eprintln!(
                "Warning: a broker is running here, so the dump ends at position {marked}, up to a second behind it, and segments may expire under it."
            );
            to = Some(to.map_or(marked, |to| to.min(marked)));
        }
        // Topics' names come from the checkpoints and from the log after the last one, so the walk may start before
        // `from`.
        let mut named_to = first;
        for &position in &listing.checkpoints {
            if let Ok(records) = directory.checkpoint(position) {
                self.note_topics(&records);
                named_to = position;
            }
        }
        let start = geometry.segment(from).0.min(named_to).max(first);
        let bar = progress::unless_printing(|| {
            progress::bytes(to.or(directory.marked).map(|end| (end - start) as u64))
        });
        let mut walk = Walk::new(directory, start, to);
        self.print_header();
        while self.left > 0
            && let Some(step) = walk.step()?
        {
            let (frame, is_intact) = match step {
                Step::Frame(frame) => (Some(frame), true),
                Step::Hole(hole) => {
                    if walk.position() > from && to.is_none_or(|to| hole.position < to) {
                        self.faults += 1;
                        let place =
                            format!("{}, at position {}", directory.file_of(hole.position), hole.position);
                        bar.suspend(|| eprintln!("DAMAGE: {place}: {}", hole.cause));
                    }
                    (hole.broken_frame, false)
                }
                Step::TornTail { bytes, .. } => {
                    let tail = format!("a torn tail of {bytes} bytes, from position {} on", walk.position());
                    bar.suspend(|| eprintln!("Warning: {tail}, is left out."));
                    (None, false)
                }
            };
            let Some(frame) = frame else { continue };
            for record in frame.records().filter(|record| is_intact || record.is_intact(geometry)) {
                self.note_topic(&record);
                if record.position >= from && to.is_none_or(|to| record.position < to) {
                    self.print(&record, Some(frame.header.stamp.epoch))?;
                }
            }
            self.flush()?;
            bar.set_position((walk.position() - start) as u64);
        }
        self.flush()
    }

    fn note_topics(&mut self, checkpoint: &[u8]) {
        for record in record::iter(checkpoint, Position(0)) {
            self.note_topic(&record);
        }
    }

    /// Most records name their topic only by its id, so this remembers each name that a record gives.
    fn note_topic(&mut self, record: &Record) {
        if let Ok(Some(CatalogChange::Topic(topic))) = CatalogChange::decode(record) {
            self.topics.insert(record.topic, topic.name.to_string());
        } else if let Some(message) = record.message() {
            self.topics.entry(record.topic).or_insert_with(|| String::from_utf8_lossy(message.topic).into());
        }
    }

    fn print_header(&mut self) {
        if !self.options.json {
            self.out += &row(["POSITION", "EPOCH", "KIND", "TOPIC", "DETAILS"]);
        }
    }

    /// A checkpoint's records have no epoch, and no position.
    fn print(&mut self, record: &Record, epoch: Option<u64>) -> Result<()> {
        let options = self.options;
        let kind = records::kind_name(record.kind);
        if self.left == 0 || !(options.kind.is_empty() || options.kind.iter().any(|it| it == kind)) {
            return Ok(());
        }
        let (message, fields) = match records::decode(record) {
            Ok(Payload::Message(message)) => (Some(message), trailer(record)),
            Ok(Payload::Fields(fields)) => (None, fields),
            Err(cause) => {
                self.faults += 1;
                (None, json!({ "error": cause.to_string() }))
            }
        };
        let topic = self.topics.get(&record.topic).map(String::as_str).or(fields["topic"].as_str());
        let passes = |wanted: &Option<String>, found| wanted.is_none() || wanted.as_deref() == found;
        if !passes(&options.topic, topic) || !passes(&options.group, fields["group"].as_str()) {
            return Ok(());
        }
        let message = message.map(|message| Stored::new("", &message));
        if let Some(key) = &options.key
            && !message.as_ref().is_some_and(|message| message.has_key(key))
        {
            return Ok(());
        }
        let position = epoch.map(|_| record.position.0);
        self.out += &if options.json {
            let message = message.map(|message| message_json(record, &message));
            let value = json!({
                "position": position, "epoch": epoch, "kind": kind, "bytes": record.bytes.len(),
                "topic": topic, "fields": fields, "message": message,
            });
            value.to_string() + "\n"
        } else {
            let [position, epoch] = [position, epoch].map(print::or_dash);
            row([&position, &epoch, kind, topic.unwrap_or("-"), &details(record, &fields, message.as_ref())])
        };
        self.left -= 1;
        if self.out.len() < OUTPUT_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        print::raw(std::mem::take(&mut self.out).as_bytes())
    }
}

/// The widths are fixed, since a dump is printed as it is read.
fn row([position, epoch, kind, topic, details]: [&str; 5]) -> String {
    print::escaped(format!("{position:<14} {epoch:<5} {kind:<14} {topic:<20} {details}").trim_end()) + "\n"
}

/// Returns the field that follows the message in a release or in a pending message.
fn trailer(record: &Record) -> Value {
    match record.kind {
        KIND_RELEASE => json!({ "pending_id": record.trailer() }),
        _ if record.is_pending() => json!({ "due_ms": record.trailer() }),
        _ => json!({}),
    }
}

/// The log does not know its broker's name or address, and a pending message has no offset yet.
fn message_json(record: &Record, message: &Stored) -> Value {
    let mut value = stored::json(message).unwrap_or_else(|cause| json!({ "error": cause.to_string() }));
    if let Some(fields) = value.as_object_mut() {
        fields.remove("broker");
        fields.remove("offset_id");
        if record.is_pending() {
            fields.remove("offset");
        }
    }
    value
}

fn details(record: &Record, fields: &Value, message: Option<&Stored>) -> String {
    let mut words: Vec<_> =
        fields.as_object().into_iter().flatten().map(|(name, value)| format!("{name}={value}")).collect();
    if let Some(message) = message {
        words.push(format!("queue={}", message.place.queue_id));
        if record.is_queued() {
            words.push(format!("offset={}", message.place.queue_offset));
        }
        words.push(format!("stored={}", print::time(Some(message.place.store_ms))));
        words.extend(message.property(UNIQUE_KEY).map(|id| format!("id={id}")));
        words.extend(message.property(TAGS).map(|tag| format!("tag={}", json!(tag))));
        if !message.keys().is_empty() {
            words.push(format!("keys={}", json!(message.keys())));
        }
        words.push(format!("body={}", stored::excerpt(message)));
    }
    words.join(" ")
}
