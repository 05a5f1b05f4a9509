//! A producer's cache of routes, and its choice of a queue.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::QueueKey;
use crate::client::Result;
use crate::client::raw::{Cluster, Queue, writable};

/// Beyond this, the topic that was used least recently is forgotten.
const TOPICS_MAX: usize = 4096;
/// A topic that gets no sends for this long is no longer refreshed, and is forgotten.
const IDLE_MAX: Duration = Duration::from_secs(600);
/// How long sends avoid a broker that has failed one.
const AVOID_FOR: Duration = Duration::from_secs(10);
/// However many sends fail, the name servers are asked no more often than this.
const REFRESH_GAP: Duration = Duration::from_millis(200);

/// The writable queues of each topic that a producer uses. The sender asks it for a queue and reports failures to it,
/// and a background task keeps it fresh.
#[derive(Default)]
pub struct Routes {
    cluster: Arc<Cluster>,
    cache: Mutex<Cache>,
    /// Held for a topic's first lookup, so that a burst of sends makes only one.
    first_lookup: tokio::sync::Mutex<()>,
    has_stale: Notify,
}

/// What the lock of [`Routes`] protects.
#[derive(Default)]
struct Cache {
    topics: HashMap<String, Topic>,
    /// The addresses of brokers that have failed a send, and until when to avoid each.
    avoided: HashMap<String, Instant>,
}

/// One topic's writable queues, and the state of the rotation over them.
struct Topic {
    /// Never empty.
    queues: Vec<Arc<Queue>>,
    last_index: usize,
    used: Instant,
    is_stale: bool,
}

/// The queues that a send may go to.
pub enum Target {
    Any,
    /// Any queue, but one of this broker unless it has failed a send.
    Near(String),
    Key(QueueKey),
    /// A key's queue, once an attempt has gone there. Its broker's address may change, but another queue would let
    /// the message overtake those before it.
    Same(Arc<Queue>),
}

impl Routes {
    pub fn new(cluster: Arc<Cluster>) -> Routes {
        Routes { cluster, ..Routes::default() }
    }

    pub async fn choose(&self, topic: &str, target: &Target) -> Result<Arc<Queue>> {
        if let Some(queue) = self.cache().choose(topic, target) {
            return Ok(queue);
        }
        let _alone = self.first_lookup.lock().await;
        if let Some(queue) = self.cache().choose(topic, target) {
            return Ok(queue);
        }
        let queues = self.cluster.send_queues(topic).await?;
        let mut cache = self.cache();
        cache.insert(topic, queues);
        Ok(cache.choose(topic, target).expect("it was just put there"))
    }

    /// Steers sends away from the queue's broker, and has the route fetched early. Returns whether the topic has a
    /// broker left that has not failed.
    pub fn report_failure(&self, queue: &Queue) -> bool {
        let mut cache = self.cache();
        let Cache { topics, avoided } = &mut *cache;
        avoided.insert(queue.address.clone(), Instant::now() + AVOID_FOR);
        let Some(topic) = topics.get_mut(&queue.topic) else { return false };
        topic.is_stale = true;
        self.has_stale.notify_one();
        topic.queues.iter().any(|queue| !avoided.contains_key(&queue.address))
    }

    /// Runs for as long as the producer. A failed lookup leaves the old route in place.
    pub async fn keep_fresh(self: Arc<Self>, interval: Duration) {
        let mut due = Instant::now() + interval;
        loop {
            let _ = timeout_at(due, self.has_stale.notified()).await;
            let is_due = Instant::now() >= due;
            if is_due {
                due = Instant::now() + interval;
            } else {
                self.cluster.switch_name_server();
            }
            let stale = self.cache().take_stale(is_due);
            for name in stale {
                match self.cluster.look_up(&name).await.and_then(|route| writable(&name, &route)) {
                    Ok(queues) => {
                        if let Some(topic) = self.cache().topics.get_mut(&name) {
                            topic.queues = queues.into_iter().map(Arc::new).collect();
                        }
                    }
                    Err(error) => tracing::debug!("keeping the old route of topic {name}: {error}"),
                }
            }
            sleep(REFRESH_GAP).await;
        }
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().expect("no holder panics")
    }
}

impl Cache {
    /// `None` if the topic has no route here.
    fn choose(&mut self, topic: &str, target: &Target) -> Option<Arc<Queue>> {
        let (topic, now) = (self.topics.get_mut(topic)?, Instant::now());
        topic.used = now;
        self.avoided.retain(|_, until| *until > now);
        let queues = &topic.queues;
        if let Target::Near(broker) = target
            && let Some(queue) = queues.iter().find(|queue| queue.broker == *broker)
            && !self.avoided.contains_key(&queue.address)
        {
            return Some(queue.clone());
        }
        Some(match target {
            Target::Key(key) => queues[key.index(queues.len())].clone(),
            Target::Same(old) => match queues.iter().find(|queue| queue.broker == old.broker) {
                Some(sibling) => Arc::new(Queue { id: old.id, ..Queue::clone(sibling) }),
                None => old.clone(),
            },
            Target::Any | Target::Near(_) => {
                let next = (topic.last_index + 1) % queues.len();
                let mut candidates = (next..queues.len()).chain(0..next);
                topic.last_index =
                    candidates.find(|&at| !self.avoided.contains_key(&queues[at].address)).unwrap_or(next);
                queues[topic.last_index].clone()
            }
        })
    }

    fn insert(&mut self, name: &str, queues: Vec<Queue>) {
        if self.topics.len() >= TOPICS_MAX
            && let Some((oldest, _)) = self.topics.iter().min_by_key(|(_, topic)| topic.used)
        {
            self.topics.remove(&oldest.clone());
        }
        // Short-lived producers must not all begin at the first queue.
        let last_index = fastrand::usize(..queues.len());
        let queues = queues.into_iter().map(Arc::new).collect();
        self.topics
            .insert(name.to_owned(), Topic { queues, last_index, used: Instant::now(), is_stale: false });
    }

    fn take_stale(&mut self, is_due: bool) -> BTreeSet<String> {
        self.topics.retain(|_, topic| topic.used.elapsed() < IDLE_MAX);
        let mut stale = BTreeSet::new();
        for (name, topic) in &mut self.topics {
            if std::mem::take(&mut topic.is_stale) || is_due {
                stale.insert(name.clone());
            }
        }
        stale
    }
}
