//! Manages topics and groups.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::raw::{Cluster, OrNone, REQUEST_MAX, ResetTo, Scope, group_field};
use super::{Error, Position, Security, epoch_ms};
use crate::model::{Phase, QueueProgress, QueueState, names};
use crate::wire::{request, response};

const ROUTE_POLL: Duration = Duration::from_millis(50);

/// Manages the topics and groups of every broker that the name servers know. Clones share their connections.
///
/// If they know several clusters, as when Kerolox shares RocketMQ's name servers, reads cover them all, but a change
/// fails as [`Invalid`](super::ErrorKind::Invalid) until [`Admin::in_cluster`] or [`Admin::on_broker`] says which is meant.
///
/// Nothing is retried, and every request can safely be repeated.
///
/// ```no_run
/// # async fn run() -> Result<(), kerolox::client::Error> {
/// let admin = kerolox::client::Admin::connect("127.0.0.1:9876").await?;
/// let group = admin.describe_group("shipping").await?;
/// let lag: u64 = group.queues.iter().map(|queue| queue.lag).sum();
/// println!("{} members, {lag} messages behind", group.members.len());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Admin {
    cluster: Arc<Cluster>,
}

/// See [`Admin::describe_topic`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicInfo {
    /// Sorted by broker and id.
    pub queues: Vec<TopicQueue>,
    /// Those that a resize has taken out of the route, for as long as they hold messages. Sorted in the same way.
    pub retired_queues: Vec<TopicQueue>,
    /// Whether a resize is still under way on any broker.
    pub is_resizing: bool,
}

/// One queue of a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicQueue {
    /// The name of its broker.
    pub broker: String,
    /// Its id on that broker.
    pub queue: u32,
    /// The offset of its oldest retained message.
    pub first_offset: u64,
    /// The offset that its next message will get.
    pub end_offset: u64,
}

/// See [`Admin::describe_group`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// The client ids of those that are online, sorted.
    pub members: Vec<String>,
    /// Sorted by topic, broker and id. Those of the group's retry topic are among them.
    pub queues: Vec<GroupQueue>,
}

/// How far a group is in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupQueue {
    /// The queue's topic.
    pub topic: String,
    /// The name of its broker.
    pub broker: String,
    /// Its id on that broker.
    pub queue: u32,
    /// The first offset that the group has not consumed, or 0 if it has committed none.
    pub offset: u64,
    /// From there to the queue's end, whether the group's filter wants those messages or not.
    pub lag: u64,
}

impl Admin {
    /// Fails unless one of the name servers can be reached.
    pub async fn connect(name_servers: impl Into<String>) -> Result<Admin, Error> {
        Admin::connect_with(name_servers, Security::default()).await
    }

    /// The same with an account, TLS, or both.
    pub async fn connect_with(name_servers: impl Into<String>, security: Security) -> Result<Admin, Error> {
        Ok(Admin { cluster: Arc::new(Cluster::connect(&name_servers.into(), security, None).await?) })
    }

    /// An admin that reads and changes only the brokers of this cluster, over the same connections.
    pub fn in_cluster(&self, cluster: impl Into<String>) -> Admin {
        let scope = Scope { cluster: Some(cluster.into()), ..self.cluster.scope().clone() };
        Admin { cluster: Arc::new(self.cluster.scoped(scope)) }
    }

    /// An admin that reads and changes only the broker with this name, over the same connections.
    pub fn on_broker(&self, broker: impl Into<String>) -> Admin {
        let scope = Scope { broker: Some(broker.into()), ..self.cluster.scope().clone() };
        Admin { cluster: Arc::new(self.cluster.scoped(scope)) }
    }

    /// The topics of applications, sorted: no retry, dead-letter or other topic of the protocol.
    pub async fn topics(&self) -> Result<Vec<String>, Error> {
        let mut topics = self.cluster.topics().await?;
        topics.retain(|topic| !names::is_system_topic(topic));
        topics.sort_unstable();
        Ok(topics)
    }

    /// Gives the topic this many queues on every broker, and waits until it has a route.
    ///
    /// If it exists with another count, Kerolox resizes it. Apache RocketMQ just sets the count, which can strand
    /// messages. An ordered topic stays on its one broker.
    pub async fn create_topic(&self, topic: &str, queues: u32) -> Result<(), Error> {
        let brokers = self.cluster.put_topic(checked(topic, queues)?, queues.into()).await?;
        self.await_route(topic, &brokers).await
    }

    /// Creates a topic that keeps each [`QueueKey`](super::QueueKey) in order across resizes. It lives on one broker,
    /// and can never have more queues than `slots`. Only Kerolox has these.
    pub async fn create_ordered_topic(&self, topic: &str, queues: u32, slots: u32) -> Result<(), Error> {
        let brokers =
            self.cluster.put_ordered_topic(checked(topic, queues)?, queues.into(), slots.into()).await?;
        self.await_route(topic, &brokers).await
    }

    /// Starts a resize, which loses no message. [`TopicInfo::is_resizing`] tells when it is over. Only Kerolox can
    /// do this.
    pub async fn resize_topic(&self, topic: &str, queues: u32) -> Result<(), Error> {
        self.cluster.resize_topic(checked(topic, queues)?, queues.into(), false).await.map(drop)
    }

    /// The topic's queues.
    pub async fn describe_topic(&self, topic: &str) -> Result<TopicInfo, Error> {
        let mut info = TopicInfo { queues: Vec::new(), retired_queues: Vec::new(), is_resizing: false };
        for host in self.cluster.describe_topic(topic).await? {
            info.is_resizing |= host.status.phase != Phase::Steady;
            for status in &host.status.queues {
                let queue = TopicQueue {
                    broker: host.broker.clone(),
                    queue: status.id,
                    first_offset: status.min_offset.0,
                    end_offset: status.max_offset.0,
                };
                if status.state != QueueState::Retired {
                    info.queues.push(queue);
                } else if status.min_offset < status.max_offset {
                    info.retired_queues.push(queue);
                }
            }
        }
        Ok(info)
    }

    /// Deletes the topic with its messages.
    pub async fn delete_topic(&self, topic: &str) -> Result<(), Error> {
        self.cluster.delete_topic(topic).await.map(drop)
    }

    /// The consumer groups, sorted.
    pub async fn groups(&self) -> Result<Vec<String>, Error> {
        Ok(self.cluster.groups().await?.into_iter().collect())
    }

    /// The group's members and offsets. A group that has neither counts as not found.
    pub async fn describe_group(&self, group: &str) -> Result<GroupInfo, Error> {
        let (mut members, mut queues) = (BTreeSet::new(), Vec::new());
        for (_, address) in self.cluster.primaries().await? {
            // A broker answers with a system error if the group has no members.
            let online = self.cluster.group_members(&address, group).await.none_if(response::SYSTEM_ERROR)?;
            members.extend(online.unwrap_or_default());
            let response = self.cluster.ask(&address, request::GROUP_PROGRESS, group_field(group)).await;
            let Some(response) = response.none_if(response::GROUP_NOT_EXIST)? else { continue };
            let table = response.offset_table::<QueueProgress>(&format!("the offsets of group {group}"))?;
            queues.extend(table.into_iter().map(|(queue, progress)| GroupQueue {
                topic: queue.topic,
                broker: queue.broker_name,
                queue: queue.queue_id,
                offset: progress.consumer_offset,
                lag: progress.broker_offset.saturating_sub(progress.consumer_offset),
            }));
        }
        if members.is_empty() && queues.is_empty() {
            return Err(Error::empty_group(group));
        }
        queues.sort_by(|a, b| (&a.topic, &a.broker, a.queue).cmp(&(&b.topic, &b.broker, b.queue)));
        Ok(GroupInfo { members: members.into_iter().collect(), queues })
    }

    /// Moves the group on every queue of the topic. Members that are online follow at their next pull.
    pub async fn reset_group(&self, group: &str, topic: &str, to: Position) -> Result<(), Error> {
        let to = match to {
            Position::First => ResetTo::Time(0),
            Position::Last => ResetTo::End,
            Position::Time(time) => ResetTo::Time(epoch_ms(time)),
        };
        self.cluster.reset_group(group, topic, to).await.map(drop)
    }

    /// Deletes the group with its offsets, retries and dead letters. Stop its members first, or they create it again.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        self.cluster.delete_group(names::check_group(group).map_err(Error::invalid)?).await.map(drop)
    }

    /// A producer that found no route would hash its keys into the four queues of a topic that is yet to be created.
    /// One that found only some of the brokers would hash them into too few.
    async fn await_route(&self, topic: &str, brokers: &[String]) -> Result<(), Error> {
        let deadline = Instant::now() + REQUEST_MAX;
        loop {
            let route = self.cluster.look_up_in_scope(topic).await;
            let is_whole = route.as_ref().is_ok_and(|route| {
                brokers.iter().all(|name| route.queue_datas.iter().any(|it| it.broker_name == *name))
            });
            if is_whole || Instant::now() >= deadline {
                return route.map(drop);
            }
            sleep(ROUTE_POLL).await;
        }
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}

fn checked(topic: &str, queues: u32) -> Result<&str, Error> {
    if queues == 0 {
        return Err(Error::Invalid("a topic needs at least one queue".into()));
    }
    names::check_topic(topic).map_err(Error::invalid)
}
