//! The producer and the admin client.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use kerolox::client::{Admin, ErrorKind, Message, Producer, StoredMessage, Verdict};

use super::site::{Site, next, start, take, until};

#[tokio::test]
async fn single_batched_and_delayed_messages_arrive_as_they_were_sent() {
    let site = Site::new(4).await;
    let rich = site.message("rich").tag("paid").lookup_key("a").lookup_key("b").property("région", "\"eu\"");
    let single = site.producer.send(&rich.queue_key(6)).await.unwrap();
    let batch = ["x", "y"].map(|body| site.message(body).tag(body).queue_key(-6));
    let batch = site.producer.send_batch(&batch).await.unwrap();
    let places: Vec<_> = [&single, &batch[0], &batch[1]].map(|it| (it.queue, it.offset)).into();
    assert_eq!(places, [(2, 0), (2, 1), (2, 2)]);
    let mixed = site.producer.send_batch(&[site.message("x").queue_key(1), site.message("y")]).await;
    assert_eq!(mixed.unwrap_err().kind(), ErrorKind::Invalid);

    let second = Duration::from_secs(1);
    let (due, late) = (SystemTime::now() + second, site.message("late"));
    for message in [late.clone().delay(second), late.clone().deliver_at(due), late.delay_level(1)] {
        site.producer.send(&message).await.unwrap();
    }
    let (mut consumer, mut by_id) = (site.member().connect().await.unwrap(), HashMap::new());
    for _ in 0..6 {
        let delivery = next(&mut consumer).await;
        by_id.insert(delivery.id().unwrap().to_owned(), StoredMessage::clone(&delivery));
        delivery.ack();
    }
    let rich = by_id.remove(&single.id).unwrap();
    assert_eq!((rich.topic(), rich.body(), rich.tag()), (&*site.topic, &b"rich"[..], Some("paid")));
    assert_eq!((rich.broker(), rich.queue(), rich.offset(), rich.retries()), (&*single.broker, 2, 0, 0));
    assert!(rich.lookup_keys().eq(["a", "b"]) && rich.property("région") == Some("\"eu\""));
    for (receipt, body) in batch.iter().zip(["x", "y"]) {
        let message = by_id.remove(&receipt.id).unwrap();
        assert_eq!(
            (message.body(), message.tag(), message.offset()),
            (body.as_bytes(), Some(body), receipt.offset)
        );
    }
    assert_eq!(by_id.len(), 3);
    // Brokers count whole milliseconds.
    assert!(
        by_id.values().all(|it| it.body() == b"late" && it.stored_at() + Duration::from_millis(1) >= due)
    );
}

#[tokio::test]
async fn transactions_end_by_their_verdict_or_by_a_check_of_another_producer() {
    let site = Site::new(1).await;
    let (checked, mut checks) = tokio::sync::mpsc::channel(64);
    let connect = async |is_heir: bool| {
        let checked = checked.clone();
        let check = move |message: StoredMessage| {
            let verdict = match message.body() {
                b"orphan done" if is_heir => Verdict::Commit,
                b"orphan undone" if is_heir => Verdict::Rollback,
                _ => return std::future::ready(Verdict::Unknown),
            };
            checked.try_send((message.id().unwrap().to_owned(), message.topic().to_owned())).unwrap();
            std::future::ready(verdict)
        };
        Producer::builder(&site.name_servers).transactions(&site.group, check).connect().await.unwrap()
    };
    let first = connect(false).await;
    first.begin(&site.message("undone")).await.unwrap().rollback().await.unwrap();
    first.begin(&site.message("done")).await.unwrap().commit().await.unwrap();
    let mut orphans = BTreeSet::new();
    for body in ["orphan undone", "orphan done"] {
        let message = site.message(body).property("CHECK_IMMUNITY_TIME_IN_SECONDS", "1");
        orphans.insert((first.begin(&message).await.unwrap().id().to_owned(), site.topic.clone()));
    }
    drop(first);

    let (_heir, mut asked) = (connect(true).await, BTreeSet::new());
    until("both orphans are checked", async || {
        asked.extend(checks.try_recv());
        asked == orphans
    })
    .await;
    let mut consumer = site.member().connect().await.unwrap();
    assert_eq!(take(&mut consumer, 2).await, ["done", "orphan done"]);
    assert_eq!(site.admin.describe_topic(&site.topic).await.unwrap().queues[0].end_offset, 2);
    assert_eq!(site.producer.begin(&site.message("x")).await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_send_creates_its_topic_and_the_admin_lists_and_deletes() {
    let site = Site::new(1).await;
    let (admin, fresh) = (site.admin.clone(), format!("{}-fresh", site.topic));
    site.producer.send(&Message::new(&fresh, "first")).await.unwrap();
    until("the topic is listed", async || admin.topics().await.unwrap().contains(&fresh)).await;
    let queues = admin.describe_topic(&fresh).await.unwrap().queues;
    assert_eq!(queues.iter().map(|queue| queue.queue).collect::<Vec<_>>(), [0, 1, 2, 3]);

    site.send_all(["a", "b"]).await;
    let consumer = site.member().connect().await.unwrap();
    let group = admin.describe_group(&site.group).await.unwrap();
    assert_eq!(group.members, [consumer.client_id()]);
    assert!(admin.groups().await.unwrap().contains(&site.group));
    until("the lag shows", async || {
        admin.describe_group(&site.group).await.unwrap().queues.iter().map(|queue| queue.lag).sum::<u64>()
            == 2
    })
    .await;
    consumer.shutdown().await.unwrap();

    // Spawning shows that the futures are `Send`.
    let (group, topic) = (site.group.clone(), fresh.clone());
    tokio::spawn(async move { admin.delete_group(&group).await.and(admin.delete_topic(&topic).await) })
        .await
        .unwrap()
        .unwrap();
    assert_eq!(site.admin.describe_group(&site.group).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(site.admin.describe_topic(&fresh).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(Admin::connect(" ; ").await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_producer_follows_a_resize_and_an_ordered_topic_hides_one() {
    let (broker, _directory) = start(&["--auto-create-topics", "false"]);
    let site = Site::at(&broker.name_server, 1).await;
    let producer =
        Producer::builder(&site.name_servers).route_refresh(Duration::ZERO).connect().await.unwrap();
    assert_eq!(producer.send(&site.message("m").queue_key(1)).await.unwrap().queue, 0);
    site.admin.resize_topic(&site.topic, 2).await.unwrap();
    until("the key moves", async || producer.send(&site.message("m").queue_key(1)).await.unwrap().queue == 1)
        .await;

    let keyed = Message::new("ordered", "m").queue_key(13);
    assert_eq!(producer.send(&keyed).await.unwrap_err().kind(), ErrorKind::NotFound);
    site.admin.create_ordered_topic("ordered", 2, 8).await.unwrap();
    assert_eq!(producer.send(&keyed).await.unwrap().queue, 13 % 8 % 2);
    site.admin.resize_topic("ordered", 3).await.unwrap();
    until("the resize ends", async || !site.admin.describe_topic("ordered").await.unwrap().is_resizing).await;
    assert_eq!(producer.send(&keyed).await.unwrap().queue, 13 % 8 % 3);
}
