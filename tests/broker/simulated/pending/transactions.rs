use kerolox::internals::client::Response;
use kerolox::internals::flush::Stage;
use kerolox::internals::wire::request::{CHECK_TRANSACTION, MAX_OFFSET};

use crate::simulated::{SECOND, with_topic};
use crate::support::link::{Link, Request, bodies, decoded, number, position};
use crate::support::simulation::{SimulatedLink, Simulation};

const COMMIT: i32 = 8;
const ROLLBACK: i32 = 12;

fn half(link: &mut impl Link, body: &str) -> u64 {
    position(&link.ok(&Request::send("t", 1, body).half()))
}

/// The checks that arrive in 30 s. The producer's heartbeat goes first.
fn checks(simulation: &Simulation, producer: &mut SimulatedLink) -> Vec<Response> {
    producer.write(&Request::producer_heartbeat("p").encode());
    simulation.advance(30 * SECOND);
    std::iter::from_fn(|| producer.try_read())
        .filter(|frame| frame.header.code == CHECK_TRANSACTION)
        .collect()
}

#[test]
fn the_first_verdict_is_final_even_when_the_next_is_right_behind_it() {
    let (simulation, mut link) = with_topic();
    let [committed, rolled_back] = ["committed", "rolled back"].map(|body| half(&mut link, body));
    link.ok(&Request::verdict(committed, 0));
    assert_eq!(link.offset(MAX_OFFSET, "t", 1), 0);
    // So that the verdicts have to wait for the disk.
    simulation.restart();
    let mut link = simulation.connect();
    for (id, first, other) in [(committed, COMMIT, ROLLBACK), (rolled_back, ROLLBACK, COMMIT)] {
        let verdicts =
            (0..).zip([first, other, first]).map(|(n, it)| Request::verdict(id, it).numbered(n).encode());
        link.write(&verdicts.collect::<Vec<_>>().concat());
        let mut codes = [(); 3].map(|()| link.read().map(|it| (it.header.opaque, it.header.code)).unwrap());
        codes.sort_unstable();
        assert_eq!(codes, [(0, 0), (1, 604), (2, 604)]);
    }
    simulation.restart();
    let mut link = simulation.connect();
    for id in [committed, rolled_back] {
        link.refused(&Request::verdict(id, COMMIT), 604, "no half message awaits");
    }
    let answer = link.ok(&Request::pull("t", 1, 0));
    let [message] = decoded(&answer)[..] else { panic!("one message") };
    assert_eq!(
        (message.body, message.system_flag(), message.draft().prepared_offset),
        (&b"committed"[..], 8, committed)
    );
}

#[test]
fn a_verdict_that_does_not_fit_its_message_changes_nothing() {
    let (_simulation, mut link) = with_topic();
    let id = half(&mut link, "half");
    let others = [Request::send("t", 0, "plain"), Request::send("t", 0, "timer").after_ms(60_000)];
    for outcome in [COMMIT, ROLLBACK] {
        link.refused(
            &Request::verdict(id, outcome).with("producerGroup", "others"),
            604,
            "not of group others",
        );
        link.refused(
            &Request::verdict(id, outcome).with("tranStateTableOffset", 0),
            604,
            "another tranStateTableOffset",
        );
        for other in
            others.each_ref().map(|send| position(&link.ok(send))).into_iter().chain([0, id + 1, u64::MAX])
        {
            link.refused(&Request::verdict(other, outcome), 604, "no half message awaits");
        }
    }
    link.ok(&Request::verdict(id, COMMIT));
    assert_eq!(
        (bodies(link.drain("t", 1, 0)), link.figure("timerCongestNum")),
        (vec!["half".into()], "2".into())
    );
}

#[test]
fn a_verdict_may_overtake_the_sync_of_its_half_message() {
    let simulation = Simulation::started(|settings| settings.acknowledge_at = Stage::Written);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    for _ in 0..200 {
        let id = half(&mut link, "m");
        link.ok(&Request::verdict(id, COMMIT));
    }
    assert_eq!(link.offset(MAX_OFFSET, "t", 1), 200);
}

#[test]
fn fifteen_checks_reach_a_producer_across_an_outage_and_restarts_and_then_it_is_set_aside() {
    let (simulation, mut link) = with_topic();
    let id = half(&mut link, "undecided");
    simulation.advance(3600 * SECOND);
    let mut counts = Vec::new();
    for _ in 0..5 {
        let mut producer = simulation.connect();
        for check in (0..5).flat_map(|_| checks(&simulation, &mut producer)) {
            let [message] = decoded(&check)[..] else { panic!("one message") };
            assert_eq!([number(&check, "commitLogOffset"), number(&check, "tranStateTableOffset")], [id; 2]);
            assert_eq!(
                (message.topic, message.place().queue_id, message.text(b"PGROUP")),
                (&b"t"[..], 1, "producers")
            );
            counts.push(message.text(b"TRANSACTION_CHECK_TIMES").parse::<u8>().unwrap());
        }
        simulation.restart();
    }
    assert_eq!(counts, (1..=15).collect::<Vec<_>>());
    let mut link = simulation.connect();
    let answer = link.ok(&Request::pull("TRANS_CHECK_MAX_TIME_TOPIC", 0, 0));
    assert_eq!(decoded(&answer).iter().map(|it| it.text(b"REAL_TOPIC")).collect::<Vec<_>>(), ["t"]);
    link.refused(&Request::verdict(id, COMMIT), 604, "no half message awaits");
    link.refused(&Request::send("TRANS_CHECK_MAX_TIME_TOPIC", 0, "m"), 16, "reserved");
}

#[test]
fn timers_and_half_messages_that_are_pending_across_a_shrink_arrive_in_the_queue_that_is_left() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::send("t", 1, "timer").after_ms(20_000));
    let id = half(&mut link, "half");
    link.ok(&Request::resize("t", 1));
    simulation.advance(5 * SECOND);
    assert_eq!(simulation.route("t"), (1, 1));
    link.ok(&Request::verdict(id, COMMIT));
    simulation.advance(20 * SECOND);
    assert_eq!(bodies(link.drain("t", 0, 0)), ["half", "timer"]);
}

#[test]
fn an_outage_longer_than_retention_leaves_its_producer_time_to_come_back() {
    let simulation = Simulation::started(|settings| settings.log.retention = 1000 * SECOND);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    let [answered, abandoned] = ["answered", "abandoned"].map(|body| half(&mut link, body));
    simulation.freeze(2000 * SECOND);
    simulation.restart();
    simulation.advance(40 * SECOND);
    simulation.connect().ok(&Request::verdict(answered, COMMIT));
    simulation.advance(150 * SECOND);
    let mut link = simulation.connect();
    link.refused(&Request::verdict(abandoned, COMMIT), 604, "no half message awaits");
    assert_eq!(bodies(link.drain("TRANS_CHECK_MAX_TIME_TOPIC", 0, 0)), ["abandoned"]);
}

#[test]
fn on_a_stalled_disk_a_commit_and_a_reset_are_answered_as_unknown() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::commit("t", 0, 0));
    for request in [Request::verdict(half(&mut link, "m"), COMMIT), Request::reset("t", -1)] {
        simulation.disk().set_faults(|faults| faults.stalled = true);
        link.refused(&request, 1, "outcome unknown");
        simulation.disk().set_faults(|faults| faults.stalled = false);
        simulation.advance(SECOND);
    }
    assert_eq!(link.offset(MAX_OFFSET, "t", 1), 1);
}
