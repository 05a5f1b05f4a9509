package kerolox.clients;

import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_TIMESTAMP;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Names;
import kerolox.fixture.OwnBroker;
import kerolox.fixture.Traffic;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.common.UtilAll;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Where a new group of lite pull consumers starts. Their heartbeats always say "from the last offset". */
class LitePullStartTest extends BrokerTest {
    private static final List<String> OLD = numbered("old", 3);
    private static final List<String> NEW = numbered("new", 3);

    @BeforeEach
    void createTopicWithOldMessages() throws Exception {
        admin.putTopic(topic, 1);
        send(producer, queue(0), OLD);
    }

    @Test
    @KeroloxOnly
    void timestampCountsEvenOnAYoungQueue() throws Exception {
        // The client's start time has whole seconds only.
        long start = (System.currentTimeMillis() / 1000 + 1) * 1000;
        Await.clockPast(start);
        send(producer, queue(0), NEW);
        DefaultLitePullConsumer consumer = subscriber(CONSUME_FROM_TIMESTAMP, new Traffic());
        consumer.setConsumeTimestamp(UtilAll.timeMillisToHumanString3(start));

        consumer.start();

        assertEquals(NEW.get(0), firstBody(consumer));
    }

    @Test
    void firstAndLastOffsetBothReadAYoungQueueFromItsStart() throws Exception {
        for (ConsumeFromWhere where : List.of(CONSUME_FROM_FIRST_OFFSET, CONSUME_FROM_LAST_OFFSET)) {
            DefaultLitePullConsumer consumer = subscriber(where, new Traffic());
            consumer.start();
            assertEquals(OLD.get(0), firstBody(consumer), where.name());
        }
    }

    @Test
    @OwnBroker({"--young-queue-age", "0s"})
    void lastOffsetSkipsAnOldQueueAndFirstOffsetDoesNot() throws Exception {
        var traffic = new Traffic();
        DefaultLitePullConsumer last = subscriber(CONSUME_FROM_LAST_OFFSET, traffic);
        DefaultLitePullConsumer first = subscriber(CONSUME_FROM_FIRST_OFFSET, new Traffic());
        last.start();
        first.start();
        Await.passes(() -> assertTrue(traffic.pulls() > 0, "no pull yet"));

        send(producer, queue(0), NEW);

        assertEquals(NEW.get(0), firstBody(last));
        assertEquals(OLD.get(0), firstBody(first));
    }

    /** A consumer in a new group, not yet started. */
    private DefaultLitePullConsumer subscriber(ConsumeFromWhere where, Traffic traffic) throws Exception {
        DefaultLitePullConsumer consumer = clients.litePullConsumer(Names.unique("group"), traffic);
        consumer.setConsumeFromWhere(where);
        consumer.subscribe(topic, "*");
        return consumer;
    }

    private static String firstBody(DefaultLitePullConsumer consumer) {
        List<String> polled = bodies(consumer.poll(Await.DEADLINE.toMillis()));
        assertFalse(polled.isEmpty(), "nothing was polled");
        return polled.get(0);
    }
}
