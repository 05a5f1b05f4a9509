//! Takes a request to the primary of one broker group, whichever node that is by then.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::raw::{Cluster, Finish, REQUEST_MAX, Response};
use super::{Error, ErrorKind, Result};
use crate::wire::response;

const PAUSE_MIN: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// How often a request is repeated after an attempt that may have taken effect.
const REPEATS_MAX: u32 = 2;

/// The only broker group that can serve a request, because it holds the timer or the lease in question.
pub struct Destination<'a> {
    pub cluster: &'a Cluster,
    /// A topic whose route lists the broker group.
    pub topic: &'a str,
    pub broker: &'a str,
    /// Where its primary was last seen. Only the first attempt uses it.
    pub address: Option<String>,
}

impl Destination<'_> {
    /// Tries until the primary answers, or for as long as `patience`. The request must be safe to repeat.
    pub async fn ask(
        mut self,
        patience: Duration,
        code: i32,
        finish: impl Finish + Copy,
    ) -> Result<Response> {
        let deadline = Instant::now() + patience;
        let (mut repeats_left, mut pause, mut unconfirmed) = (REPEATS_MAX, PAUSE_MIN, None);
        loop {
            let error = match self.attempt(deadline, code, finish).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let is_unconfirmed = error.kind() == ErrorKind::OutcomeUnknown;
            let may_go_on = if is_unconfirmed { repeats_left > 0 } else { error.is_transient() };
            if !may_go_on || Instant::now() + pause >= deadline {
                // A later refusal may only mean that an earlier attempt has taken effect.
                return Err(unconfirmed.unwrap_or(error));
            }
            if is_unconfirmed {
                repeats_left -= 1;
                unconfirmed = Some(error);
            }
            self.cluster.switch_name_server();
            sleep(pause).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    async fn attempt(&mut self, deadline: Instant, code: i32, finish: impl Finish) -> Result<Response> {
        let address = match self.address.take() {
            Some(address) => address,
            None => timeout_at(deadline, self.look_up()).await.unwrap_or_else(|_| Err(self.no_primary()))?,
        };
        let wait = REQUEST_MAX.min(deadline.saturating_duration_since(Instant::now()));
        let response = self.cluster.call_within(&address, wait, code, finish).await?;
        if response.header.code == response::SYSTEM_ERROR {
            return Err(Error::InDoubt(response.refusal()));
        }
        response.success()
    }

    async fn look_up(&self) -> Result<String> {
        let route = match self.cluster.look_up(self.topic).await {
            // A topic has no route while its only broker group has no primary.
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => return Err(self.no_primary()),
            route => route?,
        };
        let broker = route.broker_datas.iter().find(|broker| broker.broker_name == self.broker);
        broker.and_then(|broker| broker.primary().cloned()).ok_or_else(|| self.no_primary())
    }

    fn no_primary(&self) -> Error {
        Error::NoBroker(format!("the route of topic {} has no primary of broker {}", self.topic, self.broker))
    }
}
