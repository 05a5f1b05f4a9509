//! Each step of a resize, by itself.

use kerolox::internals::model::{Phase, Reason};
use kerolox::internals::wire::request::{self, LOCK_QUEUES, QUERY_OFFSET};

use crate::simulated::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, messages, number, progress};
use crate::support::simulation::{SimulatedLink, Simulation};

fn blockers(link: &mut SimulatedLink) -> Vec<(Reason, u64)> {
    link.status("t").blockers.iter().map(|blocker| (blocker.reason, blocker.messages)).collect()
}

fn broadcast_member(simulation: &Simulation, client: &str) -> SimulatedLink {
    let mut link = simulation.connect();
    link.ok(&Request::heartbeat(client, "b", "t", |it| it["messageModel"] = "BROADCASTING".into()));
    link
}

/// Answers every request 221 of the next few seconds.
fn report(simulation: &Simulation, member: &mut SimulatedLink, seconds: u32, offsets: &[(u32, u64)]) {
    for _ in 0..seconds {
        simulation.advance(SECOND);
        while let Some(frame) = member.try_read() {
            (frame.header.code == request::CONSUMER_STATUS)
                .then(|| member.write(&progress(frame.header.opaque, offsets.to_vec())));
        }
    }
    simulation.advance(SECOND);
}

#[test]
fn the_manual_two_steps_show_the_counts_that_were_set_once_they_are_safe() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::heartbeat("c", "g", "t", |_| {}));
    let set = |link: &mut SimulatedLink, read, write: u32| {
        link.ok(&Request::topic("t", read).with("writeQueueNums", write).with("force", true));
        simulation.advance(3 * SECOND);
        simulation.route("t")
    };
    assert_eq!([set(&mut link, 4, 2), set(&mut link, 4, 4)], [(4, 2), (4, 2)]);
    assert_eq!(blockers(&mut link), [(Reason::NotPulling, 0)]);
    [2, 3].iter().for_each(|&queue| _ = link.call(&Request::pull("t", queue, 0)));
    simulation.advance(2 * SECOND);
    assert_eq!(simulation.route("t"), (4, 4));

    fill(&mut link, 3, 0..5);
    link.ok(&Request::commit("t", 3, 2));
    assert_eq!([set(&mut link, 4, 2), set(&mut link, 2, 2)], [(4, 2), (4, 2)]);
    assert_eq!(blockers(&mut link), [(Reason::Behind, 3)]);
    link.ok(&Request::commit("t", 3, 5));
    assert_eq!([set(&mut link, 2, 2), set(&mut link, 2, 6)], [(2, 2), (2, 6)]);
    assert_eq!(number(&link.ok(&Request::send("t", 5, "m")), "queueId"), 1);
    assert_eq!(link.call(&Request::pull("t", 3, 5).held()).header.code, 19, "a late pull on a retired queue");
}

#[test]
fn a_forced_queue_reopens_at_its_end_but_one_that_never_closed_keeps_its_backlog() {
    let (simulation, mut link) = with_topic();
    fill(&mut link, 1, 0..5);
    link.ok(&Request::commit("t", 1, 2));
    for (force, offset) in [(false, 2), (true, 5)] {
        link.ok(&Request::resize("t", 1).with("force", force));
        simulation.advance(3 * SECOND);
        assert_eq!(blockers(&mut link), [(Reason::Offline, 3)][..usize::from(!force)]);
        link.ok(&Request::resize("t", 2));
        simulation.advance(3 * SECOND);
        assert_eq!((simulation.route("t"), link.offset(QUERY_OFFSET, "t", 1)), ((2, 2), offset));
    }
    assert_eq!(number(&link.ok(&Request::send("t", 1, "m")), "queueOffset"), 5);
}

#[test]
fn with_no_group_a_queue_retires_when_retention_has_emptied_it() {
    let simulation = Simulation::started(|settings| settings.log.retention = 60 * SECOND);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    fill(&mut link, 1, 0..2);
    link.ok(&Request::resize("t", 1));
    simulation.advance(50 * SECOND);
    assert_eq!(blockers(&mut link), [(Reason::NoGroup, 2)]);
    simulation.advance(20 * SECOND);
    assert_eq!(simulation.route("t"), (1, 1));
}

#[test]
fn a_broadcast_member_that_answers_is_waited_for_and_one_that_does_not_only_for_the_grace() {
    let (simulation, mut link) = with_topic();
    let [mut slow, _silent, gone] = ["a", "b", "c"].map(|client| broadcast_member(&simulation, client));
    fill(&mut link, 1, 0..5);
    simulation.advance(11 * SECOND);
    link.ok(&Request::resize("t", 1));
    drop(gone);
    report(&simulation, &mut slow, 2, &[(1, 4)]);
    assert_eq!(blockers(&mut link), [(Reason::Behind, 1), (Reason::Silent, 5), (Reason::Vanished, 5)]);
    report(&simulation, &mut slow, 20, &[(0, 0)]);
    assert_eq!(blockers(&mut link), [(Reason::Behind, 5)], "it answers, though not yet for this queue");
    report(&simulation, &mut slow, 2, &[(1, 4)]);
    assert_eq!(blockers(&mut link), [(Reason::Behind, 1)]);
    report(&simulation, &mut slow, 2, &[(1, 5)]);
    assert_eq!(simulation.route("t"), (1, 1));
}

#[test]
fn after_a_restart_writes_wait_for_broadcast_members_to_return_and_no_longer_than_the_grace() {
    let (simulation, mut link) = with_topic();
    let _member = broadcast_member(&simulation, "a");
    link.ok(&Request::resize("t", 3));
    simulation.restart();
    simulation.advance(8 * SECOND);
    assert_eq!(
        (simulation.route("t"), blockers(&mut simulation.connect())),
        ((3, 2), vec![(Reason::Vanished, 0)])
    );
    let _member = broadcast_member(&simulation, "a");
    simulation.advance(4 * SECOND);
    assert_eq!(simulation.route("t"), (3, 3));
}

#[test]
fn an_orderly_group_is_trimmed_and_held_at_a_cut_even_after_checkpoints() {
    let simulation = Simulation::started(|_| {});
    let mut link = simulation.connect();
    link.ok(&Request::ordered_topic("t", 2, 8));
    let before = fill(&mut link, 0, 0..2);
    fill(&mut link, 1, 0..1);
    link.ok(&Request::lock(LOCK_QUEUES, "c", "g", "t", 0));
    link.ok(&Request::commit("t", 0, 0));
    link.ok(&Request::topic("t", 1).with("writeQueueNums", 5));
    let after = fill(&mut link, 1, 2..40);
    simulation.world().settings.shards = 2;
    simulation.restart();

    let mut link = simulation.connect();
    assert_eq!(simulation.route("t"), (2, 8));
    assert_eq!(link.drain("t", 0, 0), before);
    assert_eq!(
        messages(&link.ok(&Request::pull("t", 0, 2).with("consumerGroup", "concurrent")))[0],
        after[0]
    );
    link.ok(&Request::commit("t", 0, 2));
    let held = link.call(&Request::pull("t", 0, 2).held());
    assert_eq!((held.header.code, number(&held, "nextBeginOffset")), (19, 2));
    link.ok(&Request::commit("t", 1, 1));
    assert_eq!(link.drain("t", 0, 2), after);
}

#[test]
fn of_two_members_that_hold_one_queue_one_is_served_and_the_other_takes_over_where_it_stopped() {
    let (simulation, mut link) = with_topic();
    let [mut old, mut new] = [(); 2].map(|()| simulation.connect());
    old.ok(&Request::heartbeat("old", "g", "t", |_| {}));
    link.ok(&Request::resize("t", 4));
    let stored = fill(&mut link, 1, 0..3);
    assert_eq!(messages(&old.ok(&Request::pull("t", 1, 0).held())), stored);
    old.write(&Request::pull("t", 1, 3).held().encode());
    assert_eq!(new.call(&Request::pull("t", 1, 0).held()).header.code, 19);
    link.ok(&Request::commit("t", 1, 3));
    new.ok(&Request::commit("t", 1, 0));
    simulation.advance(3 * SECOND);
    let later = fill(&mut link, 1, 3..4);
    assert_eq!(messages(&new.ok(&Request::pull("t", 1, 0).held())), later);
    assert_eq!(messages(&new.ok(&Request::pull("t", 1, 0).held())).len(), 4, "a rewind of its own is obeyed");
}

#[test]
fn a_bad_target_is_refused_and_changes_nothing() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::ordered_topic("o", 2, 4));
    let faults = [
        (Request::resize("t", 0), 29, "queues is 0"),
        (Request::resize("t", 1).with("queues", -1), 29, "queues is -1"),
        (Request::resize("t", 65_537), 29, "1 to 65536 queues"),
        (Request::resize("o", 5), 29, "has 4 slots"),
        (Request::topic("o", 5), 29, "has 4 slots"),
        (Request::resize("none", 2), 17, "does not exist"),
        (Request::ordered_topic("o", 2, 8), 29, "has 4 slots, which cannot change"),
        (Request::ordered_topic("t", 2, 8), 29, "is not ordered"),
        (Request::ordered_topic("new", 2, 1025), 29, "1 to 1024 slots"),
    ];
    faults.iter().for_each(|(request, code, cause)| link.refused(request, *code, cause));
    assert_eq!([simulation.route("t"), simulation.route("o")], [(2, 2), (2, 4)]);
    assert_eq!([link.status("t").phase, link.status("o").phase], [Phase::Steady; 2]);
}

#[test]
fn a_topic_can_be_deleted_at_any_moment_of_its_resize() {
    for steps in (0..240).step_by(6) {
        let (simulation, mut link) = with_topic();
        link.ok(&Request::ordered_topic("o", 2, 8));
        for topic in ["t", "o"] {
            link.ok(&Request::send(topic, 1, "m"));
            link.ok(&Request::commit(topic, 1, 0));
            link.ok(&Request::resize(topic, if steps % 12 == 0 { 5 } else { 1 }));
            link.ok(&Request::send(topic, 1, "m"));
            (0..steps).for_each(|_| simulation.step());
            link.ok(&Request::delete_topic(topic));
        }
        simulation.advance(2 * SECOND);
        simulation.restart();
        simulation.connect().refused(&Request::resize("o", 1), 17, "does not exist");
    }
}

#[test]
fn a_lite_pull_group_drains_a_queue_whose_end_it_will_never_commit() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::heartbeat("c", "g", "t", |it| it["subscriptionDataSet"][0]["subString"] = "a".into()));
    link.ok(&Request::heartbeat("c", "late", "t", |_| {}));
    ["a", "b", "a", "b", "b"].iter().for_each(|tag| _ = link.ok(&Request::send("t", 1, "m").tagged(tag)));
    link.ok(&Request::resize("t", 1));
    link.call(&Request::pull("t", 1, 5).with("consumerGroup", "late"));
    for (committed, expected) in [(1, vec![(Reason::Behind, 3)]), (3, vec![])] {
        link.ok(&Request::commit("t", 1, committed));
        link.call(&Request::pull("t", 1, 5).with("subscription", "a"));
        simulation.advance(3 * SECOND);
        assert_eq!(blockers(&mut link), expected);
    }
    assert_eq!(simulation.route("t"), (1, 1));
}

#[test]
fn a_broadcast_group_that_takes_locks_stays_a_broadcast_group() {
    let (simulation, mut link) = with_topic();
    broadcast_member(&simulation, "a").ok(&Request::lock(LOCK_QUEUES, "a", "b", "t", 0));
    assert_eq!(
        link.status("t").groups.iter().map(|it| (it.broadcast, it.orderly)).collect::<Vec<_>>(),
        [(true, false)]
    );
}

#[test]
fn a_member_that_seeks_back_while_it_waits_for_its_turn_is_obeyed() {
    let (simulation, mut old) = with_topic();
    old.ok(&Request::heartbeat("old", "g", "t", |_| {}));
    let stored = fill(&mut old, 1, 0..3);
    old.ok(&Request::commit("t", 1, 3));
    old.ok(&Request::resize("t", 4));
    old.call(&Request::pull("t", 1, 3).held());
    let mut new = simulation.connect();
    let answers = [(); 3].map(|()| new.call(&Request::pull("t", 1, 0).held()));
    assert_eq!(messages(answers.iter().find(|answer| answer.header.code != 19).unwrap()), stored);
}
