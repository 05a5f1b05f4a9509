//! One connection's share of the load: a fixed number of sends in flight, each replaced as it is answered.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use hdrhistogram::Histogram;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::client::{Outgoing, Queue};
use crate::log::random_id;
use crate::runtime::clock::Now;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::frame::Prefix;
use crate::wire::header::Header;
use crate::wire::message::push_hex;

const SILENCE_MAX: Duration = Duration::from_secs(30);
/// Sends are encoded only this far ahead of the socket.
const OUTPUT_BYTES: usize = 128 << 10;

pub struct Lane {
    pub queues: Vec<Queue>,
    pub body: Arc<[u8]>,
    pub in_flight: usize,
    /// Answers that arrive in this time are measured. Sending starts at once and stops at its end.
    pub measured: Range<Instant>,
}

pub struct Tally {
    /// The warm-up and the last answers included.
    pub acknowledged: u64,
    pub latency_us: Histogram<u64>,
    pub errors: u64,
    pub first_error: Option<String>,
}

impl Default for Tally {
    fn default() -> Tally {
        let latency_us = Histogram::new_with_bounds(1, 3_600_000_000, 3).expect("valid bounds");
        Tally { acknowledged: 0, latency_us, errors: 0, first_error: None }
    }
}

impl Tally {
    pub fn add(&mut self, other: Tally) {
        self.acknowledged += other.acknowledged;
        self.latency_us += other.latency_us;
        self.errors += other.errors;
        self.first_error = self.first_error.take().or(other.first_error);
    }
}

impl Lane {
    pub async fn run(self, stream: TcpStream) -> anyhow::Result<Tally> {
        // A request's number is its slot.
        let mut sent_at: Vec<Option<Instant>> = vec![None; self.in_flight];
        let mut free: Vec<usize> = (0..self.in_flight).collect();
        let mut queues = self.queues.iter().cycle().skip(fastrand::usize(..self.queues.len()));
        let (mut input, mut output, mut written) = (Vec::with_capacity(256 << 10), Vec::new(), 0);
        let (mut header, mut tally) = (Header::default(), Tally::default());
        let (mut id, mut id_text) = (u128::from(random_id()) << 64, Vec::new());
        loop {
            let now = Now::read();
            if written == output.len() {
                written = 0;
                output.clear();
                while now.instant < self.measured.end
                    && output.len() < OUTPUT_BYTES
                    && let Some((slot, queue)) = free.pop().and_then(|slot| Some((slot, queues.next()?)))
                {
                    id += 1;
                    id_text.clear();
                    push_hex(&mut id_text, &id.to_be_bytes());
                    let command = Command::request(&mut output, request::SEND_SHORT, slot as i32);
                    let message = Outgoing { body: &self.body, tag: Some("bench"), key: None };
                    message.encode(command, queue, str::from_utf8(&id_text)?, now.wall_ms);
                    sent_at[slot] = Some(now.instant);
                }
            }
            if free.len() == self.in_flight {
                return Ok(tally);
            }
            let interest =
                if output.is_empty() { Interest::READABLE } else { Interest::READABLE | Interest::WRITABLE };
            let ready = timeout(SILENCE_MAX, stream.ready(interest))
                .await
                .context("the broker has stopped answering")??;
            if ready.is_writable() && !output.is_empty() {
                written += unless_blocked(stream.try_write(&output[written..]))?.unwrap_or(0);
            }
            input.reserve(64 << 10);
            if ready.is_readable() && unless_blocked(stream.try_read_buf(&mut input))? == Some(0) {
                bail!("the broker closed the connection");
            }

            let (mut rest, now) = (&input[..], Instant::now());
            while let Some(prefix) = Prefix::decode(rest)?.filter(|prefix| rest.len() >= prefix.frame_end) {
                header.decode(prefix, rest)?;
                rest = &rest[prefix.frame_end..];
                let slot = sent_at.get_mut(header.opaque as usize).filter(|_| header.is_response());
                let Some(sent_at) = slot.and_then(Option::take) else { continue };
                free.push(header.opaque as usize);
                tally.acknowledged += u64::from(header.code == response::SUCCESS);
                if self.measured.contains(&now) && header.code == response::SUCCESS {
                    tally.latency_us.saturating_record((now - sent_at).as_micros() as u64);
                } else if self.measured.contains(&now) {
                    tally.errors += 1;
                    tally
                        .first_error
                        .get_or_insert_with(|| format!("{} (code {})", header.remark, header.code));
                }
            }
            input.drain(..input.len() - rest.len());
            tokio::task::consume_budget().await;
        }
    }
}

fn unless_blocked(result: std::io::Result<usize>) -> anyhow::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some).context("the connection to the broker failed"),
    }
}
