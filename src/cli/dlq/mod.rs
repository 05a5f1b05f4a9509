//! `kerolox dlq`: lists a group's dead letters, and sends them again.

mod list;
mod resend;

use std::ops::Range;

use clap::Subcommand;

use crate::client::messages::dead_letters::DeadLetterQueue;
use crate::client::messages::{self, Stored};
use crate::client::{Cluster, Error};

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
    unread: Range<u64>,
}

impl<'a> Pages<'a> {
    fn of(source: &'a DeadLetterQueue, with_resent: bool) -> Pages<'a> {
        let start = if with_resent { source.offsets.start } else { source.resent_to };
        Pages { source, unread: start..source.offsets.end }
    }

    fn letters_left(&self) -> u64 {
        self.unread.end.saturating_sub(self.unread.start)
    }

    async fn next(&mut self, cluster: &Cluster) -> Result<Option<Vec<Stored>>, Error> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let (mut letters, next) = messages::read(cluster, &self.source.queue, self.unread.start).await?;
        letters.retain(|letter| self.unread.contains(&letter.place.queue_offset.0));
        let has_moved = next > self.unread.start;
        self.unread.start = next;
        Ok(has_moved.then_some(letters))
    }
}
