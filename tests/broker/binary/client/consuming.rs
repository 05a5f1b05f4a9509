//! The group consumer.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::StreamExt;
use kerolox::client::{Consumer, ErrorKind, Filter, Position};

use super::site::{Site, next, start, take, text, until};
use crate::support::link::{Link, Request};

#[tokio::test]
async fn a_successor_starts_at_the_first_message_that_was_not_acknowledged() {
    let site = Site::new(1).await;
    site.send_all(0..5).await;
    let mut first = site.member().max_buffered(2).shutdown_grace(Duration::ZERO).connect().await.unwrap();
    assert_eq!(take(&mut first, 2).await, ["0", "1"]);
    let held = first.next().await.unwrap().unwrap();
    assert_eq!(take(&mut first, 2).await, ["3", "4"]);
    until("the offset is committed", async || site.offsets().await == [2]).await;
    first.shutdown().await.unwrap();
    held.ack();

    let mut second = site.member().shutdown_grace(Duration::MAX).connect().await.unwrap();
    assert_eq!(take(&mut second, 2).await, ["2", "3"]);
    let last = next(&mut second).await;
    let shutdown = tokio::spawn(second.shutdown());
    assert_eq!(site.admin.describe_group(&site.group).await.unwrap().members.len(), 1);
    last.ack();
    shutdown.await.unwrap().unwrap();
    assert_eq!(site.offsets().await, [5]);
    assert_eq!(site.admin.describe_group(&site.group).await.unwrap().members, [""; 0]);
}

async fn retry_until_dead(site: &Site, is_orderly: bool) {
    let sent = site.producer.send(&site.message("bad").tag("t")).await.unwrap();
    let builder = site.member().subscribe(&site.topic, Filter::tags(["t"])).max_retries(1);
    let mut consumer = if is_orderly { builder.orderly() } else { builder }.connect().await.unwrap();
    for retries in 0..2 {
        let delivery = next(&mut consumer).await;
        assert_eq!(
            (delivery.id(), delivery.topic(), delivery.retries()),
            (Some(&*sent.id), &*site.topic, retries)
        );
        delivery.retry_after(Duration::ZERO);
    }
    let letter = next(&mut site.undertaker().await).await;
    assert_eq!((letter.id(), letter.body(), letter.tag()), (Some(&*sent.id), &b"bad"[..], Some("t")));
    letter.ack();
    consumer.shutdown().await.unwrap();
    assert_eq!(site.offsets().await, [1]);
}

#[tokio::test]
async fn a_retry_keeps_its_topic_and_ends_as_a_dead_letter() {
    let (concurrent, orderly) = (Site::new(1).await, Site::new(1).await);
    tokio::join!(retry_until_dead(&concurrent, false), retry_until_dead(&orderly, true));
}

/// Passes frames on to the broker, but gives each send-back a code that it does not know, and counts them.
fn spoil_send_backs(listener: TcpListener, broker: String) -> Arc<AtomicUsize> {
    let spoilt = Arc::new(AtomicUsize::new(0));
    let count = spoilt.clone();
    let pass =
        move |mut client: TcpStream, mut server: TcpStream, count: &AtomicUsize| -> std::io::Result<()> {
            loop {
                let mut length = [0; 4];
                client.read_exact(&mut length).inspect_err(|_| _ = server.shutdown(Shutdown::Both))?;
                let mut frame = vec![0; u32::from_be_bytes(length) as usize];
                client.read_exact(&mut frame)?;
                if let Some(at) = memchr::memmem::find(&frame, br#""code":36,"#) {
                    frame[at + 7] = b'9';
                    count.fetch_add(1, SeqCst);
                }
                server.write_all(&[&length, &frame[..]].concat())?;
            }
        };
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Ok(mut server) = TcpStream::connect(&broker) else { return };
            let (from, to, count) = (client.try_clone().unwrap(), server.try_clone().unwrap(), count.clone());
            std::thread::spawn(move || pass(from, to, &count));
            std::thread::spawn(move || std::io::copy(&mut server, &mut client));
        }
    });
    spoilt
}

#[tokio::test]
async fn a_refused_send_back_is_made_up_for_by_a_send() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let (broker, _directory) = start(&["--advertise", &proxy.local_addr().unwrap().to_string()]);
    let spoilt = spoil_send_backs(proxy, broker.address.clone());
    retry_until_dead(&Site::at(&broker.name_server, 1).await, false).await;
    assert_eq!(spoilt.load(SeqCst), 2);
}

#[tokio::test]
async fn a_body_that_cannot_be_inflated_is_reported_and_set_aside() {
    let (broker, _directory) = start(&[]);
    let site = Site::at(&broker.name_server, 1).await;
    broker.connect().ok(&Request::send(&site.topic, 0, "no zlib").with("f", 1));
    site.send_all(["good"]).await;
    let mut consumer = site.member().orderly().connect().await.unwrap();
    assert_eq!(consumer.recv().await.unwrap_err().kind(), ErrorKind::Malformed);
    assert_eq!(take(&mut consumer, 1).await, ["good"]);
    assert_eq!(
        site.admin.describe_topic(&format!("%DLQ%{}", site.group)).await.unwrap().queues[0].end_offset,
        1
    );
}

#[tokio::test]
async fn filters_select_and_the_offset_passes_the_rest() {
    let site = Site::new(1).await;
    site.send_tagged().await;
    let mut by_tag = site.member().subscribe(&site.topic, Filter::tags(["Aa", "c"])).connect().await.unwrap();
    assert_eq!(take(&mut by_tag, 2).await, ["Aa", "c"]);
    until("the unwanted tail is committed", async || site.offsets().await == [4]).await;

    let with = |filter| {
        let builder = Consumer::builder(&site.name_servers, format!("{}-sql", site.group));
        builder.subscribe(&site.topic, filter).start_at(Position::First).connect()
    };
    assert_eq!(with(Filter::sql("amount >")).await.unwrap_err().code(), Some(23));
    assert_eq!(with(Filter::tags(["a || b"])).await.unwrap_err().kind(), ErrorKind::Invalid);
    let mut by_sql = with(Filter::sql("amount > 0 AND TAGS <> 'c'")).await.unwrap();
    assert_eq!(take(&mut by_sql, 2).await, ["BB", "d"]);
}

#[tokio::test]
async fn a_reset_moves_a_member_that_is_online() {
    let site = Site::new(1).await;
    site.send_all(0..3).await;
    let mut consumer = site.member().connect().await.unwrap();
    assert_eq!(take(&mut consumer, 3).await, ["0", "1", "2"]);
    until("all is committed", async || site.offsets().await == [3]).await;
    site.admin.reset_group(&site.group, &site.topic, Position::First).await.unwrap();
    assert_eq!(take(&mut consumer, 3).await, ["0", "1", "2"]);
}

#[tokio::test]
async fn a_new_group_starts_where_it_asks_to() {
    let (broker, _directory) = start(&["--young-queue-age", "0s"]);
    let site = Site::at(&broker.name_server, 1).await;
    site.send_all(["old"]).await;
    let stored_at = next(&mut site.member().connect().await.unwrap()).await.stored_at();
    for (group, start, first) in [("last", Position::Last, 1), ("time", Position::Time(stored_at), 0)] {
        let builder = Consumer::builder(&site.name_servers, group).subscribe(&site.topic, Filter::all());
        let mut consumer = builder.start_at(start).connect().await.unwrap();
        until("it has begun", async || {
            site.admin.describe_group(group).await.unwrap().queues.iter().any(|queue| queue.offset == first)
        })
        .await;
        site.send_all(["new"]).await;
        assert_eq!(next(&mut consumer).await.offset(), first);
    }
}

#[tokio::test]
async fn an_orderly_queue_changes_hands_only_between_messages() {
    let site = Site::new(2).await;
    for step in 0..10 {
        site.producer.send(&site.message(step / 2).queue_key(step)).await.unwrap();
    }
    let mut first = site.member().orderly().connect().await.unwrap();
    let held = [next(&mut first).await, next(&mut first).await];
    assert!(held[0].queue() != held[1].queue() && held.iter().all(|it| text(it) == "0"));

    let mut second = site.member().orderly().connect().await.unwrap();
    let early = tokio::time::timeout(Duration::from_secs(1), second.recv()).await;
    assert!(early.is_err(), "{early:?} came while its queue was in another member's hands");
    held.into_iter().for_each(|delivery| delivery.ack());
    // The first member is not polled until it has given one queue up.
    assert_eq!(take(&mut second, 4).await, ["1", "2", "3", "4"]);
    assert_eq!(take(&mut first, 2).await, ["1", "2"]);
    first.shutdown().await.unwrap();
    assert_eq!(take(&mut second, 2).await, ["3", "4"]);
}
