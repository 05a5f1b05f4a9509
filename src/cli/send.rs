//! `kerolox send`.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, bail};
use clap::Args;

use super::{Common, print};
use crate::client::{Cluster, Outgoing, Queue};
use crate::wire::message::BODY_BYTES_MAX;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

#[derive(Args)]
pub struct Send {
    topic: String,
    /// The message [default: each line of standard input that is not blank]
    body: Option<String>,
    /// A tag for consumers to filter by
    #[arg(long)]
    tag: Option<String>,
    /// A key to carry with the message
    #[arg(long)]
    key: Option<String>,
    /// The queue, counted over all brokers [default: one at random, for all the lines, which keeps their order]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    #[command(flatten)]
    common: Common,
}

impl Send {
    pub async fn run(self) -> anyhow::Result<()> {
        let cluster = self.common.cluster();
        let queues = cluster.send_queues(&self.topic).await?;
        let index = self.queue.unwrap_or_else(|| fastrand::usize(..queues.len()));
        let queue = queues
            .get(index)
            .with_context(|| format!("topic {} has queues 0 to {}", self.topic, queues.len() - 1))?;
        if let Some(body) = &self.body {
            return self.send(&cluster, queue, body.as_bytes()).await;
        }
        if io::stdin().is_terminal() {
            eprintln!("Each line is sent as a message. End with Ctrl-D.");
        }
        for number in 1.. {
            // The connection's task must keep running while we wait.
            let Some(line) = tokio::task::spawn_blocking(read_line).await?? else { break };
            if number == 1 && (line.starts_with(b"\xFF\xFE") || line.starts_with(b"\xFE\xFF")) {
                bail!("the input is UTF-16: save it as UTF-8");
            }
            let line = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| number == 1).unwrap_or(&line);
            if !line.trim_ascii().is_empty() {
                let sent = self.send(&cluster, queue, line).await;
                sent.with_context(|| format!("stopped at line {number}; the lines before it were sent"))?;
            }
        }
        Ok(())
    }

    async fn send(&self, cluster: &Cluster, queue: &Queue, body: &[u8]) -> anyhow::Result<()> {
        let sent = cluster
            .send(queue, Outgoing { body, tag: self.tag.as_deref(), key: self.key.as_deref() })
            .await?;
        let printed = if self.common.json {
            print::json(&sent)
        } else {
            print::line(format!(
                "Sent {} to {}, queue {}, offset {}.",
                sent.id, sent.topic, sent.queue, sent.offset
            ))
        };
        // The rest is sent even if nobody reads the receipts.
        printed.or_else(|error| if error.is::<print::ReaderGone>() { Ok(()) } else { Err(error) })
    }
}

/// A line without its ending. One that is too long for a message is cut, but stays too long.
fn read_line() -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    if io::stdin().lock().take(BODY_BYTES_MAX as u64 + 8).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    line.pop_if(|last| *last == b'\n');
    line.pop_if(|last| *last == b'\r');
    Ok(Some(line))
}
