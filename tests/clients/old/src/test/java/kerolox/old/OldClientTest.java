package kerolox.old;

import static java.nio.charset.StandardCharsets.UTF_8;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.function.Predicate;
import java.util.stream.IntStream;
import kerolox.fixture.Await;
import kerolox.fixture.Messages;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.protocol.heartbeat.MessageModel;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** No test changes a timer, a port or an encoding. Each topic is created by its first send. */
class OldClientTest {
    private static final String NAME_SERVER = System.getProperty("namesrv");
    private static final long WAIT_SECONDS = Await.DEADLINE.toSeconds();

    private final String topic = unique();
    private final DefaultMQProducer producer = new DefaultMQProducer(unique());
    private final List<DefaultMQPushConsumer> consumers = new ArrayList<>();
    private final BlockingQueue<MessageExt> received = new LinkedBlockingQueue<>();

    @BeforeEach
    void startProducer() throws Exception {
        producer.setNamesrvAddr(NAME_SERVER);
        producer.start();
    }

    @AfterEach
    void stopClients() {
        consumers.forEach(DefaultMQPushConsumer::shutdown);
        producer.shutdown();
    }

    @Test
    void everyKindOfSendIsConsumed() throws Exception {
        String compressed = "z".repeat(10_000);
        send("sync");
        send(compressed);
        producer.send(List.of(message("batch 1"), message("batch 2")));
        producer.sendOneway(message("oneway"));
        var answer = new CompletableFuture<SendResult>();
        producer.send(message("async"), new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                answer.complete(result);
            }

            @Override
            public void onException(Throwable cause) {
                answer.completeExceptionally(cause);
            }
        });
        assertEquals(SendStatus.SEND_OK, answer.get(WAIT_SECONDS, TimeUnit.SECONDS).getSendStatus());

        consumer(unique(), topic, "*", received::add).start();

        assertEquals(List.of("async", "batch 1", "batch 2", "oneway", "sync", compressed), sortedBodies(6));
    }

    @Test
    void failedMessagesComeBack() throws Exception {
        assertRetries(unique());
    }

    /** The retry topic's name then has 128 bytes, which is one more than these clients can parse. */
    @Test
    void failedMessagesComeBackToAGroupWithALongName() throws Exception {
        assertRetries((unique() + "x".repeat(121)).substring(0, 121));
    }

    @Test
    void orderlyConsumerGetsAQueueInOrder() throws Exception {
        for (String body : numbers(40)) {
            producer.send(message(body), (queues, message, key) -> queues.get(0), null);
        }
        DefaultMQPushConsumer consumer = consumer(unique(), topic, "*", received::add);
        consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            received.addAll(messages);
            return ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();

        assertEquals(numbers(40), bodies(take(received, 40)));
    }

    @Test
    void eachBroadcastMemberGetsEveryMessage() throws Exception {
        for (String body : numbers(8)) {
            send(body);
        }
        String group = unique();
        for (int member = 0; member < 2; member++) {
            var own = new LinkedBlockingQueue<MessageExt>();
            DefaultMQPushConsumer consumer = consumer(group, topic, "*", own::add);
            consumer.setMessageModel(MessageModel.BROADCASTING);
            consumer.start();

            assertEquals(numbers(8), bodies(take(own, 8)).stream().sorted().toList());
        }
    }

    /** The run script has stored these messages over IPv6, two of them with LZ4 and zstd. */
    @Test
    void messagesWithNewerPartsAreConsumed() throws Exception {
        consumer(unique(), "seeded", "*", received::add).start();

        assertEquals(List.of("ipv6", "lz4", "zstd"), sortedBodies(3));
    }

    @Test
    void tagWithAWideSpaceAndKeyCutInACharacterAreDelivered() throws Exception {
        producer.send(new Message(topic, "pay\u3000", "cut\ud83d", "m".getBytes(UTF_8)));

        consumer(unique(), topic, "pay\u3000", received::add).start();

        MessageExt message = take(received, 1).get(0);
        assertEquals(List.of("pay\u3000", "cut?"), List.of(message.getTags(), message.getKeys()));
    }

    private void assertRetries(String group) throws Exception {
        for (String body : numbers(40)) {
            send(body);
        }

        consumer(group, topic, "*", each -> each.getReconsumeTimes() == 1 && received.add(each)).start();

        List<MessageExt> retries = take(received, 40);
        assertEquals(numbers(40), bodies(retries).stream().sorted().toList());
        retries.forEach(retry -> assertEquals(topic, retry.getTopic()));
    }

    /** A consumer that has not started yet. A message for which the listener says false has failed. */
    private DefaultMQPushConsumer consumer(
        String group, String from, String tags, Predicate<MessageExt> listener) throws Exception {
        var consumer = new DefaultMQPushConsumer(group);
        consumer.setNamesrvAddr(NAME_SERVER);
        // Two members of a group cannot share an instance.
        consumer.setInstanceName(unique());
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(from, tags);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) ->
            messages.stream().allMatch(listener)
                ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS
                : ConsumeConcurrentlyStatus.RECONSUME_LATER);
        consumers.add(consumer);
        return consumer;
    }

    private void send(String body) throws Exception {
        acknowledged(producer.send(message(body)));
    }

    private Message message(String body) {
        return Messages.message(topic, body);
    }

    private List<String> sortedBodies(int count) throws InterruptedException {
        return bodies(take(received, count)).stream().sorted().toList();
    }

    private static List<MessageExt> take(BlockingQueue<MessageExt> queue, int count)
        throws InterruptedException {
        var messages = new ArrayList<MessageExt>();
        while (messages.size() < count) {
            MessageExt next = queue.poll(WAIT_SECONDS, TimeUnit.SECONDS);
            assertNotNull(next, "only " + messages.size() + " of " + count + " messages have arrived");
            messages.add(next);
        }
        return messages;
    }

    private static List<String> numbers(int count) {
        return IntStream.range(0, count).mapToObj("%02d"::formatted).toList();
    }

    private static String unique() {
        return "old-" + UUID.randomUUID();
    }
}
