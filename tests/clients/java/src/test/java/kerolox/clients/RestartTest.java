package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.tagged;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Kerolox;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import kerolox.fixture.OwnBroker;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.Test;

class RestartTest extends BrokerTest {
    private static final int QUEUES = 4;

    @Test
    @OwnBroker
    void stateSurvivesAKill(Kerolox broker) throws Exception {
        assertStateSurvives(() -> {
            broker.kill();
            broker.start();
        });
    }

    @Test
    @OwnBroker
    void stateSurvivesAKillAndAnotherShardCount(Kerolox broker) throws Exception {
        assertStateSurvives(() -> {
            broker.kill();
            broker.start(Kerolox.SHARDS == 2 ? 1 : 2);
        });
    }

    @Test
    @OwnBroker
    void stateSurvivesACleanStop(Kerolox broker) throws Exception {
        assertStateSurvives(() -> {
            broker.stop();
            broker.start();
        });
    }

    /**
     * Without heartbeats, only a stored subscription lets the broker serve this consumer again.
     * The 5.x client heartbeats on reconnecting regardless, so 4.x is the one that proves it.
     */
    @Test
    @OwnBroker
    void runningConsumerCarriesOnWithItsSubscription(Kerolox broker) throws Exception {
        admin.putTopic(topic, 1);
        Member member = clients.member(group);
        member.consumer().setHeartbeatBrokerInterval(Integer.MAX_VALUE);
        member.join(topic, "before || after");
        acknowledged(producer.send(tagged(topic, "before")));
        member.awaitExactly(List.of("before"));
        broker.kill();
        broker.start();
        // The 4.x client gives up on a pull that died with its connection only at its 30 s timeout.
        if (Admin.IS_VERSION_4) {
            Await.clockPast(System.currentTimeMillis() + 20_000);
        }

        DefaultMQProducer fresh = clients.producer();
        acknowledged(fresh.send(tagged(topic, "other")));
        acknowledged(fresh.send(tagged(topic, "after")));
        Await.value(Set.of("before", "after"), () -> Set.copyOf(member.bodies()), "bodies received");
    }

    /** Checks topics, messages and committed offsets, through clients that never met the old process. */
    private void assertStateSurvives(Await.Action restart) throws Exception {
        String deleted = Names.unique("deleted");
        admin.putTopic(deleted, 1);
        admin.deleteTopic(deleted);
        admin.putTopic(topic, QUEUES);
        Puller committer = clients.puller(group);
        var before = new ArrayList<List<String>>();
        for (int id = 0; id < QUEUES; id++) {
            send(producer, queue(id), numbered("queue" + id, 10));
            before.add(fingerprints(committer.readAll(queue(id), 10)));
            committer.commit(queue(id), id + 1);
        }
        String autoCreated = Names.unique("auto");
        SendResult last = acknowledged(producer.send(message(autoCreated, "last")));

        restart.run();

        admin = clients.admin();
        producer = clients.producer();
        Puller puller = clients.puller();
        assertEquals(new Admin.Counts(QUEUES, QUEUES), admin.counts(topic));
        assertFalse(admin.topics().contains(deleted), "a deleted topic is back");
        assertEquals(List.of("last"), bodies(puller.readAll(last.getMessageQueue(), 1)));
        for (int id = 0; id < QUEUES; id++) {
            assertEquals(before.get(id), fingerprints(puller.readAll(queue(id), 10)));
            assertEquals(id + 1, admin.committed(group, queue(id)), "committed offset");
            assertEquals(10, send(producer, queue(id), List.of("next")).get(0).getQueueOffset());
            assertEquals("next", body(puller.readAll(queue(id), 11).get(10)));
        }
    }

    private static List<String> fingerprints(List<MessageExt> messages) {
        return messages.stream()
            .map(message -> "%s id=%s position=%d stored=%d".formatted(
                body(message), message.getMsgId(), message.getCommitLogOffset(), message.getStoreTimestamp()))
            .toList();
    }
}
