//! Requests and their replies.

use std::time::Duration;

use futures_util::future::join_all;
use kerolox::client::{Compression, Consumer, ErrorKind, Message, Producer};

use super::site::{PATIENCE, Site, next, text, until};
use crate::binary::nodes::Nodes;

/// Answers every request with its own body, many times over.
async fn echo(consumer: &mut Consumer, producer: &Producer) -> ! {
    loop {
        let request = next(consumer).await;
        let reply = Message::reply_to(&request, request.body().repeat(5000)).unwrap();
        producer.send(&reply.property("asked", text(&request))).await.unwrap();
        request.ack();
    }
}

async fn ask(site: &Site, question: u8) {
    let reply = site.producer.request(&site.message(question), PATIENCE).await.unwrap();
    assert_eq!(reply.property("asked"), Some(&*question.to_string()));
    assert!(reply.body() == question.to_string().repeat(5000).as_bytes());
}

#[tokio::test]
async fn each_request_gets_its_own_reply() {
    let site = Site::new(2).await;
    let replier =
        Producer::builder(&site.name_servers).compression(Compression::Lz4).connect().await.unwrap();
    let mut consumer = site.member().connect().await.unwrap();
    tokio::select! {
        answered = join_all((0..10).map(|question| ask(&site, question))) => assert_eq!(answered.len(), 10),
        _ = echo(&mut consumer, &replier) => {}
    }
}

#[tokio::test]
async fn a_request_times_out_frees_its_place_and_its_reply_fails_once_the_requester_has_gone() {
    let site = Site::new(1).await;
    let mut consumer = site.member().connect().await.unwrap();
    let requester = Producer::builder(&site.name_servers).max_in_flight(1).permit_timeout(Duration::ZERO);
    let (requester, question) = (requester.connect().await.unwrap(), site.message("anyone?"));
    let request = tokio::select! {
        biased;
        outcome = requester.request(&question, PATIENCE) => panic!("{outcome:?} came without a reply"),
        request = async {
            let request = next(&mut consumer).await;
            assert_eq!(requester.request(&question, PATIENCE).await.unwrap_err().kind(), ErrorKind::PermitTimeout);
            request
        } => request,
    };
    until("the place is free for a request that times out", async || {
        let error = requester.request(&question, Duration::from_millis(50)).await.unwrap_err();
        error.kind() == ErrorKind::OutcomeUnknown
    })
    .await;

    drop(requester);
    let reply = Message::reply_to(&request, "too late").unwrap();
    until("the broker misses the requester", async || {
        site.producer.send(&reply).await.is_err_and(|error| error.code() == Some(1))
    })
    .await;

    let errors = [
        site.producer.send(&reply.clone().delay_level(1)).await.unwrap_err(),
        site.producer.send_batch(std::slice::from_ref(&reply)).await.unwrap_err(),
        site.producer.request(&reply, PATIENCE).await.unwrap_err(),
        site.producer.request(&question, Duration::ZERO).await.unwrap_err(),
        site.producer.request(&question.property("TTL", "5"), PATIENCE).await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Invalid; 5]);
}

#[tokio::test]
async fn a_plain_message_has_no_reply() {
    let site = Site::new(1).await;
    site.send_all(["plain"]).await;
    let plain = next(&mut site.member().connect().await.unwrap()).await;
    assert_eq!(Message::reply_to(&plain, "reply").unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn the_first_request_after_a_failover_gets_its_reply() {
    let mut nodes = Nodes::formed();
    let primary = nodes.await_in_sync(3);
    let site = Site::at(&nodes.name_servers(primary), 1).await;
    let mut consumer = site.member().connect().await.unwrap();
    for question in 0..2 {
        let answer = async {
            // The first request can come again, and its reply is then ignored.
            loop {
                let request = next(&mut consumer).await;
                site.producer.send(&Message::reply_to(&request, request.body()).unwrap()).await.unwrap();
                if text(&request) == question.to_string() {
                    return request.ack();
                }
                request.ack();
            }
        };
        let message = site.message(question);
        let (reply, ()) = tokio::join!(site.producer.request(&message, PATIENCE), answer);
        assert_eq!(reply.unwrap().body(), question.to_string().as_bytes());
        nodes.running[primary] = None;
    }
}
