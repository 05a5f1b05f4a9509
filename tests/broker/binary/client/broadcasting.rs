//! Members of a broadcast group.

use std::path::Path;
use std::time::Duration;

use kerolox::client::{Consumer, ConsumerBuilder, ErrorKind, Filter, Message};

use super::site::{Site, next, start, take, text, until};

/// It has the default start, which is the end.
fn member(site: &Site, directory: &Path) -> ConsumerBuilder {
    Consumer::builder(&site.name_servers, &site.group)
        .subscribe(&site.topic, Filter::all())
        .broadcast(directory)
}

async fn take_sorted(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let mut bodies = take(consumer, count).await;
    bodies.sort();
    bodies
}

#[tokio::test]
async fn every_member_gets_every_message_and_goes_on_after_a_restart() {
    let (site, directory) = (Site::new(1).await, tempfile::tempdir().unwrap());
    let [one, other] = ["one", "other"].map(|name| member(&site, &directory.path().join(name)));
    site.send_all(["old"]).await;
    until("the old message is in its queue", async || {
        site.admin.describe_topic(&site.topic).await.unwrap().queues[0].end_offset == 1
    })
    .await;
    let mut first = one.clone().shutdown_grace(Duration::ZERO).connect().await.unwrap();
    let mut second = other.orderly().connect().await.unwrap();
    site.send_all(0..3).await;
    assert_eq!(take(&mut second, 3).await, ["0", "1", "2"]);
    assert_eq!(take(&mut first, 1).await, ["0"]);
    let (unfinished, id) = (next(&mut first).await, first.client_id().to_owned());
    assert_eq!(take(&mut first, 1).await, ["2"]);
    first.shutdown().await.unwrap();
    drop(unfinished);

    site.send_all(["while away"]).await;
    let mut first = one.connect().await.unwrap();
    assert_eq!(first.client_id(), id);
    assert_eq!(take(&mut first, 3).await, ["1", "2", "while away"]);
    assert_eq!(take(&mut second, 1).await, ["while away"]);
}

#[tokio::test]
async fn a_topic_that_appears_while_a_member_is_away_is_read_from_its_start() {
    let (site, directory) = (Site::new(1).await, tempfile::tempdir().unwrap());
    let late = format!("{}-late", site.topic);
    let builder = member(&site, directory.path()).subscribe(&late, Filter::all());
    builder.clone().connect().await.unwrap().shutdown().await.unwrap();
    site.admin.create_topic(&late, 2).await.unwrap();
    for key in 0..2 {
        site.producer.send(&Message::new(&late, key.to_string()).queue_key(key)).await.unwrap();
    }
    assert_eq!(take_sorted(&mut builder.connect().await.unwrap(), 2).await, ["0", "1"]);
}

#[tokio::test]
async fn a_member_retries_by_itself_and_then_makes_a_dead_letter() {
    let (site, directory) = (Site::new(1).await, tempfile::tempdir().unwrap());
    let mut consumer = member(&site, directory.path()).max_retries(1).connect().await.unwrap();
    site.send_all(["bad"]).await;
    for retries in 0..2 {
        let delivery = next(&mut consumer).await;
        assert_eq!((text(&delivery), delivery.retries(), delivery.offset()), ("bad".into(), retries, 0));
        delivery.retry_after(Duration::ZERO);
    }
    consumer.shutdown().await.unwrap();
    assert_eq!(take(&mut site.undertaker().await, 1).await, ["bad"]);
}

#[tokio::test]
async fn a_directory_that_cannot_be_trusted_is_refused() {
    let (site, directory) = (Site::new(1).await, tempfile::tempdir().unwrap());
    let refusal = async |builder: ConsumerBuilder| {
        let error = builder.connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Storage);
        error.to_string()
    };
    let (path, file) = (directory.path(), directory.path().join("offsets.json"));
    let running = member(&site, path).connect().await.unwrap();
    assert!(refusal(member(&site, path)).await.contains("another member uses it"));
    running.shutdown().await.unwrap();

    let stranger = Consumer::builder(&site.name_servers, "other").subscribe(&site.topic, Filter::all());
    assert!(refusal(stranger.broadcast(path)).await.contains("not other"));
    assert!(refusal(member(&site, &file)).await.contains("offsets.json"));
    std::fs::write(&file, "{\"group\":").unwrap();
    assert!(refusal(member(&site, path)).await.contains("is damaged"));
}

#[tokio::test]
async fn a_member_that_loses_its_directory_goes_on_from_what_it_told_the_broker() {
    let (broker, data) = start(&[]);
    let site = Site::at(&broker.name_server, 1).await;
    let (lost, new) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let builder = member(&site, lost.path()).client_id("cache-1").shutdown_grace(Duration::ZERO);
    let mut consumer = builder.connect().await.unwrap();
    site.send_all(0..3).await;
    assert_eq!(take(&mut consumer, 1).await, ["0"]);
    // The member has pulled this one, so only its answer can tell the broker that it is not done with.
    let unfinished = next(&mut consumer).await;
    let dump = ["log", "dump", "--kind", "offset", "--json", "--data-dir", data.path().to_str().unwrap()];
    until("the broker has asked", async || broker.stdout(&dump).contains(r#""offset":1,"#)).await;
    consumer.shutdown().await.unwrap();
    drop(unfinished);

    let mut consumer = member(&site, new.path()).client_id("cache-1").connect().await.unwrap();
    assert_eq!(take(&mut consumer, 2).await, ["1", "2"]);
}
