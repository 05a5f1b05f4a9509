//! `kerolox log repair`: what it keeps, what it gives up, and that a crash in its middle changes neither.

use std::collections::BTreeSet;
use std::ops::Range;

use kerolox::internals::log::{
    ApplyError, Finding, LogError, Model, Position, Record, Replay, Segment, Severity, files, inspect, repair,
};
use kerolox::internals::runtime::Disk;
use kerolox::internals::state::{Losses, RepairState, State};
use kerolox::internals::wire::request::{MAX_OFFSET, MIN_OFFSET, SEARCH_OFFSET};

use super::damage::{contents, stopped};
use super::{SECOND, fill, with_topic};
use crate::support::history::body;
use crate::support::link::{Link, Messages, Request, bodies, messages, number, position};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

const BLOCK: usize = 4096;

#[derive(Default)]
struct Replayed(State);

impl Model for Replayed {
    fn decode(_: &Record<'_>) -> Result<(), ApplyError> {
        Ok(())
    }

    fn apply(&mut self, record: &Record<'_>) -> Result<(), ApplyError> {
        Replay::apply(&mut self.0, record)
    }

    fn forget(&mut self, position: Position) {
        self.0.forget(position);
    }

    fn log_start(&self) -> Position {
        self.0.log_start()
    }
}

pub fn verify(simulation: &Simulation) -> Vec<Finding> {
    inspect::verify::<Replayed>(&simulation.disk(), &|_, _| {}).unwrap().unwrap().findings.listed
}

fn try_repair(simulation: &Simulation) -> Result<Losses, LogError> {
    let plan = repair::plan::<RepairState>(&simulation.disk(), &|_, _| {})?.unwrap();
    plan.carry_out(&simulation.disk()).map(|()| plan.state.losses)
}

/// Repairs, cuts the power, and starts the broker.
#[track_caller]
fn repair(simulation: &Simulation) -> Losses {
    let losses = try_repair(simulation).unwrap();
    simulation.cut_power();
    let findings = verify(simulation);
    assert!(findings.iter().all(|it| it.severity != Severity::Damage), "{findings:?}");
    let before = contents(simulation);
    try_repair(simulation).unwrap();
    assert!(contents(simulation) == before, "a second run finds nothing to do");
    simulation.start().unwrap();
    losses
}

/// All that a queue serves, and the errors that it gives for the other offsets.
pub fn read_all(link: &mut impl Link, topic: &str, queue: u32) -> (Messages, Vec<String>) {
    let (mut served, mut errors, mut offset) = (Vec::new(), Vec::new(), 0);
    loop {
        let answer = link.call(&Request::pull(topic, queue, offset).with("maxMsgNums", 1000));
        match answer.header.code {
            19 => return (served, errors),
            0 | 20 | 21 => {
                served.extend(messages(&answer));
                offset = number(&answer, "nextBeginOffset");
            }
            1 => {
                errors.push(answer.header.remark.to_string());
                offset += 1;
            }
            code => panic!("{code}: {}", answer.header.remark),
        }
    }
}

/// Each queue of `t` serves exactly what is not listed as lost, and gives out no offset again. Returns how many went.
#[track_caller]
fn assert_accounted(simulation: &Simulation, stored: &[Messages], losses: &Losses) -> usize {
    let (mut link, mut lost) = (simulation.connect(), 0);
    for (queue, stored) in (0..).zip(stored) {
        let listed = losses.offsets.iter().filter(|it| &*it.topic == "t" && it.queue == queue);
        let is_listed = |offset| listed.clone().any(|it| (it.first.0..=it.last.0).contains(&offset));
        let kept: Messages = stored.iter().filter(|(offset, _)| !is_listed(*offset)).cloned().collect();
        let (served, errors) = read_all(&mut link, "t", queue);
        assert!(served == kept && errors.is_empty(), "queue {queue}: {errors:?}, {losses:?}");
        lost += stored.len() - kept.len();
        assert!(number(&link.ok(&Request::send("t", queue, "next")), "queueOffset") >= stored.len() as u64);
    }
    lost
}

pub fn segment_of(position: u64) -> (String, usize) {
    let at = position as usize % SEGMENT_BYTES;
    (files::segment(Segment(Position(position - at as u64))), at)
}

pub fn flip_at(simulation: &Simulation, position: u64) {
    let (name, at) = segment_of(position);
    simulation.disk().tamper(&name, |bytes| bytes[at] ^= 1);
}

fn log_end(simulation: &Simulation) -> u64 {
    simulation.world().engine.as_ref().unwrap().shared.log.durable.get().0
}

/// Returns the stretch of the log that the requests have written.
fn written_by(simulation: &Simulation, link: &mut impl Link, requests: &[Request]) -> Range<u64> {
    let start = log_end(simulation);
    requests.iter().for_each(|request| _ = link.ok(request));
    simulation.advance(SECOND);
    start..log_end(simulation)
}

fn zero(simulation: &Simulation, stretch: Range<u64>) {
    for (name, at) in stretch.step_by(BLOCK).map(segment_of) {
        simulation.disk().tamper(&name, |bytes| bytes[at..at + BLOCK].fill(0));
    }
}

fn stop(simulation: &Simulation) {
    simulation.advance(SECOND);
    simulation.kill();
}

pub const HARMS: [&str; 4] = ["flipped", "cut short", "misplaced", "missing"];

/// In a segment it strikes the third block or what follows it, and in any other file the first.
pub fn harm(simulation: &Simulation, name: &str, harm: &str) {
    let (disk, at) = (simulation.disk(), if name.ends_with(".log") { 2 * BLOCK } else { 0 });
    let mut foreign = Vec::new();
    disk.tamper(&simulation.files(".log")[0], |bytes| foreign = bytes[3 * BLOCK..4 * BLOCK].to_vec());
    match harm {
        "flipped" => disk.tamper(name, |bytes| bytes[at + if at > 0 { 200 } else { 20 }] ^= 1),
        "cut short" => disk.tamper(name, |bytes| bytes.truncate(at + 100)),
        "misplaced" => disk.tamper(name, |bytes| bytes[at..at + BLOCK].copy_from_slice(&foreign)),
        _ => disk.remove(name).unwrap(),
    }
}

#[test]
fn every_harm_to_every_file_is_detected_and_costs_only_what_is_listed() {
    let files =
        [(".log", 0), (".log", 2), (".log", 5), (".index", 2), (".checkpoint", 0), (".checkpoint", 1)];
    for (kind, index) in files.into_iter().chain([("mark", 0), ("identity", 0)]) {
        for how in HARMS {
            println!("{kind} {index}: {how}");
            let harmed = || {
                let (simulation, stored) = stopped();
                let name = simulation.files(kind).remove(index);
                harm(&simulation, &name, how);
                (simulation, stored, name)
            };
            let (simulation, stored, name) = harmed();
            let (findings, is_derived) = (verify(&simulation), kind != ".log");
            let finding =
                findings.iter().find(|it| it.file == name || it.file == format!("*{kind}")).unwrap();
            assert!(
                is_derived || (finding.position.is_some() && finding.remedy.contains("kerolox log repair"))
            );

            let errors = simulation.start().map_or_else(
                |error| vec![error.to_string()],
                |()| {
                    let read = [0, 1].map(|queue| read_all(&mut simulation.connect(), "t", queue));
                    for ((served, errors), stored) in read.iter().zip(&stored) {
                        assert!(served.iter().all(|message| stored.contains(message)));
                        assert_eq!(served.len() + errors.len(), stored.len(), "none is skipped in silence");
                    }
                    read.into_iter().flat_map(|(_, errors)| errors).collect()
                },
            );
            let is_clear = |it: &String| {
                [&name, "at position", "kerolox log repair"].iter().all(|part| it.contains(part))
            };
            assert!(errors.is_empty() == is_derived && errors.iter().all(is_clear), "{errors:?}");

            let (simulation, stored, _) = harmed();
            let lost = assert_accounted(&simulation, &stored, &repair(&simulation));
            match (kind, how) {
                (".log", "flipped" | "misplaced") => assert_eq!(lost, 1),
                (".log", _) => assert!(lost <= 16),
                _ => assert_eq!(lost, 0),
            }
        }
    }
}

#[test]
fn the_intact_records_of_a_damaged_frame_stay_where_they_are_and_the_rest_is_kept_aside() {
    // A message's length, its body, and with it the frame's header.
    for (bytes, is_old) in
        [&[6][..], &[200], &[200, -2000]].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let (simulation, mut link) = with_topic();
        let mut stored: Messages = (0..40).map(|offset| (offset, body(offset, 500))).collect();
        let batch: Vec<_> = stored.iter().map(|(_, body)| body.clone()).collect();
        let frame = written_by(&simulation, &mut link, &[Request::batch("t", 0, &batch)]);
        let third = frame.start + 48 + 3 * (16 + 91 + 1 + 500);
        stored.extend(fill(&mut link, 0, 40..if is_old { 80 } else { 41 }));
        stop(&simulation);
        bytes
            .iter()
            .for_each(|&byte| flip_at(&simulation, third.saturating_add_signed(byte).max(frame.start)));
        let mut damaged = Vec::new();
        let (name, at) = segment_of(frame.start);
        simulation
            .disk()
            .tamper(&name, |all| damaged = all[at..][..(frame.end - frame.start) as usize].to_vec());

        let losses = repair(&simulation);
        let certain: Vec<_> = losses.offsets.iter().filter(|it| !it.is_precaution).collect();
        assert!(matches!(certain[..], [it] if (it.queue, it.first.0, it.last.0) == (0, 3, 3)), "{certain:?}");
        assert_eq!(assert_accounted(&simulation, &[stored], &losses), 1);
        simulation.disk().tamper(&simulation.files(".damaged")[0], |kept| assert!(*kept == damaged));
    }
}

#[test]
fn offsets_that_may_have_been_acknowledged_at_a_queues_end_are_never_used_again() {
    let (simulation, mut link) = with_topic();
    let early = fill(&mut link, 0, 0..2);
    let lost = written_by(&simulation, &mut link, &[Request::batch("t", 1, &vec![vec![1]; 100])]);
    link.ok(&Request::commit("t", 1, 100));
    stop(&simulation);
    zero(&simulation, lost);
    let losses = repair(&simulation);
    assert!(losses.offsets.iter().all(|it| it.is_precaution));
    assert_accounted(&simulation, &[early, (0..100).map(|offset| (offset, vec![1])).collect()], &losses);

    // From the older checkpoint, and from the very beginning, it comes to the same.
    let end = simulation.connect().offset(MAX_OFFSET, "t", 1);
    let first = simulation.connect().ok(&Request::pull("t", 1, 0).with("maxMsgNums", 1));
    assert_eq!(messages(&first), [(end - 1, b"next".to_vec())], "one pull crosses the whole gap");
    for count in 1..=2 {
        stop(&simulation);
        simulation
            .files(".checkpoint")
            .iter()
            .rev()
            .take(count)
            .for_each(|it| harm(&simulation, it, "missing"));
        simulation.start().unwrap();
        let (served, errors) = read_all(&mut simulation.connect(), "t", 1);
        assert_eq!((served, errors), (vec![(end - 1, b"next".to_vec())], vec![]));
    }
}

#[test]
fn topics_and_groups_that_later_records_need_are_made_up() {
    let (simulation, mut link) = with_topic();
    let heartbeat = |topic| Request::heartbeat("c", "g", topic, |_| {});
    link.ok(&Request::send("t", 0, "of the deleted topic"));
    let requests = [Request::delete_topic("t"), Request::topic("t", 4), heartbeat("t")];
    let lost = written_by(&simulation, &mut link, &requests);
    link.ok(&Request::send("t", 3, "kept"));
    link.ok(&heartbeat("other"));
    stop(&simulation);
    assert!(simulation.files(".checkpoint").is_empty());
    zero(&simulation, lost);
    assert_eq!(repair(&simulation).topics, BTreeSet::from(["t".into()]));
    simulation.advance(SECOND);
    simulation.restart();
    let mut link = simulation.connect();
    assert_eq!(simulation.route("t"), (4, 4));
    assert_eq!(
        [0, 3].map(|queue| bodies(read_all(&mut link, "t", queue).0)),
        [vec![], vec!["kept".to_owned()]]
    );
}

#[test]
fn a_lost_timer_is_listed_and_a_lost_release_happens_again() {
    let (simulation, mut link) = with_topic();
    let lost = position(&link.ok(&Request::send("t", 0, "lost").after_ms(500_000)));
    link.ok(&Request::send("t", 0, "released").after_ms(20_000));
    link.ok(&Request::send("t", 0, "later").after_ms(100_000));
    fill(&mut link, 1, 0..40);
    let release = log_end(&simulation);
    simulation.advance(30 * SECOND);
    assert_eq!(bodies(link.drain("t", 0, 0)), ["released"]);
    stop(&simulation);
    [lost + 100, release + 100].into_iter().for_each(|at| flip_at(&simulation, at));
    assert_eq!(repair(&simulation).pending, [Position(lost)]);
    simulation.advance(600 * SECOND);
    let mut link = simulation.connect();
    let (served, _) = read_all(&mut link, "t", 0);
    assert!(served[0].0 > 0, "its first offset is not used again");
    assert_eq!(
        (bodies(served), link.figure("timerCongestNum")),
        (vec!["released".into(), "later".into()], "0".into())
    );
}

#[test]
fn searches_by_time_and_retention_get_past_a_gap() {
    let (simulation, _) = stopped();
    harm(&simulation, &simulation.files(".log")[2], "missing");
    harm(&simulation, &simulation.files(".log")[4], "flipped");
    let losses = repair(&simulation);
    let mut link = simulation.connect();
    let search = |time| Request::on_queue(SEARCH_OFFSET, "t", 0).with("timestamp", time);
    assert_eq!([0, i64::MAX].map(|time| number(&link.ok(&search(time)), "offset")), [0, 65]);

    simulation.world().settings.log.retention_bytes = Some(3 * SEGMENT_BYTES as u64);
    simulation.restart();
    let mut link = simulation.connect();
    let stored = fill(&mut link, 0, 65..200);
    stop(&simulation);
    assert!(!losses.offsets.is_empty() && try_repair(&simulation).unwrap().offsets.is_empty());
    simulation.start().unwrap();
    let mut link = simulation.connect();
    assert!(link.offset(MIN_OFFSET, "t", 0) > 100 && stored.ends_with(&link.drain("t", 0, 0)));
    assert!(simulation.files(".log").len() <= 9);
}

#[test]
fn with_no_checkpoint_and_no_beginning_the_retained_messages_and_timers_are_salvaged() {
    let simulation = Simulation::started(|it| it.log.retention_bytes = Some(4 * SEGMENT_BYTES as u64));
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    link.ok(&Request::send("t", 0, "timer").after_ms(100_000));
    let stored = fill(&mut link, 1, 0..200);
    simulation.advance(SECOND);
    let retained = link.drain("t", 1, 0);
    stop(&simulation);
    simulation.files(".checkpoint").iter().for_each(|name| harm(&simulation, name, "flipped"));
    assert!(matches!(simulation.start(), Err(LogError::NeedsRepair { .. })));
    simulation.world().settings.log.retention_bytes = None;
    repair(&simulation);
    simulation.advance(200 * SECOND);
    let mut link = simulation.connect();
    let (served, _) = read_all(&mut link, "t", 1);
    assert!(served.ends_with(&retained) && stored.ends_with(&served));
    assert_eq!(bodies(read_all(&mut link, "t", 0).0), ["timer"]);
}

#[test]
fn a_block_that_the_disk_will_not_read_costs_only_its_message() {
    for index in [2, 5] {
        let (simulation, stored) = stopped();
        let name = simulation.files(".log").remove(index);
        simulation.disk().set_faults(|faults| faults.bad_sector = Some((name.clone(), 5000)));
        let errors = match simulation.start() {
            Ok(()) => read_all(&mut simulation.connect(), "t", 0).1,
            Err(error) => vec![error.to_string()],
        };
        assert!(
            matches!(&errors[..], [it] if it.contains(&name) && it.contains("at position")),
            "{errors:?}"
        );
        simulation.kill();
        assert_eq!(assert_accounted(&simulation, &stored, &repair(&simulation)), 1);
    }
}

#[test]
fn a_power_cut_at_any_call_of_a_repair_loses_nothing_more() {
    let is_finished = |calls| {
        let (simulation, stored) = stopped();
        let segments = simulation.files(".log");
        harm(&simulation, &segments[2], "cut short");
        harm(&simulation, &segments[5], "flipped");
        harm(&simulation, &simulation.files(".checkpoint")[1], "flipped");
        let plan = repair::plan::<RepairState>(&simulation.disk(), &|_, _| {}).unwrap().unwrap();
        simulation.disk().set_faults(|faults| faults.calls_until_death = Some(calls));
        let is_finished = plan.carry_out(&simulation.disk()).is_ok();
        simulation.cut_power();
        // An operator may try the broker first.
        if calls % 2 == 0 && simulation.start().is_ok() {
            stop(&simulation);
        }
        let losses = repair(&simulation);
        assert_eq!(assert_accounted(&simulation, &stored, &losses), 15, "{calls} calls");
        assert!(simulation.files(".damaged").iter().any(|name| name.contains('-')));
        is_finished
    };
    assert!((0..).find(|&calls| is_finished(calls)) > Some(50));
}

#[test]
fn random_damage_costs_only_the_messages_that_it_touches() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    for seed in setting("SEED").map_or(0..setting("RUNS").unwrap_or(60), |seed| seed..seed + 1) {
        println!("seed {seed}");
        let ((simulation, mut link), mut rng) = (with_topic(), fastrand::Rng::with_seed(seed));
        let (start, mut stored, mut extents) = (log_end(&simulation), [Vec::new(), Vec::new()], Vec::new());
        for _ in 0..rng.usize(1..40) {
            let (queue, len_max) = (rng.usize(..2), rng.usize(9..2500));
            let offsets = (stored[queue].len() as u64..).take(rng.usize(1..10));
            let batch: Messages =
                offsets.map(|offset| (offset, body(offset, rng.usize(8..len_max)))).collect();
            let bodies: Vec<_> = batch.iter().map(|(_, body)| body.clone()).collect();
            let bytes = |body: &Vec<u8>| 16 + 91 + 1 + body.len() as u64;
            link.ok(&Request::batch("t", queue as u32, &bodies));
            let span = (48 + bodies.iter().map(bytes).sum::<u64>()).next_multiple_of(BLOCK as u64);
            let mut at = log_end(&simulation) - span + 48;
            for body in &bodies {
                extents.push(at..at + bytes(body));
                at += bytes(body);
            }
            stored[queue].extend(batch);
        }
        let (end, mut struck) = (log_end(&simulation), BTreeSet::new());
        stop(&simulation);
        for _ in 0..rng.usize(1..6) {
            let at = rng.u64(start..end);
            let at = if rng.bool() { at } else { at - at % BLOCK as u64 };
            let len_max = if rng.bool() { 2 } else { 9000 };
            struck.extend(at..end.min(at + rng.u64(1..len_max)));
        }
        for name in simulation.files(".log") {
            let first: u64 = name[..20].parse().unwrap();
            let here = struck.range(first..first + SEGMENT_BYTES as u64);
            simulation.disk().tamper(&name, |bytes| here.for_each(|at| bytes[(at - first) as usize] ^= 0x55));
        }
        let touched = extents.into_iter().filter(|extent| struck.range(extent.clone()).next().is_some());
        assert_eq!(assert_accounted(&simulation, &stored, &repair(&simulation)), touched.count());
    }
}

#[test]
fn a_group_members_log_is_refused() {
    let (simulation, _) = stopped();
    files::store(&simulation.disk(), files::RAFT, files::RAFT_MAGIC, b"").unwrap();
    assert!(try_repair(&simulation).unwrap_err().to_string().contains("mends it from a peer"));
}

#[test]
fn the_remains_of_a_torn_frame_under_a_damaged_skip_frame_take_no_offset() {
    // Fewer or more messages than were torn come after them, perhaps in a damaged frame, and a checkpoint may too.
    for (count, is_old, is_flipped) in
        [(1, false, false), (1, true, false), (8, false, true), (40, true, false), (40, true, true)]
    {
        let (simulation, mut link) = with_topic();
        let mut other = Vec::new();
        while SEGMENT_BYTES as u64 - log_end(&simulation) > 6 * BLOCK as u64 {
            other.extend(fill(&mut link, 0, other.len() as u64..other.len() as u64 + 1));
        }
        let torn = written_by(&simulation, &mut link, &[Request::batch("t", 1, &vec![vec![7; 500]; 30])]);
        simulation.kill();
        let ((name, at), mut remains) = (segment_of(torn.start), Vec::new());
        let blocks = at + BLOCK..at + (torn.end - torn.start) as usize;
        simulation.disk().tamper(&name, |bytes| remains = bytes[blocks.clone()].to_vec());
        zero(&simulation, torn);
        harm(&simulation, "mark", "missing");
        simulation.start().unwrap();
        // The first release's start left them there, if the frame had lost its header.
        simulation.disk().tamper(&name, |bytes| bytes[blocks].copy_from_slice(&remains));

        let (mut link, skip) = (simulation.connect(), log_end(&simulation));
        other.push((other.len() as u64, body(0, 25_000)));
        link.ok(&Request::send("t", 0, body(0, 25_000)));
        let stored: Messages = (0..count).map(|offset| (offset, body(offset, 100))).collect();
        let batch: Vec<_> = stored.iter().map(|(_, body)| body.clone()).collect();
        let frame = written_by(&simulation, &mut link, &[Request::batch("t", 1, &batch)]);
        let next = other.len() as u64;
        other.extend(fill(&mut link, 0, next..next + if is_old { 40 } else { 0 }));
        stop(&simulation);
        zero(&simulation, skip..skip + 1);
        if is_flipped {
            // In its padding, so that every record is intact.
            flip_at(&simulation, frame.end - 1);
        }
        repair(&simulation);
        let mut link = simulation.connect();
        let mut expected = stored;
        expected.push((number(&link.ok(&Request::send("t", 1, "next")), "queueOffset"), b"next".to_vec()));
        simulation.restart();
        let (mut served, errors) = read_all(&mut simulation.connect(), "t", 1);
        assert!(served.is_sorted_by(|a, b| a.0 < b.0) && errors.is_empty(), "{count}, {is_old}: {errors:?}");
        // One whose offset nothing else has taken cannot be told from a message that was acknowledged.
        served.retain(|(_, body)| is_old || *body != [7; 500]);
        assert!(served == expected, "{count}, {is_old}");
        assert!(read_all(&mut simulation.connect(), "t", 0).0 == other);
    }
}
