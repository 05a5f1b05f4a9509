package kerolox.clients;

import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.spread;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_TIMESTAMP;

import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import kerolox.fixture.OwnBroker;
import org.apache.rocketmq.common.UtilAll;
import org.junit.jupiter.api.Test;

/** Where a group with no committed offsets starts. */
class NewGroupTest extends BrokerTest {
    private static final List<String> OLD = numbered("old", 6);
    private static final List<String> NEW = numbered("new", 6);

    @Test
    void lastOffsetGroupReadsAYoungQueueFromItsStart() throws Exception {
        createTopicWithOldMessages();

        clients.member(group).from(CONSUME_FROM_LAST_OFFSET).join(topic).awaitExactly(OLD);
    }

    @Test
    @OwnBroker({"--young-queue-age", "0s"})
    void lastOffsetGroupSkipsAnOldQueueAndFirstOffsetGroupDoesNot() throws Exception {
        createTopicWithOldMessages();
        Member last = clients.member(group).from(CONSUME_FROM_LAST_OFFSET).join(topic);
        Member first = clients.member(Names.unique("group")).from(CONSUME_FROM_FIRST_OFFSET).join(topic);
        Await.value(List.of(0, 1), () -> last.queueIds(topic), "queues held");

        spread(producer, topic, NEW);

        last.awaitExactly(NEW);
        first.awaitExactly(sorted(OLD, NEW));
    }

    @Test
    @KeroloxOnly
    void timestampGroupStartsAtItsTimeEvenOnAYoungQueue() throws Exception {
        createTopicWithOldMessages();
        // The client's start time has whole seconds only.
        long start = (System.currentTimeMillis() / 1000 + 1) * 1000;
        Await.clockPast(start);
        spread(producer, topic, NEW);

        Member member = clients.member(group).from(CONSUME_FROM_TIMESTAMP);
        member.consumer().setConsumeTimestamp(UtilAll.timeMillisToHumanString3(start));

        member.join(topic).awaitExactly(NEW);
    }

    @Test
    void groupThatSubscribedBeforeItsTopicExistedMissesNothing() throws Exception {
        Member member = clients.member(group).from(CONSUME_FROM_LAST_OFFSET).join(topic);

        createTopicWithOldMessages();

        member.awaitExactly(OLD);
    }

    @Test
    @OwnBroker({"--young-queue-age", "0s"})
    void earlySubscriptionCountsEvenIfTheGroupIsOfflineAndNoQueueIsYoung() throws Exception {
        // A client heartbeats only to brokers in its routes, so it needs one topic that exists.
        String existing = Names.unique("existing");
        admin.putTopic(existing, 1);
        Member early = clients.member(group).from(CONSUME_FROM_LAST_OFFSET);
        early.consumer().subscribe(existing, "*");
        early.join(topic);
        Await.value(List.of(0), () -> early.queueIds(existing), "queues held");
        early.leave();

        createTopicWithOldMessages();

        clients.member(group).from(CONSUME_FROM_LAST_OFFSET).join(topic).awaitExactly(OLD);
    }

    private void createTopicWithOldMessages() throws Exception {
        admin.putTopic(topic, 2);
        spread(producer, topic, OLD);
    }
}
