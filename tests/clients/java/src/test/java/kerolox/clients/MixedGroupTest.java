package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.spread;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.message.Message;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Groups whose members differ in their subscriptions, as in a rolling deployment, or share a client id. */
@KeroloxOnly
class MixedGroupTest extends BrokerTest {
    private static final int QUEUES = 2;
    private static final List<String> A = numbered("a", 10 * QUEUES);
    private static final List<String> B = numbered("b", 10 * QUEUES);

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, QUEUES);
    }

    @Test
    void everyTagThatAMemberWantsIsDelivered() throws Exception {
        Member old = clients.member(group).join(topic, "A");
        Member canary = clients.member(group).join(topic, "B");
        old.awaitEvenSplit(canary, topic, QUEUES);

        sendBothTags();

        Await.value(sorted(A, B), () -> distinctBodies(old, canary), "bodies received");
    }

    @Test
    void orderlyQueueWaitsUntilTheMembersAgree() throws Exception {
        Member old = clients.member(group).orderly().join(topic, "A");
        Member canary = clients.member(group).orderly().join(topic, "A || B");
        old.awaitEvenSplit(canary, topic, QUEUES);
        int oldQueue = old.queueIds(topic).get(0);

        sendBothTags();
        Await.passes(() -> assertFalse(old.bodies().isEmpty(), "the old member has read nothing"));
        old.leave();

        Await.value(sorted(A, B), () -> distinctBodies(old, canary), "bodies received");
        assertEquals(List.of(A.get(oldQueue)), old.bodies(), "what precedes its queue's first B");
        List<Long> offsets = canary.received().stream()
            .filter(message -> message.getQueueId() == oldQueue)
            .map(message -> message.getQueueOffset())
            .toList();
        assertEquals(offsets.stream().sorted().toList(), offsets, "order of the queue that waited");
    }

    @Test
    void canaryReadsAllOfItsExtraTopic() throws Exception {
        String extra = Names.unique("extra");
        admin.putTopic(extra, QUEUES);
        Member old = clients.member(group).join(topic);
        Member canary = clients.member(group);
        canary.consumer().subscribe(extra, "*");
        canary.join(topic);

        spread(producer, topic, A);
        spread(producer, extra, B);

        Await.value(sorted(A, B), () -> distinctBodies(old, canary), "bodies received");
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void membersWithOneClientIdShareTheQueues(boolean isOrderly) throws Exception {
        String instanceName = Names.unique("twin");
        Member first = twin(instanceName, isOrderly);
        Member second = twin(instanceName, isOrderly);
        assertEquals(first.consumer().buildMQClientId(), second.consumer().buildMQClientId());
        first.awaitEvenSplit(second, topic, QUEUES);

        spread(producer, topic, A);
        Await.value(A, () -> sorted(first.bodies(), second.bodies()), "bodies received");

        first.leave();
        spread(producer, topic, B);
        Await.value(sorted(A, B), () -> distinctBodies(first, second), "bodies received");
    }

    private Member twin(String instanceName, boolean isOrderly) throws Exception {
        Member member = clients.member(group).named(instanceName);
        if (isOrderly) {
            member.orderly();
        }
        member.join(topic);
        // Otherwise the next client with this id would share its connections, as it is in the same JVM.
        MQClientManager.getInstance().removeClientFactory(member.consumer().buildMQClientId());
        return member;
    }

    /** In each queue the tags alternate, beginning with A. */
    private void sendBothTags() throws Exception {
        for (int i = 0; i < A.size(); i++) {
            acknowledged(producer.send(new Message(topic, "A", A.get(i).getBytes(UTF_8)), queue(i % QUEUES)));
            acknowledged(producer.send(new Message(topic, "B", B.get(i).getBytes(UTF_8)), queue(i % QUEUES)));
        }
    }

    /** A queue that changes hands may repeat messages. */
    private static List<String> distinctBodies(Member one, Member other) {
        return sorted(one.bodies(), other.bodies()).stream().distinct().toList();
    }
}
