//! `kerolox dlq list`: prints a group's dead letters, oldest first.

use clap::{Args, value_parser};

use super::Pages;
use crate::cli::help::examples;
use crate::cli::print::{self, row};
use crate::cli::{Common, completeness, progress, stored};
use crate::client::messages::{Stored, dead_letters};
use crate::message::properties::{RETRY_TOPIC, UNIQUE_KEY};

/// A table is laid out in memory, so it is limited to this many rows unless `--count` says otherwise.
const ROWS_DEFAULT: u64 = 100;

/// The arguments of `kerolox dlq list`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("What `resend` would send", "kerolox dlq list billing"),
    ("Save them all, with their bodies", "kerolox dlq list billing --all --json > dead.jsonl"),
]))]
pub struct List {
    group: String,
    /// Include those that have been sent again
    #[arg(long)]
    all: bool,
    /// Stop after this many [default: 100 in a table, no limit with --json]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    common: Common,
}

impl List {
    pub async fn run(self) -> anyhow::Result<()> {
        let cluster = self.common.cluster()?;
        let outcome = completeness::check(&cluster).await;
        let queues = dead_letters::queues(&cluster, &self.group).await?;
        let total: u64 = queues.iter().map(|source| Pages::of(source, self.all).letters_left()).sum();
        let wanted = self.count.unwrap_or(if self.common.json { u64::MAX } else { ROWS_DEFAULT }).min(total);
        let bar = progress::unless_printing(|| progress::items(wanted, "dead letters"));
        let mut left = wanted;
        let mut rows = Vec::new();
        for source in &queues {
            let mut pages = Pages::of(source, self.all);
            while left > 0
                && let Some(letters) = pages.next(&cluster).await?
            {
                for letter in letters.iter().take(left as usize) {
                    let is_resent = letter.place.queue_offset < source.resent_to;
                    if self.common.json {
                        let mut value = stored::json(letter)?;
                        value["resent"] = is_resent.into();
                        print::json(&value)?;
                    } else {
                        rows.push(table_row(letter, is_resent));
                    }
                    left -= 1;
                }
                bar.set_position(wanted - left);
            }
        }
        drop(bar);
        if self.common.json {
            return outcome;
        } else if rows.is_empty() {
            let resent: u64 = queues.iter().map(|it| it.resent_to.count_from(it.offsets.start)).sum();
            let rest = match resent {
                0 => String::new(),
                _ => format!(" but the {resent} sent again, which --all lists"),
            };
            print::line(format!("Group {} has no dead letters{rest}.", self.group))?;
            return outcome;
        }
        print::table(["ID", "TOPIC", "GIVEN UP", "RETRIES", "RESENT", "KEYS", "BODY"], rows)?;
        if wanted < total {
            print::line(format!("\nThese are {wanted} of {total}. --count or --json lists more."))?;
        }
        outcome
    }
}

fn table_row(letter: &Stored, is_resent: bool) -> [String; 7] {
    let id = letter.property(UNIQUE_KEY).map_or_else(|| letter.offset_id(), String::from);
    let topic = print::or_dash(letter.property(RETRY_TOPIC));
    let given_up = print::time(Some(letter.place.store_ms));
    let resent = print::yes_or_no(is_resent);
    let keys = letter.keys().join(" ");
    row![id, topic, given_up, letter.reconsume_times, resent, keys, stored::excerpt(letter)]
}
