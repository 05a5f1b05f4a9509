package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.tagged;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Traffic;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class LitePullTest extends BrokerTest {
    private final Traffic traffic = new Traffic();

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, 2);
    }

    @Test
    void subscriberReadsEveryQueueInOrder() throws Exception {
        List<String> left = numbered("left", 25);
        List<String> right = numbered("right", 25);
        send(producer, queue(0), left);
        DefaultLitePullConsumer consumer = clients.litePullConsumer(group, traffic);
        consumer.subscribe(topic, "*");
        consumer.start();

        assertEquals(left, poll(consumer, left.size()));
        send(producer, queue(1), right);
        assertEquals(right, poll(consumer, right.size()));
    }

    @Test
    void subscriberGetsOnlyItsTags() throws Exception {
        for (String tag : List.of("c", "a", "c", "b")) {
            acknowledged(producer.send(tagged(topic, tag), queue(0)));
        }
        DefaultLitePullConsumer consumer = clients.litePullConsumer(group, traffic);
        consumer.subscribe(topic, "a || b");
        consumer.start();

        assertEquals(List.of("a", "b"), poll(consumer, 2));
    }

    @Test
    void seekRereadsAnAssignedQueue() throws Exception {
        List<String> sent = numbered("message", 8);
        send(producer, queue(0), List.of("unassigned"));
        send(producer, queue(1), sent);
        clients.puller().awaitEnd(queue(1), 8);
        DefaultLitePullConsumer consumer = assigned(queue(1));
        assertEquals(sent, poll(consumer, 8));
        // The client can lose a seek that falls between two pulls.
        Await.passes(() -> assertTrue(traffic.pulls() >= 2, "no pull is waiting at the end"));

        consumer.seek(queue(1), 3);

        assertEquals(sent.subList(3, 8), poll(consumer, 5));
    }

    /** To the broker this looks much like a member that has lost its offsets, which it would move back. */
    @Test
    void broadcastSubscriberCanSeekToTheEnd() throws Exception {
        send(producer, queue(0), List.of("read"));
        DefaultLitePullConsumer consumer = clients.litePullConsumer(group, traffic);
        // The enum's package differs between client versions, so it cannot be named.
        var models = consumer.getMessageModel().getDeclaringClass();
        consumer.setMessageModel(Enum.valueOf(models, "BROADCASTING"));
        consumer.subscribe(topic, "*");
        consumer.start();
        assertEquals(List.of("read"), poll(consumer, 1));
        consumer.pause(List.of(queue(0)));
        send(producer, queue(0), numbered("passed over", 30));
        clients.puller().awaitEnd(queue(0), 31);

        consumer.seekToEnd(queue(0));
        send(producer, queue(0), List.of("next"));
        consumer.resume(List.of(queue(0)));

        assertEquals(List.of("next"), poll(consumer, 1));
    }

    @Test
    void nextConsumerStartsAtTheCommittedOffset() throws Exception {
        List<String> before = numbered("before", 6);
        List<String> after = numbered("after", 4);
        send(producer, queue(0), before);
        DefaultLitePullConsumer first = assigned(queue(0));
        assertEquals(before, poll(first, 6));

        first.commit(Set.of(queue(0)), true);

        Await.value(6L, () -> admin.committed(group, queue(0)), "committed offset");
        first.shutdown();
        send(producer, queue(0), after);
        assertEquals(after, poll(assigned(queue(0)), 4));
    }

    private DefaultLitePullConsumer assigned(MessageQueue queue) throws Exception {
        DefaultLitePullConsumer consumer = clients.litePullConsumer(group, traffic);
        consumer.setAutoCommit(false);
        consumer.start();
        consumer.assign(List.of(queue));
        return consumer;
    }

    /** Polls until at least this many messages have come, and returns all of their bodies. */
    private static List<String> poll(DefaultLitePullConsumer consumer, int count) throws Exception {
        var polled = new ArrayList<String>();
        Await.passes(() -> {
            polled.addAll(bodies(consumer.poll(100)));
            assertTrue(polled.size() >= count, "polled only " + polled);
        });
        return polled;
    }
}
