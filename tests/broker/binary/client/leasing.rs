//! The consumer that leases its messages.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use kerolox::client::{ErrorKind, Filter, Lease, LeaseConsumer, Position};

use super::site::{PATIENCE, Site, next, start, text};
use crate::binary::nodes::Nodes;
use crate::support::link::{Link, Request};

const SHORT: Duration = Duration::from_secs(1);

async fn leases(consumer: &mut LeaseConsumer, count: usize) -> Vec<Lease> {
    let mut all = Vec::new();
    while all.len() < count {
        let more = tokio::time::timeout(PATIENCE, consumer.receive(count - all.len())).await;
        all.extend(more.expect("no message came").unwrap());
    }
    all
}

async fn lease(consumer: &mut LeaseConsumer) -> Lease {
    leases(consumer, 1).await.remove(0)
}

/// The bodies, sorted. Each is acknowledged.
async fn acknowledge(leases: Vec<Lease>) -> Vec<String> {
    let mut bodies = Vec::new();
    for lease in leases {
        bodies.push(text(&lease));
        lease.ack().await.unwrap();
    }
    bodies.sort();
    bodies
}

#[tokio::test]
async fn members_share_a_queue_and_only_what_is_not_acknowledged_comes_again() {
    let site = Site::new(1).await;
    site.send_all(0..4).await;
    let (mut first, mut second) =
        (site.leaser().connect().await.unwrap(), site.leaser().connect().await.unwrap());
    let mut held = leases(&mut first, 2).await;
    assert_eq!(acknowledge(leases(&mut second, 2).await).await, ["2", "3"]);

    // The acknowledgement needs the handle that the extension has returned.
    held[0].extend(PATIENCE * 2).await.unwrap();
    held[1].extend(SHORT).await.unwrap();
    first.shutdown().await.unwrap();
    held.remove(0).ack().await.unwrap();
    let again = lease(&mut second).await;
    assert_eq!((text(&again), again.retries(), again.topic()), ("1".into(), 1, &*site.topic));
    again.ack().await.unwrap();
    site.send_all(["last"]).await;
    assert_eq!(acknowledge(leases(&mut second, 1).await).await, ["last"]);
}

/// Apache's broker says that any acknowledgement has succeeded, so only time shows whether a handle was right.
#[tokio::test]
async fn a_message_stays_away_once_it_is_acknowledged_or_extended() {
    let site = Site::new(2).await;
    site.send_all(["acknowledged", "acknowledged late", "extended", "clock"]).await;
    let mut consumer = site.leaser().lease_time(SHORT * 2).connect().await.unwrap();
    let (mut extended, mut settled, mut laps) = (Vec::new(), BTreeSet::new(), 0);
    // The clock's lease runs out once more after all the others are settled. On a busy machine they too can
    // run out first.
    while laps < 2 {
        let mut lease = lease(&mut consumer).await;
        let body = text(&lease);
        assert!(!settled.contains(&body), "{body} came again");
        let outcome = match &*body {
            "clock" => {
                laps += usize::from(settled.len() == 3);
                continue;
            }
            "acknowledged late" if lease.retries() == 0 => continue,
            "extended" => lease.extend(PATIENCE * 2).await.map(|()| extended.push(lease)),
            _ => lease.ack().await,
        };
        if outcome.is_ok() {
            settled.insert(body);
        }
    }
}

#[tokio::test]
async fn a_leased_message_is_retried_and_ends_as_a_dead_letter() {
    let site = Site::new(1).await;
    let sent = site.producer.send(&site.message("bad")).await.unwrap();
    let mut consumer = site.leaser().max_retries(1).connect().await.unwrap();
    for retries in 0..2 {
        let lease = lease(&mut consumer).await;
        assert_eq!((lease.id(), lease.retries()), (Some(&*sent.id), retries));
        lease.retry_after(Duration::ZERO).await.unwrap();
    }
    assert_eq!(next(&mut site.undertaker().await).await.id(), Some(&*sent.id));

    let reader = LeaseConsumer::builder(&site.name_servers, format!("{}-reader", site.group)).max_retries(0);
    let mut reader = reader.subscribe(format!("%DLQ%{}", site.group), Filter::all()).connect().await.unwrap();
    let letter = lease(&mut reader).await;
    assert!(
        letter.id() == Some(&*sent.id) && letter.retries() > 0,
        "a dead letter is read whatever its retries"
    );
}

#[tokio::test]
async fn filters_select_what_is_leased() {
    let site = Site::new(1).await;
    site.send_tagged().await;
    for (suffix, filter, expected) in [
        ("tags", Filter::tags(["BB", "c"]), ["BB", "c"]),
        ("sql", Filter::sql("amount > 0 AND TAGS <> 'c'"), ["BB", "d"]),
    ] {
        let builder = LeaseConsumer::builder(&site.name_servers, format!("{}-{suffix}", site.group));
        let mut consumer = builder.subscribe(&site.topic, filter).connect().await.unwrap();
        assert_eq!(acknowledge(leases(&mut consumer, 2).await).await, expected);
    }
}

#[tokio::test]
async fn a_group_that_moves_to_leases_still_gets_its_retries() {
    let site = Site::new(1).await;
    site.send_all(["failed"]).await;
    let mut puller = site.member().connect().await.unwrap();
    let delivery = next(&mut puller).await;
    delivery.retry_after(SHORT);
    puller.shutdown().await.unwrap();
    let retry = lease(&mut site.leaser().connect().await.unwrap()).await;
    assert_eq!((text(&retry), retry.retries(), retry.topic()), ("failed".into(), 1, &*site.topic));
    retry.ack().await.unwrap();
}

#[tokio::test]
async fn bad_settings_for_leases_are_invalid() {
    let site = Site::new(1).await;
    let day = Duration::from_secs(86_400);
    for builder in [
        site.leaser().lease_time(Duration::ZERO),
        site.leaser().lease_time(day),
        site.leaser().start_at(Position::Time(SystemTime::now())),
        LeaseConsumer::builder(&site.name_servers, &site.group),
    ] {
        assert_eq!(builder.connect().await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    let mut consumer = site.leaser().connect().await.unwrap();
    for count in [0, 33] {
        assert_eq!(consumer.receive(count).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    site.send_all(["m"]).await;
    assert_eq!(lease(&mut consumer).await.extend(day).await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_stale_handle_is_refused_and_a_body_that_cannot_be_inflated_is_set_aside() {
    let (broker, _directory) = start(&[]);
    let site = Site::at(&broker.name_server, 1).await;
    broker.connect().ok(&Request::send(&site.topic, 0, "no zlib").with("f", 1));
    site.send_all(["good"]).await;
    let mut consumer = site.leaser().connect().await.unwrap();
    assert_eq!(consumer.receive(1).await.unwrap_err().kind(), ErrorKind::Malformed);
    let mut stale = lease(&mut consumer).await;
    stale.extend(Duration::ZERO).await.unwrap();
    let fresh = lease(&mut consumer).await;
    assert_eq!(stale.ack().await.unwrap_err().code(), Some(208));
    assert_eq!(acknowledge(vec![fresh]).await, ["good"]);
    assert_eq!(site.offsets().await, [2]);
    assert_eq!(site.undertaker().await.recv().await.unwrap_err().kind(), ErrorKind::Malformed);
}

#[tokio::test]
async fn leases_come_from_every_broker_and_those_that_nobody_takes_go_back() {
    let (first, _first_directory) = start(&[]);
    let (_second, _second_directory) = start(&["--broker-name", "broker-b", "--namesrv", &first.name_server]);
    let site = Site::on_two_brokers(&first.name_server).await;
    site.send_all(0..2).await;
    let mut consumer = site.leaser().connect().await.unwrap();
    let both = leases(&mut consumer, 2).await;
    assert_eq!(
        BTreeSet::from_iter(both.iter().map(|it| it.broker())),
        BTreeSet::from(["broker-a", "broker-b"])
    );
    acknowledge(both).await;
    consumer.shutdown().await.unwrap();

    // The receives of a call that is cancelled stay open, and get the next messages.
    let mut idle = site.leaser().lease_time(SHORT * 2).connect().await.unwrap();
    assert!(tokio::time::timeout(SHORT / 4, idle.receive(1)).await.is_err());
    site.send_all(2..4).await;
    let returned = leases(&mut site.leaser().connect().await.unwrap(), 2).await;
    assert_eq!(acknowledge(returned).await, ["2", "3"]);
}

#[tokio::test]
async fn leases_and_timers_are_settled_across_a_failover() {
    let mut nodes = Nodes::formed();
    let primary = nodes.await_in_sync(3);
    let site = Site::at(&nodes.name_servers(primary), 1).await;
    site.send_all(["acknowledged", "extended"]).await;
    let timer = site.producer.send(&site.message("timer").delay(PATIENCE * 10)).await.unwrap();
    let mut consumer = site.leaser().lease_time(PATIENCE * 2).connect().await.unwrap();
    let [acknowledged, mut extended] = leases(&mut consumer, 2).await.try_into().unwrap();

    nodes.running[primary] = None;
    let (handle, later) = (timer.recall_handle.unwrap(), leases(&mut consumer, 1));
    let (acked, longer, recalled, later, ()) = tokio::join!(
        acknowledged.ack(),
        extended.extend(PATIENCE),
        site.producer.recall(&handle),
        later,
        site.send_all(["later"])
    );
    acked.and(longer).and(recalled).unwrap();
    assert_eq!(acknowledge(later).await, ["later"]);
    extended.ack().await.unwrap();
    assert!(site.offsets().await[0] >= 3);
}
