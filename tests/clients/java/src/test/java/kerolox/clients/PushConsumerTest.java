package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.spread;
import static kerolox.fixture.Messages.tagged;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class PushConsumerTest extends BrokerTest {
    private static final int QUEUES = 4;

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, QUEUES);
    }

    @Test
    void everyGroupGetsTheBacklogAndThenLiveMessages() throws Exception {
        List<String> backlog = numbered("backlog", 160);
        List<String> live = numbered("live", 20);
        spread(producer, topic, backlog);

        Member ours = clients.member(group).join(topic);
        Member theirs = clients.member(Names.unique("group")).join(topic);
        ours.awaitExactly(backlog);
        spread(producer, topic, live);

        ours.awaitExactly(sorted(backlog, live));
        theirs.awaitExactly(sorted(backlog, live));
    }

    @Test
    void tagFilterDeliversMatchesAndCommitsPastTheRest() throws Exception {
        Member member = clients.member(group).join(topic, "a || b || 标签");

        for (String tag : List.of("a", "c", "标签", "ab", "b", "a", "c")) {
            acknowledged(producer.send(tagged(topic, tag), queue(0)));
        }

        member.awaitExactly(List.of("a", "a", "b", "标签"));
        // A broker may sit on the unmatched tail until the held pull expires, so one more match ends it.
        acknowledged(producer.send(tagged(topic, "b"), queue(0)));
        member.awaitExactly(List.of("a", "a", "b", "b", "标签"));
        Await.passes(() -> {
            member.commit(queue(0));
            assertEquals(8, admin.committed(group, queue(0)), "committed offset");
        });
    }

    @Test
    void restartedConsumerResumesAtItsCommittedOffsets() throws Exception {
        List<String> before = numbered("before", 3 * QUEUES);
        List<String> after = numbered("after", 2 * QUEUES);
        spread(producer, topic, before);
        Member first = clients.member(group).join(topic);
        first.awaitExactly(before);
        first.leave();
        for (int id = 0; id < QUEUES; id++) {
            MessageQueue queue = queue(id);
            Await.value(3L, () -> admin.committed(group, queue), "committed offset of " + queue);
        }

        spread(producer, topic, after);

        clients.member(group).join(topic).awaitExactly(after);
    }

    @Test
    void everyBroadcastMemberGetsEverything() throws Exception {
        List<String> backlog = numbered("backlog", 20);
        List<String> live = numbered("live", 20);
        spread(producer, topic, backlog);

        Member first = clients.member(group).broadcasting().join(topic);
        Member second = clients.member(group).broadcasting().join(topic);
        first.awaitExactly(backlog);
        spread(producer, topic, live);

        first.awaitExactly(sorted(backlog, live));
        second.awaitExactly(sorted(backlog, live));
    }
}
