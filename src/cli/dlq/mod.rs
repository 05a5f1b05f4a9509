//! `kerolox dlq`: lists a group's dead letters, and sends them again.

mod list;
mod resend;

use std::ops::Range;
use std::time::Duration;

use clap::Subcommand;

use crate::client::messages::dead_letters::DeadLetterQueue;
use crate::client::messages::{self, Filter, PULL_MESSAGES_MAX, ReadRequest, Stored};
use crate::client::{Cluster, Error};
use crate::model::QueueOffset;

/// The subcommands of `kerolox dlq`.
#[derive(Subcommand)]
pub enum Command {
    /// List the messages that a group gave up on, oldest first
    List(list::List),
    /// Give the group its dead letters again, with their attempts reset. A second run sends only new ones
    Resend(resend::Resend),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Command::List(command) => command.run().await,
            Command::Resend(command) => command.run().await,
        }
    }
}

/// Reads one broker's dead letters, a pull at a time. It stops at the end that the queue had when the command began.
struct Pages<'a> {
    source: &'a DeadLetterQueue,
    unread: Range<QueueOffset>,
}

impl<'a> Pages<'a> {
    fn of(source: &'a DeadLetterQueue, with_resent: bool) -> Pages<'a> {
        let start = if with_resent { source.offsets.start } else { source.resent_to };
        Pages { source, unread: start..source.offsets.end }
    }

    fn letters_left(&self) -> u64 {
        self.unread.end.count_from(self.unread.start)
    }

    async fn next(&mut self, cluster: &Cluster) -> Result<Option<Vec<Stored>>, Error> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let queue = &self.source.queue;
        let offset = self.unread.start;
        let filter = &Filter::Tags("*".into());
        let pull = ReadRequest { queue, offset, count: PULL_MESSAGES_MAX, filter, hold: Duration::ZERO };
        let (mut letters, next) = messages::read(cluster, pull).await?;
        letters.retain(|letter| self.unread.contains(&letter.place.queue_offset));
        self.unread.start = next;
        Ok((next > offset).then_some(letters))
    }
}
