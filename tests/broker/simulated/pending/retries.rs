use kerolox::internals::wire::request::{LOCK_QUEUES, MAX_OFFSET, UPDATE_GROUP};
use serde_json::json;

use crate::simulated::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, bodies, decoded, number, position, raw_frame};

#[test]
fn a_message_backs_off_further_each_time_and_ends_as_a_dead_letter() {
    let (simulation, mut link) = with_topic();
    assert_eq!(simulation.route("%RETRY%g"), (1, 1), "a consumer asks before its first heartbeat");
    let receipt = link.ok(&Request::send("t", 1, "m").tagged("a").property("TIMER_DELIVER_MS", 5));
    let mut at = position(&receipt);
    for (attempt, seconds) in (1..).zip([10, 30, 60]) {
        let sent_ms = simulation.world().now.wall_ms;
        link.ok(&Request::send_back(at).with("maxReconsumeTimes", 3));
        simulation.restart();
        simulation.advance((seconds - 1) * SECOND);
        link = simulation.connect();
        let answer = link.ok(&Request::pull("%RETRY%g", 0, attempt as u64 - 1).held());
        let [copy] = decoded(&answer)[..] else { panic!("one message") };
        assert!((0..200).contains(&(copy.place().store_ms - sent_ms - 1000 * i64::from(seconds))));
        assert_eq!(
            (copy.draft().reconsume_times, copy.text(b"RETRY_TOPIC"), copy.text(b"TAGS")),
            (attempt, "t", "a")
        );
        assert_eq!(Some(copy.text(b"ORIGIN_MESSAGE_ID")), receipt.header.fields.field("msgId").value);
        at = copy.place().physical_offset;
    }
    link.ok(&Request::send_back(at).with("maxReconsumeTimes", 3));
    link.ok(&Request::send_back(position(&receipt)).with("delayLevel", -1));
    let answer = link.ok(&Request::pull("%DLQ%g", 0, 0));
    assert_eq!(decoded(&answer).iter().map(|it| it.draft().reconsume_times).collect::<Vec<_>>(), [4, 1]);
}

#[test]
fn a_send_to_the_retry_topic_is_a_dead_letter_once_it_is_out_of_attempts_or_its_group_is_orderly() {
    let (simulation, mut link) = with_topic();
    let retry = |body, times| Request::send("%RETRY%g", 0, body).property("DELAY", 1).with("j", times);
    link.ok(&Request::new(UPDATE_GROUP).body(json!({ "groupName": "g", "retryMaxTimes": 2 }).to_string()));
    link.ok(&retry("retried", 2).property("TRAN_MSG", true).after_ms(600_000));
    link.ok(&retry("past the group's limit", 3));
    link.ok(&retry("within its own", 3).with("l", 3));
    link.ok(&Request::lock(LOCK_QUEUES, "c", "g", "t", 0));
    link.ok(&retry("orderly", 0));
    assert_eq!(bodies(link.drain("%DLQ%g", 0, 0)), ["past the group's limit", "orderly"]);
    assert_eq!(link.offset(MAX_OFFSET, "%RETRY%g", 0), 0);
    simulation.advance(2 * SECOND);
    assert_eq!(bodies(link.drain("%RETRY%g", 0, 0)), ["retried", "within its own"]);
}

#[test]
fn an_offset_that_names_no_queued_message_is_refused_and_go_hears_nothing() {
    let (simulation, mut link) = with_topic();
    let real = position(&link.ok(&Request::send("t", 0, "real")));
    let mut record = Vec::new();
    simulation
        .disk()
        .tamper(&simulation.files(".log")[0], |bytes| record = bytes[real as usize..][..400].to_vec());
    let planted = position(&link.ok(&Request::send("t", 0, record))) + 16 + 88;
    let timer = position(&link.ok(&Request::send("t", 0, "timer").after_ms(600_000)));
    fill(&mut link, 1, 0..20);
    for offset in [0, 48, real + 1, planted, timer, 1 << 40, u64::MAX] {
        link.refused(&Request::send_back(offset), 1, "no message is stored at");
    }
    let from_go = |offset: u64| {
        let fields = json!({ "offset": offset.to_string(), "group": "g", "delayLevel": "-1" });
        raw_frame(0, json!({ "code": 36, "language": "GO", "extFields": fields }).to_string().as_bytes(), b"")
    };
    link.write(&from_go(planted));
    simulation.advance(5 * SECOND);
    assert!(link.try_read().is_none() && link.figure("timerCongestNum") == "1");
    link.write(&from_go(real));
    assert_eq!(number(&link.read().unwrap(), "queueOffset"), 0);

    simulation.disk().set_faults(|faults| faults.stalled = true);
    (0..2).for_each(|_| (link.write(&from_go(real)), simulation.advance(SECOND)).0);
    simulation.advance(15 * SECOND);
    assert!(link.try_read().is_none(), "neither \"unknown\" nor \"not stored\" may reach it");
}

#[test]
fn a_message_of_a_deleted_topic_cannot_be_sent_back_under_its_namesake() {
    let (_simulation, mut link) = with_topic();
    let at = position(&link.ok(&Request::send("t", 0, "old")));
    link.ok(&Request::delete_topic("t"));
    link.ok(&Request::topic("t", 1));
    let header = link.call(&Request::send_back(at).with("delayLevel", -1)).header;
    assert!(header.code != 0 && header.remark.contains("no message"), "{header:?}");
}
