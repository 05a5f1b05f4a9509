package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.tagged;
import static kerolox.fixture.Messages.with;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Member;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class RetryTest extends BrokerTest {
    private static final int ONE_SECOND_LEVEL = 1;
    private static final int NO_RETRY_LEVEL = -1;

    private final String retryTopic = "%RETRY%" + group;
    private final MessageQueue deadLetters = new MessageQueue("%DLQ%" + group, Admin.BROKER_NAME, 0);
    private final List<Attempt> attempts = new CopyOnWriteArrayList<>();

    /** One call of a listener. Holds the count apart, as an orderly consumer changes it in the message. */
    private record Attempt(MessageExt message, int reconsumeTimes, long atMillis) {
        Attempt(MessageExt message) {
            this(message, message.getReconsumeTimes(), System.currentTimeMillis());
        }
    }

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, 1);
    }

    @Test
    void failedMessageComesBackUntilItIsOutOfAttempts() throws Exception {
        Member member = failing(ONE_SECOND_LEVEL);
        member.consumer().setMaxReconsumeTimes(2);
        member.join(topic, "order");

        SendResult sent = acknowledged(producer.send(order()));

        MessageExt dead = clients.puller().readAll(deadLetters, 1).get(0);
        assertEquals(List.of("order 0", "order 1", "order 2"), history());
        for (Attempt attempt : attempts) {
            assertEquals(topic, attempt.message().getTopic());
            assertIsOrder(sent, attempt.message());
        }
        assertNotBefore(attempts.get(0).atMillis() + 1000, attempts.get(1));
        assertNotBefore(attempts.get(1).atMillis() + 1000, attempts.get(2));
        assertIsOrder(sent, dead);
        assertEquals(3, dead.getReconsumeTimes());
        assertEquals(topic, dead.getProperty("RETRY_TOPIC"));
        assertEquals(sent.getOffsetMsgId(), dead.getProperty("ORIGIN_MESSAGE_ID"));
        assertEquals(0, member.traffic().sends(), "sends, which the client falls back on if refused");
    }

    @Test
    @KeroloxOnly
    void messageWithTheLongestPropertiesIsRetriedAndDeadLettered() throws Exception {
        Member member = failing(ONE_SECOND_LEVEL);
        member.consumer().setMaxReconsumeTimes(1);
        member.join(topic);
        String value = "x".repeat(32_650);

        acknowledged(producer.send(with(message(topic, "long"), "v", value)));

        assertEquals(value, clients.puller().readAll(deadLetters, 1).get(0).getProperty("v"));
        assertEquals(List.of("long 0", "long 1"), history());
        assertEquals(topic, attempts.get(1).message().getTopic());
        assertEquals(value, attempts.get(1).message().getProperty("v"));
    }

    @Test
    void negativeDelayLevelSkipsTheRetries() throws Exception {
        Member member = failing(NO_RETRY_LEVEL).join(topic);

        SendResult sent = acknowledged(producer.send(order()));

        assertIsOrder(sent, clients.puller().readAll(deadLetters, 1).get(0));
        assertEquals(List.of("order 0"), history());
        assertEquals(0, member.traffic().sends(), "sends, which the client falls back on if refused");
    }

    /** An orderly consumer retries in memory, and gives up by sending a copy to its retry topic. */
    @Test
    void orderlyConsumerDeadLettersAndMovesOn() throws Exception {
        Member member = clients.member(group);
        member.consumer().setMaxReconsumeTimes(1);
        member.consumer().setSuspendCurrentQueueTimeMillis(10);
        member.consumer().registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            attempts.add(new Attempt(messages.get(0)));
            return body(messages.get(0)).equals("order")
                ? ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT
                : ConsumeOrderlyStatus.SUCCESS;
        });
        awaitRetryQueue(member.join(topic));

        SendResult sent = acknowledged(producer.send(order()));
        acknowledged(producer.send(message(topic, "next")));

        MessageExt dead = clients.puller().readAll(deadLetters, 1).get(0);
        assertIsOrder(sent, dead);
        assertEquals(topic, dead.getProperty("RETRY_TOPIC"));
        Await.value(List.of("order 0", "order 1", "next 0"), this::history, "attempts");
        assertEquals(1, member.traffic().sends(), "sends by the consumer");
    }

    /** Clients send such copies when the broker refuses to take a message back. */
    @Test
    void sendToTheRetryTopicIsDelayedOrDeadLettered() throws Exception {
        Member member = clients.member(group).handingTo(message -> attempts.add(new Attempt(message)));
        awaitRetryQueue(member.join(topic));
        long sentAt = System.currentTimeMillis();

        acknowledged(producer.send(retryCopy("spent", 4, 3)));
        acknowledged(producer.send(retryCopy("again", 2, 3)));

        Await.value(List.of("again 2"), this::history, "attempts");
        assertEquals(topic, attempts.get(0).message().getTopic());
        assertNotBefore(sentAt + 1000, attempts.get(0));
        assertEquals(List.of("spent"), bodies(clients.puller().readAll(deadLetters, 1)));
    }

    /**
     * A consumer asks for its routes before its first heartbeat creates the retry topic, and by default
     * polls them 30 s later. Here that poll never comes, so no clock has to show that the retry beat it.
     */
    @Test
    @KeroloxOnly
    void firstRetryOfANewGroupNeedsNoRoutePoll() throws Exception {
        assertEquals(new Admin.Counts(1, 1), admin.counts(retryTopic), "route before the group exists");
        Member member = failing(ONE_SECOND_LEVEL);
        member.consumer().setPollNameServerInterval(Integer.MAX_VALUE);
        member.consumer().setMaxReconsumeTimes(1);
        member.join(topic);

        acknowledged(producer.send(order()));

        Await.value(List.of("order 0", "order 1"), this::history, "attempts");
    }

    /** A member, not yet started, that fails every message and asks for this delay level. */
    private Member failing(int delayLevel) {
        Member member = clients.member(group);
        member.consumer().registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            attempts.add(new Attempt(messages.get(0)));
            context.setDelayLevelWhenNextConsume(delayLevel);
            return ConsumeConcurrentlyStatus.RECONSUME_LATER;
        });
        return member;
    }

    private void awaitRetryQueue(Member member) throws Exception {
        Await.value(List.of(0), () -> member.queueIds(retryTopic), "retry queues held");
    }

    /** The body and reconsume count of each attempt so far. */
    private List<String> history() {
        return attempts.stream().map(each -> body(each.message()) + " " + each.reconsumeTimes()).toList();
    }

    private Message order() {
        Message order = tagged(topic, "order");
        order.setKeys(List.of("first-key", "second-key"));
        order.setFlag(7);
        order.putUserProperty("colour", "green");
        return order;
    }

    private Message retryCopy(String body, int reconsumeTimes, int reconsumeTimesMax) {
        Message copy = with(message(retryTopic, body), "RETRY_TOPIC", topic);
        MessageAccessor.setReconsumeTime(copy, Integer.toString(reconsumeTimes));
        MessageAccessor.setMaxReconsumeTimes(copy, Integer.toString(reconsumeTimesMax));
        copy.setDelayTimeLevel(ONE_SECOND_LEVEL);
        return copy;
    }

    private static void assertIsOrder(SendResult sent, MessageExt copy) {
        assertEquals(sent.getMsgId(), copy.getMsgId());
        assertEquals("order", body(copy));
        assertEquals("order", copy.getTags());
        assertEquals("first-key second-key", copy.getKeys());
        assertEquals(7, copy.getFlag());
        assertEquals("green", copy.getUserProperty("colour"));
    }

    private static void assertNotBefore(long dueMillis, Attempt attempt) {
        long earlyMillis = dueMillis - attempt.atMillis();
        assertTrue(earlyMillis <= 0, "a retry is " + earlyMillis + " ms early");
    }
}
