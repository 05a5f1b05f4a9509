package kerolox.clients;

import static java.util.stream.Collectors.groupingBy;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.numbered;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.HashSet;
import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class OrderlyTest extends BrokerTest {
    private static final int QUEUES = 4;
    private static final int KEYS = 8;
    private static final int STEPS = 20;

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, QUEUES);
    }

    @Test
    void eachKeyArrivesInOrderAtOneOfTwoMembers() throws Exception {
        Member first = clients.member(group).orderly().join(topic);
        Member second = clients.member(group).orderly().join(topic);
        first.awaitEvenSplit(second, topic, QUEUES);
        List<String> steps = numbered("step", STEPS);

        var byHash = new SelectMessageQueueByHash();
        for (String step : steps) {
            for (int key = 0; key < KEYS; key++) {
                Message message = message(topic, step);
                message.setKeys("key" + key);
                acknowledged(producer.send(message, byHash, key));
            }
        }

        Await.value(KEYS * STEPS, () -> first.received().size() + second.received().size(), "deliveries");
        var keys = new HashSet<String>();
        for (Member member : List.of(first, second)) {
            var byKey = member.received().stream().collect(groupingBy(MessageExt::getKeys));
            assertEquals(KEYS / 2, byKey.size(), "keys at one member");
            byKey.forEach((key, messages) -> assertEquals(steps, bodies(messages), key));
            keys.addAll(byKey.keySet());
        }
        assertEquals(KEYS, keys.size());
    }

    @Test
    void queueLockHasOneHolderPerGroup() throws Exception {
        Puller holder = clients.puller(group);
        Puller rival = clients.puller(group);
        awaitLock(holder, queue(0));

        assertFalse(rival.lock(queue(0)), "granted twice");
        awaitLock(rival, queue(1));
        awaitLock(clients.puller(), queue(0));

        rival.unlock(queue(0));
        assertFalse(rival.lock(queue(0)), "released by a client that did not hold it");
        awaitLock(holder, queue(0));

        holder.unlock(queue(0));
        awaitLock(rival, queue(0));
        assertFalse(holder.lock(queue(0)), "granted twice");
    }

    /** Asks repeatedly, because the client reports an answer later than 1 s as a refusal. */
    private static void awaitLock(Puller client, MessageQueue queue) throws Exception {
        Await.value(true, () -> client.lock(queue), "lock granted on " + queue);
    }
}
