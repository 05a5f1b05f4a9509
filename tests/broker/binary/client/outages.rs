//! Clients that outlive their broker.

use std::collections::BTreeSet;

use kerolox::client::{Consumer, Producer};

use super::site::{Site, next, start, text, until};
use crate::binary::nodes::Nodes;
use crate::support::process::Broker;

/// Sends and consumes ten messages, breaks something, and does the same again through the same clients.
async fn ride_out(site: &Site, mut consumer: Consumer, outage: impl AsyncFnOnce()) {
    let mut seen = BTreeSet::new();
    let mut consume = async |count| {
        while seen.len() < count {
            let delivery = next(&mut consumer).await;
            seen.insert(text(&delivery));
            delivery.ack();
        }
    };
    tokio::join!(site.send_all(0..10), consume(10));
    let send_by_key = async {
        for number in 10..20 {
            site.producer.send(&site.message(number).queue_key(number)).await.unwrap();
        }
    };
    tokio::join!(biased; outage(), send_by_key, consume(20));
    until("the member is known again", async || {
        site.admin.describe_group(&site.group).await.is_ok_and(|group| group.members.len() == 1)
    })
    .await;
    consumer.shutdown().await.unwrap();
    assert!(site.offsets().await.iter().sum::<u64>() >= 20);
}

#[tokio::test]
async fn a_restart_is_ridden_out() {
    let (host, directory) = (Nodes::new().host, tempfile::tempdir().unwrap());
    let (path, [listen, names]) =
        (directory.path().to_owned(), [20_000, 20_010].map(|port| format!("{host}:{port}")));
    let start =
        move || Broker::start(&path, &["--shards", "1", "--listen", &listen, "--namesrv-listen", &names]);
    let mut broker = Some(start());
    let site = Site::at(&broker.as_ref().unwrap().name_server, 2).await;
    ride_out(&site, site.member().orderly().connect().await.unwrap(), async || {
        broker = None;
        broker = Some(tokio::task::spawn_blocking(start).await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn a_failover_is_ridden_out() {
    let mut nodes = Nodes::formed();
    let primary = nodes.await_in_sync(3);
    let site = Site::at(&nodes.name_servers(primary), 2).await;
    ride_out(&site, site.member().connect().await.unwrap(), async || nodes.running[primary] = None).await;
}

#[tokio::test]
async fn a_send_that_finds_its_broker_dead_goes_to_another() {
    let (first, _first_directory) = start(&[]);
    let (second, _second_directory) = start(&["--broker-name", "broker-b", "--namesrv", &first.name_server]);
    let site = Site::on_two_brokers(&first.name_server).await;
    let producer = Producer::builder(&site.name_servers).connect().await.unwrap();
    let brokers_used = async || {
        let mut brokers = BTreeSet::new();
        for _ in 0..4 {
            brokers.insert(producer.send(&site.message("m")).await.unwrap().broker);
        }
        Vec::from_iter(brokers)
    };
    assert_eq!(brokers_used().await, ["broker-a", "broker-b"]);
    drop(second);
    assert_eq!(brokers_used().await, ["broker-a"]);
}
