package kerolox.clients;

import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.spread;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET;

import java.util.List;
import kerolox.fixture.Admin.Counts;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import kerolox.fixture.OwnBroker;
import org.junit.jupiter.api.Test;

/** Readers that come to a topic after a resize. No queue counts as young, because that would hide a loss. */
@OwnBroker({"--young-queue-age", "0s"})
class LateReaderTest extends BrokerTest {
    private static final int FEW = 2;
    private static final int MANY = 4;
    private static final List<String> SENT = numbered("sent", 10 * MANY);

    private final String broadcastGroup = Names.unique("broadcast");
    private final String instanceName = Names.unique("instance");

    @Test
    void broadcastMemberThatWasAwayWhileTheTopicGrewMissesNothing() throws Exception {
        admin.putTopic(topic, FEW);
        broadcastMemberReadsAndLeaves(FEW);

        resize(MANY);
        spread(producer, topic, SENT);

        broadcastMember().awaitExactly(SENT);
    }

    @Test
    void broadcastMemberThatWasAwayWhileTheTopicShrankMissesNothing() throws Exception {
        admin.putTopic(topic, MANY);
        broadcastMemberReadsAndLeaves(MANY);

        spread(producer, topic, SENT);
        consumeAllAndShrink(MANY + SENT.size());

        broadcastMember().awaitExactly(SENT);
        awaitQueueCount(FEW);
    }

    @Test
    void resetReachesRetiredQueues() throws Exception {
        admin.putTopic(topic, MANY);
        spread(producer, topic, SENT);
        consumeAllAndShrink(SENT.size());

        admin.stock().resetOffsetByTimestamp(topic, group, 0, true);

        clients.member(group).join(topic).awaitExactly(SENT);
    }

    @Test
    void newFirstOffsetGroupReadsRetiredQueues() throws Exception {
        admin.putTopic(topic, MANY);
        spread(producer, topic, SENT);
        consumeAllAndShrink(SENT.size());

        clients.member(Names.unique("group")).join(topic).awaitExactly(SENT);
    }

    /** Starts the same member each time. */
    private Member broadcastMember() throws Exception {
        Member member = clients.member(broadcastGroup).named(instanceName);
        return member.broadcasting().from(CONSUME_FROM_LAST_OFFSET).join(topic);
    }

    /** It reads one message of each queue, so that its file has an offset for each. */
    private void broadcastMemberReadsAndLeaves(int queues) throws Exception {
        Member member = broadcastMember();
        Await.value(queues, () -> member.queueIds(topic).size(), "queues held");
        List<String> first = numbered("first", queues);
        spread(producer, topic, first);
        member.awaitExactly(first);
        member.leave();
    }

    private void consumeAllAndShrink(int messages) throws Exception {
        Member member = clients.member(group).join(topic);
        for (int id = 0; id < MANY; id++) {
            var queue = queue(id);
            Await.value((long) messages / MANY, () -> {
                member.commit(queue);
                return admin.committed(group, queue);
            }, "committed offset");
        }
        member.leave();
        resize(FEW);
    }

    private void resize(int queues) throws Exception {
        admin.putTopic(topic, queues);
        awaitQueueCount(queues);
    }

    private void awaitQueueCount(int queues) throws Exception {
        Await.value(new Counts(queues, queues), () -> admin.counts(topic), "queues in the route");
    }
}
