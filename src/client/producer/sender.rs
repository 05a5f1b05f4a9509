//! Takes one send from its permit, through its attempts, to its outcome.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::heartbeats::Heartbeats;
use super::permits::Permits;
use super::routes::{Routes, Target};
use crate::client::raw::{Cluster, Envelope, Queue, SendResult, SharedPermit};
use crate::client::{Error, ErrorKind, Result};
use crate::wire::response;

const PAUSE_MIN: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(1);

/// A producer's retry loop. For each send it takes a permit, chooses a queue, and tries until a broker confirms, the
/// failure is final or the time is up.
pub struct Sender {
    pub cluster: Arc<Cluster>,
    pub routes: Arc<Routes>,
    pub permits: Permits,
    pub timeout: Duration,
    pub resends_max: u32,
}

impl Sender {
    /// With `requester`, each broker hears of this producer before it gets the message, so that it can push the reply.
    pub async fn send(
        &self,
        topic: &str,
        mut target: Target,
        envelope: Envelope<'_>,
        requester: Option<&Heartbeats>,
    ) -> Result<(Arc<Queue>, SendResult)> {
        // Shared with the connection, so that cancelling a send which is on the wire makes no room for another.
        let permit: SharedPermit =
            Arc::new(self.permits.acquire(envelope.body.len() + envelope.properties.len()).await?);
        let deadline = Instant::now() + self.timeout;
        let has_key = matches!(target, Target::Key(_));
        let (mut resends_left, mut pause, mut unconfirmed) = (self.resends_max, PAUSE_MIN, None);
        loop {
            let (error, has_other) = match self.choose(topic, &target, deadline).await {
                Err(error) => (error, false),
                Ok(queue) => {
                    match self.attempt(&queue, envelope, deadline, permit.clone(), requester).await {
                        Ok(stored) => return Ok((queue, stored)),
                        // The requester has gone, which is no reason to avoid the broker.
                        Err(error) if envelope.is_reply && error.has_code(response::SYSTEM_ERROR) => {
                            return Err(error);
                        }
                        Err(error) if is_final(&error) => return Err(unconfirmed.unwrap_or(error)),
                        Err(error) => {
                            let has_other = self.routes.report_failure(&queue) && !has_key;
                            if has_key {
                                target = Target::Same(queue);
                            }
                            (error, has_other)
                        }
                    }
                }
            };
            let wait = if has_other { Duration::ZERO } else { pause.mul_f64(0.5 + fastrand::f64() / 2.0) };
            let is_unconfirmed = error.kind() == ErrorKind::OutcomeUnknown;
            let may_go_on = if is_unconfirmed { resends_left > 0 } else { has_other || error.is_transient() };
            if !may_go_on || Instant::now() + wait >= deadline {
                // A later refusal does not show that an earlier attempt stored nothing.
                return Err(if is_unconfirmed { error } else { unconfirmed.unwrap_or(error) });
            }
            tracing::debug!("sending to topic {topic} again: {error}");
            if is_unconfirmed {
                resends_left -= 1;
                unconfirmed = Some(error);
            }
            sleep(wait).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    async fn choose(&self, topic: &str, target: &Target, deadline: Instant) -> Result<Arc<Queue>> {
        timeout_at(deadline, self.routes.choose(topic, target))
            .await
            .unwrap_or_else(|_| Err(Error::NoBroker(format!("no route for topic {topic} was found in time"))))
    }

    /// Gets an even share of the timeout, so that a broker which hangs leaves time for the resends.
    async fn attempt(
        &self,
        queue: &Queue,
        envelope: Envelope<'_>,
        deadline: Instant,
        permit: SharedPermit,
        requester: Option<&Heartbeats>,
    ) -> Result<SendResult> {
        let deadline = deadline.min(Instant::now() + self.timeout / self.resends_max.saturating_add(1));
        let connection = self.cluster.connection_by(&queue.address, deadline).await?;
        if let Some(heartbeats) = requester {
            heartbeats.introduce(&queue.address, &connection, deadline).await?;
        }
        let response = connection
            .call_until(envelope.code(), deadline, Some(permit), |command| envelope.encode(command, queue));
        SendResult::decode(&response.await?)
    }
}

/// Whether the message itself is at fault, so that no other broker would take it.
fn is_final(error: &Error) -> bool {
    !error.is_transient()
        && error.kind() != ErrorKind::OutcomeUnknown
        && !matches!(error.code(), Some(response::NO_PERMISSION | response::TOPIC_NOT_EXIST))
}
