//! Works out why a consumer group is behind on a topic.

use std::time::Duration;

/// How a group is doing on one topic. The rates are those of the last minute.
#[derive(Clone, Default)]
pub struct Reading {
    pub members: usize,
    pub is_forbidden: bool,
    pub stored_per_second: f64,
    pub pulled_per_second: f64,
    /// How many messages make up that rate.
    pub pulled: u64,
    /// How fast the group's offsets move, if that is known yet.
    pub advance_per_second: Option<f64>,
    /// The members share all queues, since they lease.
    pub has_leases: bool,
    pub queues: Vec<QueueLag>,
}

/// How a group is doing on one queue.
#[derive(Clone, Default)]
pub struct QueueLag {
    pub id: u32,
    /// The first offset that the group has not finished.
    pub offset: u64,
    pub lag: u64,
    /// How many of those the members hold, by a pull or by a lease.
    pub held: u64,
    /// How long the message at `offset` has been stored.
    pub waited: Duration,
}

/// The likeliest reason for a lag.
#[derive(Debug, PartialEq)]
pub enum Cause {
    /// The group's settings or the topic's permission turn its consumers away.
    Forbidden,
    Offline,
    /// The lag is only what is on its way.
    KeepingUp,
    /// The group does not move, and its members hold messages.
    Unfinished,
    /// The group does not move, and its members take no messages.
    NotTaking,
    /// Most of the lag is in this queue, which only one member can pull.
    OneQueue(u32),
    TooSlow,
    CatchingUp(Duration),
}

/// Stock consumers commit their offsets every 5 s, so a message can seem unfinished for that long and a little more.
const IN_FLIGHT: Duration = Duration::from_secs(10);
/// The share of the lag that makes one queue its cause.
const ONE_QUEUE_SHARE: f64 = 0.8;

impl Reading {
    pub fn lag(&self) -> u64 {
        self.queues.iter().map(|queue| queue.lag).sum()
    }

    pub fn oldest(&self) -> Option<&QueueLag> {
        self.queues.iter().filter(|queue| queue.lag > 0).max_by_key(|queue| queue.waited)
    }

    /// Of the queues in which the members hold messages, the one that has waited longest.
    pub fn oldest_held(&self) -> Option<&QueueLag> {
        self.queues.iter().filter(|queue| queue.lag > 0 && queue.held > 0).max_by_key(|queue| queue.waited)
    }

    /// The messages that the group gets through in a second. Until its offsets have been watched for a while, it is judged by
    /// its deliveries. Those say nothing if the members still hold them all, or hold all that waits in the oldest queue.
    pub fn pace(&self) -> f64 {
        let held: u64 = self.queues.iter().map(|queue| queue.held).sum();
        let is_all_held = held >= self.pulled || self.oldest().is_some_and(|queue| queue.held >= queue.lag);
        self.advance_per_second.unwrap_or(if is_all_held { 0.0 } else { self.pulled_per_second })
    }

    /// `None` if there is no lag.
    pub fn cause(&self) -> Option<Cause> {
        let (oldest, lag) = (self.oldest()?, self.lag());
        let longest = self.queues.iter().max_by_key(|queue| queue.lag)?;
        let (pace, gain) = (self.pace(), self.pace() - self.stored_per_second);
        let is_in_one_queue = self.queues.len() > 1 && longest.lag as f64 >= ONE_QUEUE_SHARE * lag as f64;
        Some(if self.is_forbidden {
            Cause::Forbidden
        } else if self.members == 0 {
            Cause::Offline
        } else if oldest.waited < IN_FLIGHT {
            Cause::KeepingUp
        } else if pace == 0.0 && (self.oldest_held().is_some() || self.pulled > 0) {
            Cause::Unfinished
        } else if pace == 0.0 {
            Cause::NotTaking
        } else if is_in_one_queue && !self.has_leases {
            Cause::OneQueue(longest.id)
        } else if gain <= 0.0 {
            Cause::TooSlow
        } else {
            Cause::CatchingUp(Duration::from_secs((lag as f64 / gain) as u64))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn each_way_to_lag_gets_its_own_cause() {
        let cause = |change: fn(&mut Reading)| {
            let queue = |id| QueueLag { id, offset: 7, lag: 600, held: 32, waited: MINUTE / (1 + id) };
            let (stored_per_second, pulled_per_second, queues) = (20.0, 10.0, vec![queue(0), queue(1)]);
            let mut reading = Reading {
                members: 1,
                pulled: 600,
                stored_per_second,
                pulled_per_second,
                queues,
                ..Reading::default()
            };
            change(&mut reading);
            reading.cause()
        };
        let unfinished = Some(Cause::Unfinished);
        assert_eq!(cause(|it| it.queues.iter_mut().for_each(|queue| queue.lag = 0)), None);
        assert_eq!(cause(|_| {}), Some(Cause::TooSlow));
        assert_eq!(cause(|it| it.is_forbidden = true), Some(Cause::Forbidden));
        assert_eq!(cause(|it| it.members = 0), Some(Cause::Offline));
        assert_eq!(
            cause(|it| it.queues.iter_mut().for_each(|queue| queue.waited /= 10)),
            Some(Cause::KeepingUp)
        );
        assert_eq!(cause(|it| it.queues[0].held = 600), unfinished);
        assert_eq!(cause(|it| (it.pulled, it.pulled_per_second) = (0, 0.0)), unfinished);
        assert_eq!(
            cause(|it| (it.pulled, it.queues[0].held, it.queues[1].held) = (0, 0, 0)),
            Some(Cause::NotTaking)
        );
        // A consumer hangs on the first message that it was given, which is not the oldest.
        assert_eq!(cause(|it| (it.pulled, it.queues[0].held, it.queues[1].held) = (1, 0, 1)), unfinished);
        assert_eq!(cause(|it| (it.advance_per_second, it.queues[0].held) = (Some(0.0), 0)), unfinished);
        // A slow consumer can have all of its backlog in its buffer, and one with a filter passes more than it is sent.
        assert_eq!(
            cause(|it| (it.advance_per_second, it.queues[0].held) = (Some(5.0), 600)),
            Some(Cause::TooSlow)
        );
        assert_eq!(cause(|it| it.advance_per_second = Some(40.0)), Some(Cause::CatchingUp(MINUTE)));
        assert_eq!(cause(|it| it.queues[1].lag = 10_000), Some(Cause::OneQueue(1)));
        assert_eq!(cause(|it| it.pulled_per_second = 40.0), Some(Cause::CatchingUp(MINUTE)));
    }
}
