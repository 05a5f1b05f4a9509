//! What an answer promises when the disk stalls, fails or fills up.

use kerolox::internals::flush::Stage;
use kerolox::internals::wire::request::{MAX_OFFSET, QUERY_OFFSET};

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, bodies};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

#[test]
fn a_stalled_disk_delays_sends_and_nothing_else() {
    let (simulation, mut producer) = with_topic();
    let stored = fill(&mut producer, 0, 0..1);
    simulation.disk().set_faults(|faults| faults.stalled = true);
    producer.write(&Request::send("t", 0, "slow").encode());
    simulation.advance(5 * SECOND);
    assert!(producer.try_read().is_none());
    assert_eq!(simulation.connect().drain("t", 0, 0), stored, "only what is committed is seen");
    simulation.disk().set_faults(|faults| faults.stalled = false);
    assert_eq!(producer.read().unwrap().header.code, 0);
}

#[test]
fn at_the_deadline_a_placed_send_is_unknown_and_an_unplaced_one_is_not_stored() {
    let (simulation, mut link) = with_topic();
    simulation.disk().set_faults(|faults| faults.stalled = true);
    link.write(&Request::send("t", 0, "placed").encode());
    simulation.advance(SECOND);
    link.write(&Request::send("t", 0, "unplaced").encode());
    assert_eq!([(); 2].map(|()| link.read().unwrap().header.code), [1, 14]);
    simulation.disk().set_faults(|faults| faults.stalled = false);
    simulation.advance(SECOND);
    assert!(link.try_read().is_none(), "each send is answered once");
    assert_eq!(link.drain("t", 0, 0), [(0, b"placed".to_vec())], "a deadline cancels no write");
}

#[test]
fn after_a_failed_write_or_sync_nothing_is_acknowledged() {
    // A lone send makes two calls: its write and its sync.
    for failing_call in 0..2 {
        let (simulation, mut link) = with_topic();
        let stored = fill(&mut link, 0, 0..1);
        simulation.advance(SECOND);
        simulation.disk().set_faults(|faults| faults.calls_until_error = Some(failing_call));
        link.refused(
            &Request::send("t", 0, "doomed"),
            1,
            ["cannot write", "cannot sync"][failing_call as usize],
        );
        link.refused(&Request::send("t", 1, "later"), 14, "the log has failed");
        link.refused(&Request::commit("t", 0, 1), 14, "the log has failed");
        link.refused(&Request::topic("other", 1), 14, "the log has failed");
        assert_eq!(link.drain("t", 0, 0), stored);
        simulation.restart();
        simulation.connect().ok(&Request::send("t", 1, "again"));
    }
}

#[test]
fn a_full_disk_refuses_sends_keeps_working_and_resumes() {
    let (simulation, mut link) = with_topic();
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(6 * SEGMENT_BYTES as u64));
    let send = Request::send("t", 0, vec![7; 3000]);
    let stored =
        std::iter::repeat_with(|| link.call(&send)).take_while(|answer| answer.header.code == 0).count();
    assert!(stored > 40, "only {stored} messages fitted");
    link.refused(&send, 14, "the disk is full");
    link.ok(&Request::commit("t", 0, 5));

    simulation.restart();
    let mut link = simulation.connect();
    link.refused(&send, 14, "the disk is full");
    assert_eq!((link.drain("t", 0, 0).len(), link.offset(QUERY_OFFSET, "t", 0)), (stored, 5));
    simulation.disk().set_faults(|faults| faults.capacity_bytes = None);
    simulation.advance(SECOND);
    link.ok(&send);
}

#[test]
fn a_full_disk_that_copies_on_write_refuses_sends_and_resumes_without_a_restart() {
    // The flush core writes a small frame, and with `--durability async` a shard does.
    for stage in [Stage::Copied, Stage::Written] {
        let simulation = Simulation::started(|settings| settings.acknowledge_at = stage);
        let (mut placed, mut link) = (simulation.connect(), simulation.connect());
        link.ok(&Request::send("t", 0, "before"));
        simulation.advance(SECOND);
        simulation
            .disk()
            .set_faults(|faults| (faults.copies_on_write, faults.capacity_bytes) = (true, Some(0)));
        placed.write(&Request::send("t", 0, "placed").encode());
        simulation.advance(SECOND);
        link.refused(&Request::send("t", 0, "refused"), 14, "the disk is full");
        assert_eq!(bodies(link.drain("t", 0, 0)), ["before"]);

        simulation.disk().set_faults(|faults| faults.capacity_bytes = None);
        assert_eq!(placed.read().unwrap().header.code, 0);
        simulation.advance(SECOND);
        link.ok(&Request::send("t", 0, "after"));
        simulation.advance(SECOND);
        simulation.restart();
        assert_eq!(bodies(simulation.connect().drain("t", 0, 0)), ["before", "placed", "after"]);
    }
}

#[test]
fn a_disk_with_no_room_for_a_checkpoint_is_called_full_too() {
    let simulation = Simulation::started(|settings| settings.log.memory_bytes = 4 * SEGMENT_BYTES);
    let mut link = simulation.connect();
    let send = Request::send("t", 0, vec![7; 1000]);
    link.ok(&send);
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(0));
    let refusal = std::iter::repeat_with(|| link.call(&send).header).find(|it| it.code != 0).unwrap();
    assert!(refusal.code == 14 && refusal.remark.contains("the disk is full"), "{}", refusal.remark);
    simulation.disk().set_faults(|faults| faults.capacity_bytes = None);
    simulation.advance(SECOND);
    link.ok(&send);
}

#[test]
fn async_durability_answers_before_the_sync_but_shows_nothing_before_it() {
    let simulation = Simulation::started(|settings| settings.acknowledge_at = Stage::Written);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 1));
    simulation.advance(SECOND);
    simulation.disk().set_faults(|faults| faults.calls_until_error = Some(1));
    link.ok(&Request::send("t", 0, "written, never synced"));
    simulation.advance(SECOND);
    assert_eq!(link.offset(MAX_OFFSET, "t", 0), 0);
}

#[test]
fn an_unanswered_offset_is_durable_within_a_second() {
    let (simulation, mut link) = with_topic();
    fill(&mut link, 0, 0..3);
    link.write(&Request::commit("t", 0, 2).oneway().encode());
    simulation.advance(SECOND);
    simulation.restart();
    assert_eq!(simulation.connect().offset(QUERY_OFFSET, "t", 0), 2);
}

#[test]
fn an_idle_broker_writes_nothing_though_consumers_repeat_themselves() {
    let (simulation, mut link) = with_topic();
    fill(&mut link, 0, 0..3);
    let lock = Request::lock(kerolox::internals::wire::request::LOCK_QUEUES, "c", "g", "t", 0);
    let routine = [Request::heartbeat("c", "g", "t", |_| {}), Request::commit("t", 0, 3), lock];
    let mut clocks = Vec::new();
    for _ in 0..6 {
        routine.iter().for_each(|request| _ = link.ok(request));
        assert_eq!(link.call(&Request::pull("t", 0, 3).held()).header.code, 19);
        clocks.push(simulation.disk().write_clock());
    }
    assert_eq!(clocks, [clocks[0]; 6]);
}

#[test]
fn a_restart_reads_no_more_for_a_longer_log() {
    let bytes_read = [64, 1024].map(|messages| {
        let (simulation, mut link) = with_topic();
        let stored = fill(&mut link, 0, 0..messages);
        simulation.advance(SECOND);
        let before = simulation.disk().bytes_read();
        simulation.restart();
        let bytes_read = simulation.disk().bytes_read() - before;
        assert_eq!(simulation.connect().drain("t", 0, 0), stored);
        bytes_read
    });
    assert_eq!(bytes_read[0], bytes_read[1]);
}

#[test]
fn offsets_cannot_use_up_the_room_that_retention_needs_on_a_full_disk() {
    let simulation = Simulation::started(|settings| settings.log.retention = 100 * SECOND);
    let mut link = simulation.connect();
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(6 * SEGMENT_BYTES as u64));
    let send = Request::send("t", 0, vec![7; 3000]);
    while link.call(&send).header.code == 0 {}
    assert!((0..20).any(|offset| link.call(&Request::commit("t", 0, offset)).header.code == 14));
    simulation.advance(110 * SECOND);
    link.ok(&send);
}

#[test]
fn a_start_replaces_a_mark_that_is_copied_on_write_so_that_it_advances_on_a_full_disk() {
    let (simulation, _) = with_topic();
    simulation.disk().copy_on_write("mark");
    // With no room for a new one, the broker starts all the same.
    for capacity_bytes in [Some(0), None] {
        simulation.disk().set_faults(|faults| faults.capacity_bytes = capacity_bytes);
        simulation.restart();
    }
    let read_mark = || {
        let mut mark = Vec::new();
        simulation.disk().tamper("mark", |bytes| mark.clone_from(bytes));
        mark
    };
    let before = read_mark();
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(0));
    simulation.connect().ok(&Request::commit("t", 0, 0));
    simulation.advance(3 * SECOND);
    assert!(read_mark() != before, "the mark stood still");
}
