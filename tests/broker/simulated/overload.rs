//! Overload slows its source through the socket, and other clients are still served.

use std::io::Write;

use kerolox::internals::wire::request;
use serde_json::json;

use super::{SECOND, fill};
use crate::support::link::{Link, Request, position};
use crate::support::simulation::{SimulatedLink, Simulation};

const MEMORY_BYTES: usize = 4 << 20;

/// One shard, so that all clients share each budget.
fn with_one_shard() -> (Simulation, SimulatedLink) {
    let simulation =
        Simulation::started(|settings| (settings.shards, settings.log.memory_bytes) = (1, MEMORY_BYTES));
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    (simulation, link)
}

#[test]
fn a_flood_of_sends_waits_in_the_socket_and_none_is_refused() {
    let (simulation, mut producer) = with_one_shard();
    let stored = fill(&mut producer, 1, 0..2);
    simulation.disk().set_faults(|faults| faults.stalled = true);
    let flood = Request::send("t", 0, vec![1; 1000]).encode().repeat(5000);
    producer.write(&flood);
    simulation.advance(3 * SECOND);
    assert!(flood.len() - producer.pipe().unread_by_broker.len() < MEMORY_BYTES / 8);
    assert_eq!(simulation.connect().drain("t", 1, 0), stored);
    simulation.disk().set_faults(|faults| faults.stalled = false);
    assert!((0..5000).all(|_| producer.read().unwrap().header.code == 0));
}

#[test]
fn clients_that_never_read_are_cut_off_when_memory_is_short() {
    let (simulation, mut link) = with_one_shard();
    let stored = fill(&mut link, 0, 0..30);
    let flood = Request::pull("t", 0, 0).encode().repeat(5000);
    let mut deaf: Vec<_> = (0..12).map(|_| simulation.connect()).collect();
    for link in &mut deaf {
        link.pipe().is_reading = false;
        link.write(&flood);
    }
    simulation.advance(SECOND);
    assert!(deaf.iter().all(|link| link.pipe().unread_by_broker.len() > flood.len() / 2));
    fill(&mut link, 1, 0..3);
    assert_eq!(link.drain("t", 0, 0), stored);
    simulation.advance(20 * SECOND);
    assert!(deaf.iter().filter(|link| link.pipe().is_closed).count() >= 8);
}

#[test]
fn clients_that_stall_in_mid_frame_are_cut_off_when_memory_is_short() {
    let (simulation, mut link) = with_one_shard();
    let frame = Request::send("t", 0, vec![1; 30_000]).encode();
    let mut patient = simulation.connect();
    patient.write(&frame[..20_000]);
    simulation.advance(60 * SECOND);
    patient.write(&frame[20_000..]);
    assert_eq!(patient.read().unwrap().header.code, 0, "with memory to spare, slowness is no fault");

    let mut stalled: Vec<_> = (0..30).map(|_| simulation.connect()).collect();
    stalled.iter_mut().for_each(|link| link.write(&frame[..29_000]));
    simulation.advance(SECOND);
    let taken: usize = stalled.iter().map(|link| 29_000 - link.pipe().unread_by_broker.len()).sum();
    assert!(taken < MEMORY_BYTES / 10, "{taken} bytes were buffered");
    link.ok(&Request::send("t", 0, "small"));
    assert!(stalled.iter().all(|link| !link.pipe().is_closed), "a small request did not have to wait");
    link.ok(&Request::send("t", 0, vec![1; 30_000]));
    assert!(stalled.iter().any(|link| link.pipe().is_closed));
}

#[test]
fn large_frames_that_together_pass_the_budget_all_get_through() {
    let (simulation, _) = with_one_shard();
    let mut links: Vec<_> = (0..60).map(|_| simulation.connect()).collect();
    links.iter_mut().for_each(|link| link.write(&Request::send("t", 0, vec![1; 30_000]).encode().repeat(3)));
    assert!(links.iter_mut().all(|link| (0..3).all(|_| link.read().unwrap().header.code == 0)));
}

#[test]
fn the_catalog_has_a_limit_and_deleting_makes_room() {
    let (simulation, mut link) = with_one_shard();
    let created =
        (0..).take_while(|n| link.call(&Request::topic(&format!("t{n}"), 500)).header.code == 0).count();
    link.refused(&Request::send("new", 0, "m"), 1, "raise --memory");
    link.ok(&Request::delete_topic(&format!("t{}", created - 1)));
    simulation.advance(SECOND);
    link.ok(&Request::send("new", 0, "m"));
}

#[test]
fn too_many_held_pulls_are_refused_rather_than_block_their_connection() {
    let (simulation, mut link) = with_one_shard();
    link.write(&Request::pull("t", 0, 0).held().encode().repeat(1000));
    link.write(&Request::send("t", 1, "behind them").numbered(1).encode());
    simulation.advance(SECOND);
    let answers: Vec<_> = std::iter::from_fn(|| link.try_read()).map(|answer| answer.header).collect();
    assert!(answers[0].remark.contains("held pulls"));
    assert!(answers.iter().any(|header| (header.opaque, header.code) == (1, 0)));
}

#[test]
fn the_pulls_of_a_client_that_has_gone_are_not_served() {
    let (simulation, mut link) = with_one_shard();
    (0..8).for_each(|_| _ = link.ok(&Request::send("t", 0, vec![0; 20_000])));
    let mut deaf = simulation.connect();
    deaf.pipe().is_reading = false;
    deaf.write(&Request::pull("t", 0, 0).encode().repeat(200));
    simulation.advance(SECOND);
    let mut served = || {
        simulation.advance(2 * SECOND);
        link.figure("msgGetTotalTodayNow")
    };
    let before = served();
    drop(deaf);
    assert!(before != "0" && served() == before);
}

#[test]
fn a_crowd_that_never_reads_keeps_no_other_client_waiting() {
    let simulation =
        Simulation::started(|settings| (settings.shards, settings.log.memory_bytes) = (1, 8 * MEMORY_BYTES));
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    (0..8).for_each(|_| _ = link.ok(&Request::send("t", 0, vec![0; 20_000])));
    let mut deaf: Vec<_> = (0..200).map(|_| simulation.connect()).collect();
    for link in &mut deaf {
        link.pipe().is_reading = false;
        link.write(&Request::pull("t", 0, 0).encode().repeat(100));
    }
    simulation.advance(SECOND);
    let seconds = |link: &mut SimulatedLink, queue| {
        let began = simulation.world().now.instant;
        link.ok(&Request::pull("t", queue, 0));
        (simulation.world().now.instant - began).as_secs()
    };
    fill(&mut link, 1, 0..1);
    assert_eq!(seconds(&mut link, 1), 0, "a small answer needs no room");
    assert!(seconds(&mut link, 0) < 4, "a large one gets the first room that is made");
}

#[test]
fn transaction_checks_are_charged_at_their_inflated_size() {
    let (simulation, mut link) = with_one_shard();
    let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
    encoder.write_all(&[0; 512 << 10]).unwrap();
    let half = Request::send("t", 0, encoder.finish().unwrap()).half().with("f", 0x105);
    (0..20).for_each(|_| _ = link.ok(&half));
    // This producer is too old to inflate LZ4 itself.
    let heartbeat =
        String::from_utf8_lossy(&Request::producer_heartbeat("p").encode()[8..]).replace("479", "399");
    let mut producer = simulation.connect();
    producer.write(&[&Request::producer_heartbeat("p").encode()[..8], heartbeat.as_bytes()].concat());
    assert_eq!(producer.read().unwrap().header.code, 0);
    simulation.freeze(60 * SECOND);
    simulation.advance(SECOND / 10);
    let sizes: Vec<_> =
        std::iter::from_fn(|| producer.try_read()).map(|check| check.body.len() >> 10).collect();
    assert_eq!(sizes, [512]);
}

#[test]
fn reports_on_a_group_are_charged_for_its_filters() {
    let (simulation, mut member) = with_one_shard();
    let subscriptions: Vec<_> =
        (0..5).map(|n| json!({ "topic": format!("t{n}"), "subString": "a".repeat(10_000) })).collect();
    member.ok(&Request::heartbeat("c", "g", "t", |it| it["subscriptionDataSet"] = json!(subscriptions)));
    let mut tool = simulation.connect();
    tool.write(&Request::new(request::GROUP_STATUS).with("consumerGroup", "g").encode().repeat(30));
    let remarks: Vec<_> = (0..30).map(|_| tool.read().unwrap().header.remark).collect();
    assert!(remarks.iter().any(|remark| remark.contains("has not read its earlier answers")), "{remarks:?}");
}

#[test]
fn messages_for_a_member_that_never_answers_hold_up_no_other_reads() {
    let (simulation, mut link) = with_one_shard();
    let id = format!("7F00000100000001{:016X}", position(&link.ok(&Request::send("t", 0, vec![1; 30_000]))));
    let mut member = simulation.connect();
    member.ok(&Request::heartbeat("c", "g", "t", |_| {}));
    let consume = Request::new(request::CONSUME_DIRECTLY).with("consumerGroup", "g").with("clientId", "c");
    link.write(&consume.with("msgId", id).encode().repeat(6));
    simulation.advance(SECOND);
    let mut other = simulation.connect();
    other.write(&Request::pull("t", 0, 0).encode());
    simulation.advance(SECOND);
    assert_eq!(other.try_read().map(|response| response.header.code), Some(0));
    let calls =
        std::iter::from_fn(|| member.try_read()).filter(|it| it.header.code == request::CONSUME_DIRECTLY);
    assert_eq!(calls.count(), 6);
}
