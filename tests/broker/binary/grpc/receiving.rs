//! Receives, and what becomes of their leases.

use std::io::Write;
use std::time::Duration;

use flate2::write::ZlibEncoder;
use kerolox::internals::grpc::proto::{self, Code, ReceiveRequest, Resource};
use serde_json::Value;

use super::{HOUR, SECOND, with_topic};
use crate::support::grpc::{
    Leased, RUNTIME, Sdk, acknowledging, bodies, code, message, message_with, polling, receive, wait,
};
use crate::support::link::{Link, Request, position};
use crate::support::process::{Broker, eventually};

fn push_receive(attempt_id: &str) -> ReceiveRequest {
    ReceiveRequest {
        auto_renew: true,
        invisible_duration: None,
        attempt_id: Some(attempt_id.into()),
        ..receive("t")
    }
}

fn report(broker: &Broker) -> Value {
    let described: Value =
        serde_json::from_str(&broker.stdout(&["group", "describe", "g", "--json"])).unwrap();
    described["brokers"][0].clone()
}

#[test]
fn a_client_with_two_connections_is_one_member_and_members_may_outnumber_the_queues() {
    let (broker, sdk, _directory) = with_topic("1", &[]);
    let connect = |id| Sdk::to(&broker.grpc()).with("x-mq-client-id", id);
    let connections = ["a", "a", "b"].map(connect);
    for connection in &connections {
        sdk.send(message("m"));
        connection.collect(&receive("t"), 1);
    }
    let report = report(&broker);
    assert_eq!(report["members"].as_array().unwrap().len(), 2, "{report}");
    assert_eq!(report["faults"], Value::Array(Vec::new()));
    let described = broker.stdout(&["topic", "describe", "t", "--json"]);
    let described: Value = serde_json::from_str(&described).unwrap();
    assert_eq!(described["brokers"][0]["groups"][0]["members"], 2, "{described}");
    assert_eq!(described["warnings"], Value::Array(Vec::new()));
}

#[test]
fn only_the_current_handle_changes_a_lease_and_each_entry_has_its_own_outcome() {
    let (_broker, sdk, _directory) = with_topic("1", &[]);
    for body in ["a", "b"] {
        sdk.send(message(body));
    }
    let [a, b] = <[Leased; 2]>::try_from(sdk.receive(&receive("t"))).unwrap();
    let mut renewed = a.clone();
    renewed.system.receipt_handle = Some(sdk.hide(&a, HOUR).receipt_handle);
    let stale = sdk.hide(&a, Duration::ZERO);
    assert_eq!(
        (code(&stale.status), &*stale.receipt_handle),
        (Code::InvalidReceiptHandle, a.system.receipt_handle())
    );
    assert_eq!(code(&sdk.hide(&renewed, 13 * HOUR).status), Code::IllegalInvisibleTime);

    let mut garbled = b.clone();
    garbled.system.receipt_handle = Some("garbage".into());
    let answer = sdk.call(acknowledging([&a, &b, &garbled]));
    let codes: Vec<_> = answer.entries.iter().map(|entry| code(&entry.status)).collect();
    assert_eq!(codes, [Code::InvalidReceiptHandle, Code::Ok, Code::InvalidReceiptHandle]);
    assert_eq!(code(&answer.status), Code::MultipleResults);

    assert_eq!(code(&sdk.hide(&renewed, Duration::ZERO).status), Code::Ok);
    let again = sdk.collect(&receive("t"), 1);
    assert_eq!((bodies(&again), again[0].system.delivery_attempt()), (vec!["a"], 2));
    assert_eq!([sdk.ack(&again[0]), sdk.ack(&again[0])], [Code::Ok; 2]);
    assert_eq!(code(&sdk.hide(&again[0], Duration::ZERO).status), Code::InvalidReceiptHandle);
}

#[test]
fn a_dead_letter_is_stored_once_however_often_it_is_asked_for() {
    let (_broker, sdk, _directory) = with_topic("1", &[]);
    let sent = sdk.send(message("poison"));
    let receipt_handle = sdk.receive(&receive("t"))[0].system.receipt_handle().to_owned();
    let request =
        proto::DeadLetterRequest { group: Resource::named("g"), topic: Resource::named("t"), receipt_handle };
    assert_eq!([(); 2].map(|()| code(&sdk.call(request.clone()).status)), [Code::Ok; 2]);
    let dead = sdk.collect(&receive("%DLQ%g"), 1);
    assert_eq!((bodies(&dead), &*dead[0].topic), (vec!["poison"], "%DLQ%g"));
    assert_eq!(
        dead[0].system.dead_letter_queue,
        Some(proto::DeadLetterOrigin { topic: "t".into(), message_id: sent.message_id })
    );
}

#[test]
fn a_push_consumers_leases_end_with_its_connection_and_a_simple_consumers_do_not() {
    let (broker, sdk, _directory) = with_topic("1", &[]);
    for (body, request) in [("simple", receive("t")), ("push", push_receive("1"))] {
        sdk.send(message(body));
        assert_eq!(bodies(&Sdk::to(&broker.grpc()).receive(&request)), [body]);
    }
    assert_eq!(bodies(&sdk.receive(&polling(&receive("t"), 20 * SECOND))), ["push"]);
    assert!(sdk.receive(&polling(&receive("t"), SECOND)).is_empty());
}

#[test]
fn the_messages_of_an_answer_that_no_client_has_seen_return_at_once() {
    let (broker, sdk, _directory) = with_topic("1", &[]);
    let (quitter, held) = (sdk.clone(), polling(&receive("t"), 20 * SECOND));
    let poll =
        RUNTIME.spawn(async move { quitter.channel.call(quitter.headers.clone(), held).await.map(drop) });
    eventually("the poll is held", || broker.run(&["group", "describe", "g"], b"").status.success());
    poll.abort();
    assert!(wait(poll).is_err());
    sdk.route("t");
    sdk.send(message("m"));

    let first = sdk.collect(&push_receive("lost"), 1).remove(0);
    // The same attempt id says that the first answer never arrived.
    let second = sdk.collect(&push_receive("lost"), 1).remove(0);
    assert_eq!([first.system.delivery_attempt(), second.system.delivery_attempt()], [1, 2]);
    assert!(sdk.receive(&push_receive("next")).is_empty());
    assert_eq!([sdk.ack(&first), sdk.ack(&second)], [Code::InvalidReceiptHandle, Code::Ok]);
}

#[test]
fn a_group_that_changes_from_pulls_gets_the_retries_that_it_has_left() {
    let (broker, sdk, _directory) = with_topic("1", &["--delay-levels", "1s"]);
    let mut link = broker.connect();
    let failed = position(&link.ok(&Request::send("t", 0, "retried")));
    link.ok(&Request::send_back(failed));
    link.ok(&Request::commit("t", 0, 1));
    let retry = sdk.collect(&receive("t"), 1).remove(0);
    assert_eq!((&*retry.body, &*retry.topic, retry.system.delivery_attempt()), ("retried", "t", 2));
    assert_eq!(sdk.ack(&retry), Code::Ok);
    assert!(report(&broker)["queues"].as_array().unwrap().iter().all(|queue| queue["lag"] == 0));
}

#[test]
fn a_member_that_has_sent_no_settings_keeps_its_messages_from_another_filter() {
    let (broker, sdk, _directory) = with_topic("1", &[]);
    let wanting = |tag: &str| ReceiveRequest {
        filter_expression: Some(proto::FilterExpression { kind: 1, expression: tag.into() }),
        ..receive("t")
    };
    let other = Sdk::to(&broker.grpc());
    assert!(other.receive(&wanting("a")).is_empty() && sdk.receive(&wanting("b")).is_empty());
    for tag in ["a", "b", "c"] {
        sdk.send(message_with(tag, |it| it.tag = Some(tag.into())));
    }
    assert_eq!(bodies(&sdk.collect(&wanting("b"), 1)), ["b"]);
    assert_eq!(bodies(&other.collect(&wanting("a"), 1)), ["a"]);
    assert_eq!(code(&sdk.call(wanting("||")).status), Code::IllegalFilterExpression);

    assert_eq!(report(&broker)["members"].as_array().unwrap().len(), 2);
    assert_eq!(code(&other.call(proto::TerminationRequest { group: Resource::named("g") }).status), Code::Ok);
    assert_eq!(report(&broker)["members"].as_array().unwrap().len(), 1);
}

#[test]
fn a_body_is_inflated_and_one_that_cannot_be_becomes_a_dead_letter() {
    let (broker, sdk, _directory) = with_topic("1", &[]);
    let mut zlib = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    zlib.write_all(b"inflated").unwrap();
    let (sound, mut link) = (zlib.finish().unwrap(), broker.connect());
    for body in [&[0x78, 0x9C, 0xFF, 0xFF][..], &sound] {
        link.ok(&Request::send("t", 0, body).with("f", 0x301));
    }
    assert_eq!(bodies(&sdk.collect(&receive("t"), 1)), ["inflated"]);
    eventually("the dead letter is stored", || link.drain("%DLQ%g", 0, 0).len() == 1);
    assert!(sdk.receive(&polling(&receive("%DLQ%g"), SECOND)).is_empty());
    assert_eq!(link.drain("%DLQ%g", 0, 0).len(), 1);
}

#[test]
fn a_groups_policy_reaches_its_consumers_and_outlives_a_restart() {
    let (broker, _, directory) = with_topic("1", &[]);
    broker.stdout(&["group", "create", "g", "--retries", "3", "--retry-delays", "500ms, 2m"]);
    assert!(broker.stdout(&["group", "update", "g", "--orderly"]).contains("delays of 500ms, 2m"));
    drop(broker);
    let broker = Broker::start(directory.path(), &[]);
    let subscription = Some(proto::Subscription { group: Resource::named("g"), ..Default::default() });
    let mut commands =
        Sdk::to(&broker.grpc()).telemetry(proto::Settings { subscription, ..Default::default() }).unwrap();
    let settings = wait(commands.message()).unwrap().unwrap().settings.unwrap();
    let policy = settings.backoff_policy.unwrap();
    assert_eq!(policy.customized.unwrap().next, [SECOND / 2, 120 * SECOND].map(proto::duration));
    assert_eq!((policy.max_attempts, settings.subscription.unwrap().fifo), (4, Some(true)));
}
