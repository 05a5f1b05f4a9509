package kerolox.clients;

import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.sorted;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET;
import static org.junit.jupiter.api.parallel.ExecutionMode.SAME_THREAD;

import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Kerolox;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import kerolox.fixture.OwnBroker;
import kerolox.fixture.Timers;
import kerolox.fixture.TopicCommand;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.parallel.Execution;

/**
 * A topic spreads to a second broker, which registers with the first one's name server. No queue counts
 * as young, because that would hide a loss. The tests take turns, so that they add only one broker to
 * the run's locked memory.
 */
@Execution(SAME_THREAD)
@OwnBroker({"--young-queue-age", "0s"})
class SecondBrokerTest extends BrokerTest {
    private static final String SECOND = "broker-b";
    private static final List<String> EARLIER = numbered("earlier", 20);
    private static final List<String> LATER = numbered("later", 20);

    private Kerolox second;

    @BeforeEach
    void createTopicOnFirstBroker(Kerolox first) throws Exception {
        admin.putTopic(topic, 1);
        second = new Kerolox("second",
            "--broker-name", SECOND, "--namesrv", first.namesrv(), "--young-queue-age", "0s");
    }

    @AfterEach
    void stopSecondBroker() throws Exception {
        second.close();
    }

    @Test
    void groupThatWasOfflineMissesNothingAndANewGroupStartsAtTheEnd() throws Exception {
        Member before = lastOffsetMember(group).join(topic);
        Await.value(List.of(0), () -> before.queueIds(topic), "queues held");
        before.leave();

        addSecondBroker();
        sendToSecondBroker(EARLIER);
        Member returned = lastOffsetMember(group).join(topic);
        Member fresh = lastOffsetMember(Names.unique("group")).join(topic);
        Member freshBroadcast = lastOffsetMember(Names.unique("group")).broadcasting().join(topic);
        for (Member member : List.of(returned, fresh, freshBroadcast)) {
            Await.value(List.of(0, 0), () -> member.queueIds(topic), "queues held");
        }
        sendToSecondBroker(LATER);

        fresh.awaitExactly(LATER);
        freshBroadcast.awaitExactly(LATER);
        returned.awaitExactly(sorted(EARLIER, LATER));
    }

    @Test
    void broadcastMemberThatFindsTheBrokerAfterTheProducerMissesNothing() throws Exception {
        Member member = lastOffsetMember(group).broadcasting();
        if (!Timers.ARE_DEFAULT) {
            member.consumer().setPollNameServerInterval(Integer.MAX_VALUE);
        }
        member.join(topic);
        Await.value(List.of(0), () -> member.queueIds(topic), "queues held");

        addSecondBroker();
        sendToSecondBroker(EARLIER);
        if (!Timers.ARE_DEFAULT) {
            // This stands in for the client's next route poll.
            MQClientManager.getInstance().getOrCreateMQClientInstance(member.consumer())
                .updateTopicRouteInfoFromNameServer(topic);
        }

        member.awaitExactly(EARLIER);
    }

    private Member lastOffsetMember(String name) {
        return clients.member(name).from(CONSUME_FROM_LAST_OFFSET);
    }

    /** The broker starts only now, or clients would already find it in the default topic's route. */
    private void addSecondBroker() throws Exception {
        second.start(1);
        new TopicCommand(second, topic).create(1);
        Await.value(2, () -> admin.stock().examineTopicRouteInfo(topic).getQueueDatas().size(), "brokers");
    }

    private void sendToSecondBroker(List<String> bodies) throws Exception {
        send(producer, new MessageQueue(topic, SECOND, 0), bodies);
    }
}
