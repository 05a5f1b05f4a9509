//! A broker with a topic and a group of the test's own.

use std::time::{Duration, Instant};

use kerolox::client::{
    Admin, Consumer, ConsumerBuilder, Delivery, Filter, LeaseConsumer, LeaseConsumerBuilder, Message,
    Position, Producer, StoredMessage,
};
use tempfile::TempDir;

use crate::support::process::Broker;

/// Only a hang takes this long, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub struct Site {
    pub name_servers: String,
    pub topic: String,
    pub group: String,
    pub admin: Admin,
    pub producer: Producer,
    _own: Option<(Broker, TempDir)>,
}

impl Site {
    /// On a new broker, or on the one behind the name server in `EXTERNAL_NAMESRV`, which may be Apache's.
    pub async fn new(queues: u32) -> Site {
        match std::env::var("EXTERNAL_NAMESRV") {
            Ok(name_servers) => Site::at(&name_servers, queues).await,
            Err(_) => {
                let (broker, directory) = start(&[]);
                let site = Site::at(&broker.name_server, queues).await;
                Site { _own: Some((broker, directory)), ..site }
            }
        }
    }

    pub async fn at(name_servers: &str, queues: u32) -> Site {
        let (topic, group) = (format!("t{}", fastrand::u64(..)), format!("g{}", fastrand::u64(..)));
        let admin = Admin::connect(name_servers).await.unwrap();
        admin.create_topic(&topic, queues).await.unwrap();
        let producer = Producer::builder(name_servers).send_timeout(PATIENCE).connect().await.unwrap();
        Site { name_servers: name_servers.to_owned(), topic, group, admin, producer, _own: None }
    }

    /// With one queue on each of the two brokers behind these name servers.
    pub async fn on_two_brokers(name_servers: &str) -> Site {
        let site = Site::at(name_servers, 1).await;
        until("both brokers have the topic", async || {
            site.admin.create_topic(&site.topic, 1).await.unwrap();
            site.admin.describe_topic(&site.topic).await.unwrap().queues.len() == 2
        })
        .await;
        site
    }

    pub fn message(&self, body: impl ToString) -> Message {
        Message::new(&self.topic, body.to_string())
    }

    pub async fn send_all(&self, bodies: impl IntoIterator<Item = impl ToString>) {
        for body in bodies {
            self.producer.send(&self.message(body)).await.unwrap();
        }
    }

    /// Sends four messages whose tags are their bodies, with the `amount`s 0 to 3. "Aa" and "BB" have the same hash.
    pub async fn send_tagged(&self) {
        for (amount, tag) in ["Aa", "BB", "c", "d"].into_iter().enumerate() {
            self.producer
                .send(&self.message(tag).tag(tag).property("amount", amount.to_string()))
                .await
                .unwrap();
        }
    }

    /// Its leases outlast any test.
    pub fn leaser(&self) -> LeaseConsumerBuilder {
        let builder = LeaseConsumer::builder(&self.name_servers, &self.group);
        builder.subscribe(&self.topic, Filter::all()).lease_time(PATIENCE * 2)
    }

    /// A consumer of the group's dead letters.
    pub async fn undertaker(&self) -> Consumer {
        let builder = Consumer::builder(&self.name_servers, format!("{}-undertaker", self.group));
        let builder = builder.subscribe(format!("%DLQ%{}", self.group), Filter::all());
        builder.start_at(Position::First).connect().await.unwrap()
    }

    pub fn member(&self) -> ConsumerBuilder {
        let builder = Consumer::builder(&self.name_servers, &self.group);
        builder.subscribe(&self.topic, Filter::all()).start_at(Position::First)
    }

    /// The group's committed offsets on the topic.
    pub async fn offsets(&self) -> Vec<u64> {
        let queues = self.admin.describe_group(&self.group).await.unwrap().queues;
        queues.iter().filter(|queue| queue.topic == self.topic).map(|queue| queue.offset).collect()
    }
}

pub fn start(args: &[&str]) -> (Broker, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    (Broker::start(directory.path(), &[&["--shards", "1"], args].concat()), directory)
}

pub async fn next(consumer: &mut Consumer) -> Delivery {
    tokio::time::timeout(PATIENCE, consumer.recv()).await.expect("no message came").unwrap()
}

pub fn text(message: &StoredMessage) -> String {
    String::from_utf8(message.body().to_vec()).unwrap()
}

/// The next bodies, each acknowledged.
pub async fn take(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let mut bodies = Vec::new();
    for _ in 0..count {
        let delivery = next(consumer).await;
        bodies.push(text(&delivery));
        delivery.ack();
    }
    bodies
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
