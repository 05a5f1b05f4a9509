//! Hands a failed message back to a broker, as a retry or a dead letter.

use super::{Entry, Member, Outcome, QueueClient, backoff};
use crate::client::raw::{Envelope, SendResult, writable};
use crate::client::{Result, whole_ms};
use crate::message::properties::{self, DELAY, RETRY_TOPIC};
use crate::message::{DelayLevels, Message, PRODUCER_FLAGS};
use crate::model::names;
use crate::wire::request;

/// Properties that have had their effect. Apache's broker would act on them again.
const SPENT: [&[u8]; 8] = [
    DELAY,
    properties::IS_HALF,
    properties::REAL_TOPIC,
    properties::REAL_QUEUE,
    properties::TIMER_DELAY_SECONDS,
    properties::TIMER_DELAY_MS,
    properties::TIMER_DELIVER_MS,
    properties::TIMER_DUE_MS,
];

/// Asks the message's own broker to copy it (36). If that fails, as it does once retention has dropped the message,
/// sends the copy from here.
pub async fn send_back(client: &QueueClient, entry: &Entry, outcome: Outcome) -> Result<()> {
    let member = &*client.member;
    let message = Message::decode(&mut &entry.record[..]).expect("it was decoded when it was pulled");
    let retries = entry.retries.saturating_add(message.draft().reconsume_times.try_into().unwrap_or(0));
    let level = level(outcome, retries, member.settings.retries_max);
    let response = client.ask(request::SEND_BACK, |command| {
        // Kerolox picks one of its own levels for the pause. Apache's broker goes by the level.
        let command = match outcome {
            Outcome::Retry(Some(pause)) => command.number("delayMs", whole_ms(pause)),
            _ => command,
        };
        command
            .text("group", &member.group)
            .text("bname", &client.queue.broker_name)
            .number("offset", message.place().physical_offset)
            .number("delayLevel", level.map_or(-1, i64::from))
            .text("originMsgId", message.text(properties::UNIQUE_KEY))
            .text("originTopic", &client.queue.topic)
            .number("maxReconsumeTimes", member.settings.retries_max)
            .text("unitMode", "false")
            .finish();
    });
    match response.await {
        Ok(_) => Ok(()),
        Err(error) => {
            tracing::debug!("group {} sends a copy to its retry topic: {error}", member.group);
            send_copy(member, &message, retries, level).await
        }
    }
}

/// `None` means a dead letter.
fn level(outcome: Outcome, retries: u32, retries_max: u32) -> Option<u32> {
    let level = match outcome {
        Outcome::Retry(None) => backoff::level(retries),
        Outcome::Retry(Some(pause)) => DelayLevels::default().covering(whole_ms(pause)) as u32,
        Outcome::Ack | Outcome::DeadLetter => return None,
    };
    (retries < retries_max).then_some(level.min(u16::MAX.into()))
}

/// Tries each broker of the retry topic. One that finds more retries than are allowed makes it a dead letter.
async fn send_copy(member: &Member, message: &Message<'_>, retries: u32, level: Option<u32>) -> Result<()> {
    let mut text = properties::without(message.properties, &SPENT);
    if message.property(RETRY_TOPIC).is_none() {
        properties::push(&mut text, RETRY_TOPIC, message.topic);
    }
    if let Some(level) = level {
        properties::push_number(&mut text, DELAY, level);
    }
    let (text, draft) = (String::from_utf8_lossy(&text), message.draft());
    let retries = retries.saturating_add(1).min(u16::MAX.into());
    let envelope = Envelope {
        system_flag: draft.system_flag & PRODUCER_FLAGS,
        user_flag: draft.user_flag,
        retries: Some((retries, if level.is_some() { member.settings.retries_max } else { 0 })),
        ..Envelope::new(&member.group, &text, message.body, draft.born_ms)
    };
    let topic = names::retry_topic(&member.group);
    let mut outcome = Ok(());
    for queue in
        writable(&topic, &member.cluster.look_up(&topic).await?)?.iter().filter(|queue| queue.id == 0)
    {
        let response =
            member.cluster.ask(&queue.address, envelope.code(), |command| envelope.encode(command, queue));
        outcome = response.await.and_then(|response| SendResult::decode(&response)).map(drop);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_pause_is_rounded_up_to_a_level_until_the_retries_are_spent() {
        let after = |ms| level(Outcome::Retry(Some(Duration::from_millis(ms))), 0, 16);
        assert_eq!([0, 1000, 1001, 60_000, u64::MAX].map(after), [1, 1, 2, 5, 18].map(Some));
        let plain = |retries| level(Outcome::Retry(None), retries, 20);
        assert_eq!([0, 1, 19, 20].map(plain), [Some(3), Some(4), Some(22), None]);
    }
}
