package kerolox.clients;

import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.spread;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Names;
import kerolox.fixture.Puller;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class OffsetTest extends BrokerTest {
    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, 2);
    }

    @Test
    void minAndMaxOffsetBoundEachQueue() throws Exception {
        send(producer, queue(0), numbered("message", 7));

        Await.value(7L, () -> admin.stock().maxOffset(queue(0)), "max offset");
        assertEquals(0, admin.stock().minOffset(queue(0)));
        assertEquals(0, admin.stock().maxOffset(queue(1)));
        assertEquals(0, admin.stock().minOffset(queue(1)));
    }

    @Test
    void searchFindsTheFirstMessageStoredAtOrAfterATime() throws Exception {
        List<Long> times = storeAtDistinctTimes(5);

        for (int offset = 0; offset < times.size(); offset++) {
            assertEquals(offset, admin.stock().searchOffset(queue(0), times.get(offset) - 1), "just before");
            assertEquals(offset, admin.stock().searchOffset(queue(0), times.get(offset)), "exactly at");
        }
        assertEquals(5, admin.stock().searchOffset(queue(0), times.get(4) + 1), "after the last");
        assertEquals(0, admin.stock().searchOffset(queue(1), times.get(4)), "in an empty queue");
    }

    @Test
    void earliestStoreTimeIsThatOfTheFirstMessage() throws Exception {
        List<Long> times = storeAtDistinctTimes(2);

        assertEquals(times.get(0), admin.stock().earliestMsgStoreTime(queue(0)));
    }

    @Test
    void commitsArePerGroupAndQueueAndMayGoBackwards() throws Exception {
        spread(producer, topic, numbered("message", 10));
        String otherGroup = Names.unique("group");
        Puller ours = clients.puller(group);
        Puller theirs = clients.puller(otherGroup);
        // RocketMQ refuses commits from a group that it has not met.
        ours.readAll(queue(0), 5);
        theirs.readAll(queue(0), 5);

        ours.commit(queue(0), 4);
        ours.commit(queue(1), 3);
        theirs.commit(queue(0), 5);
        ours.commit(queue(0), 2);

        assertEquals(2, admin.committed(group, queue(0)));
        assertEquals(3, admin.committed(group, queue(1)));
        assertEquals(5, admin.committed(otherGroup, queue(0)));
    }

    /** Fills queue 0 with messages more than a millisecond apart, and returns their store times. */
    private List<Long> storeAtDistinctTimes(int count) throws Exception {
        for (String body : numbered("message", count)) {
            send(producer, queue(0), List.of(body));
            Await.clockPast(System.currentTimeMillis() + 2);
        }
        return clients.puller().readAll(queue(0), count).stream().map(MessageExt::getStoreTimestamp).toList();
    }
}
