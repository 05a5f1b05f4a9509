//! The task that leases the messages of one topic on one broker.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::handle::Handle;
use super::leased::Claim;
use super::{Arrivals, Lease};
use crate::client::consumer::queue_client::split_records;
use crate::client::consumer::{Instruction, QueueClient, SupervisorLink};
use crate::client::raw::{REQUEST_MAX, Response};
use crate::client::{Error, Position, Result, StoredMessage, whole_ms};
use crate::message::properties;
use crate::model::names;
use crate::wire::{request, response};

/// How long a broker may hold a receive. It is short because Apache's broker may notice a retry only at the next one.
const HOLD: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Keeps a broker that does not hold receives from being asked in a tight loop.
const EMPTY_GAP: Duration = Duration::from_millis(50);
const ANY_QUEUE: i32 = -1;

/// Asks its broker for messages whenever the application waits for some. It retries every failure by itself.
pub struct Receiver {
    pub source: Arc<QueueClient>,
    pub link: SupervisorLink,
    pub arrivals: Arc<Arrivals>,
    pub lease_time: Duration,
}

/// The messages of one answer, by what becomes of them.
#[derive(Default)]
struct Sorted {
    wanted: Vec<Lease>,
    /// Apache's broker compares only the hashes of tags, so it leases messages that the filter does not select.
    unwanted: Vec<Claim>,
    /// These cannot be inflated, or have had all their retries. Apache's broker would hand them out for ever.
    dead: Vec<Claim>,
}

impl Receiver {
    /// Runs until the supervisor ends it. Fails if the messages that nobody took could not be given back.
    pub async fn run(self) -> Result<()> {
        tokio::select! {
            () = self.receive_all() => unreachable!("it never ends"),
            _ = self.link.await_instruction(|it| it != Instruction::Consume) => self.give_back().await,
        }
    }

    async fn receive_all(&self) {
        let (mut address, mut last_needed_person) = (self.source.address.clone(), None);
        loop {
            let count = self.arrivals.demand().await;
            let began = Instant::now();
            address.mark_unchanged();
            let response = tokio::select! {
                response = self.receive(count) => response,
                // The old primary may be frozen, and never answer.
                Ok(()) = address.changed() => continue,
            };
            match response.and_then(|response| self.sort(&response)) {
                Ok(sorted) => {
                    last_needed_person = None;
                    let is_empty = sorted.wanted.is_empty() && sorted.unwanted.is_empty();
                    tokio::join!(self.offer(sorted.wanted), discard(sorted.unwanted, sorted.dead));
                    if is_empty {
                        sleep_until(began + EMPTY_GAP).await;
                    }
                }
                Err(error) => {
                    if let Some(error) =
                        self.link.sort_failure(error, &self.source.queue, &mut last_needed_person)
                    {
                        self.arrivals.report(error);
                    }
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// The request has no `bornTime`, because Apache's broker would give nothing to a client whose clock is slow.
    async fn receive(&self, count: usize) -> Result<Response> {
        let (QueueClient { member, queue, filter, .. }, address) = (&*self.source, self.source.address()?);
        let response = member.cluster.call_within(&address, HOLD + REQUEST_MAX, request::POP, |command| {
            command
                .text("consumerGroup", &member.group)
                .text("bname", &queue.broker_name)
                .text("topic", &queue.topic)
                .number("queueId", ANY_QUEUE)
                .number("maxMsgNums", count)
                .number("invisibleTime", whole_ms(self.lease_time))
                .number("pollTime", whole_ms(HOLD))
                .number("initMode", u8::from(member.start != Position::First))
                .text("expType", filter.kind())
                .text("exp", &filter.expression())
                .finish();
        });
        response.await
    }

    fn sort(&self, response: &Response) -> Result<Sorted> {
        let (QueueClient { member, queue, filter, .. }, mut sorted) = (&*self.source, Sorted::default());
        match response.header.code {
            response::SUCCESS => {}
            response::POLLING_TIMEOUT | response::PULL_NOT_FOUND => return Ok(sorted),
            _ => return Err(response.refusal().into()),
        }
        let malformed = || Error::Malformed(format!("a leased message of topic {}", queue.topic));
        let broker: Arc<str> = queue.broker_name.as_str().into();
        for (message, record) in split_records(&response.body).ok_or_else(malformed)? {
            let handle = Handle::new(&message, response, &member.group)?;
            let claim = Claim { source: self.source.clone(), handle, record: record.into() };
            if !filter.admits(message.text(properties::TAGS)) {
                sorted.unwanted.push(claim);
                continue;
            }
            match StoredMessage::new(&message, broker.clone(), 0) {
                Ok(stored) if stored.retries() > claim.retries_max() => sorted.dead.push(claim),
                Ok(stored) => sorted.wanted.push(Lease::new(stored, claim)),
                Err(error) => {
                    self.arrivals.report(error);
                    // Its copy would come straight back, so a message in the group's own dead-letter topic stays there.
                    if queue.topic == names::dead_letter_topic(&member.group) {
                        sorted.unwanted.push(claim)
                    } else {
                        sorted.dead.push(claim)
                    }
                }
            }
        }
        Ok(sorted)
    }

    /// Leases that the application leaves for half their time are given back, so that none runs out unseen.
    async fn offer(&self, leases: Vec<Lease>) {
        self.arrivals.add(leases);
        if timeout(self.lease_time / 2, self.arrivals.taken(&self.source)).await.is_err()
            && let Err(error) = self.give_back().await
        {
            tracing::warn!("cannot give messages back, so they come again when their leases end: {error}");
        }
    }

    async fn give_back(&self) -> Result<()> {
        join_all(self.arrivals.withdraw(&self.source).into_iter().map(Lease::give_back))
            .await
            .into_iter()
            .collect()
    }
}

/// Settles the messages that the application is not to see.
async fn discard(unwanted: Vec<Claim>, dead: Vec<Claim>) {
    let (acknowledged, moved) = tokio::join!(
        join_all(unwanted.iter().map(Claim::acknowledge)),
        join_all(dead.iter().map(Claim::dead_letter))
    );
    for error in acknowledged.into_iter().chain(moved).filter_map(Result::err) {
        tracing::warn!("cannot set a message aside, so it comes again when its lease ends: {error}");
    }
}
