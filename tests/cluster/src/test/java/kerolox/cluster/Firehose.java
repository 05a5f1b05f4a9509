package kerolox.cluster;

import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.LongStream;
import kerolox.fixture.Await;
import kerolox.fixture.Clients;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.exception.RemotingException;

/** Sends many numbered messages to each queue, and repeats each batch until it is acknowledged. */
final class Firehose {
    static final String TOPIC = "firehose";
    static final int QUEUES = 4;
    /** The client would compress a larger one. */
    private static final int BODY_BYTES = 4000;
    private static final int BATCH = 64;

    private final long perQueue;
    private final AtomicLong sent = new AtomicLong();
    private final AtomicLong newestStoreMillis = new AtomicLong();

    Firehose(Clients clients, long totalBytes) throws Exception {
        perQueue = (totalBytes / (QUEUES * BATCH * BODY_BYTES) + 1) * BATCH;
        DefaultMQProducer producer = clients.producer();
        for (MessageQueue queue : producer.fetchPublishMessageQueues(TOPIC)) {
            var thread = new Thread(() -> fill(producer, queue));
            thread.setDaemon(true);
            thread.start();
        }
    }

    void assertHasSent(double share) {
        assertTrue(sent.get() >= share * QUEUES * perQueue, "only " + sent + " have been sent");
    }

    /** Of the messages that have been read. */
    long newestStoreMillis() {
        return newestStoreMillis.get();
    }

    /** A new group gets every offset once, and every number in order. A batch may have been stored twice. */
    void assertIsReadInOrder(Clients clients, String group, Duration patience) throws Exception {
        var readers = LongStream.range(0, QUEUES).mapToObj(queue -> new QueueReader()).toList();
        var fault = new AtomicReference<String>();
        var consumer = new DefaultMQPushConsumer(group);
        clients.adopt(consumer, consumer::shutdown);
        consumer.setConsumeFromWhere(CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(TOPIC, "*");
        consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            for (MessageExt message : messages) {
                newestStoreMillis.accumulateAndGet(message.getStoreTimestamp(), Math::max);
                if (!readers.get(message.getQueueId()).follows(message)) {
                    fault.compareAndSet(null, message.toString().replaceAll("body=.*", ""));
                }
            }
            return ConsumeOrderlyStatus.SUCCESS;
        });
        long began = System.nanoTime();
        consumer.start();
        Await.passes(patience, Duration.ofMillis(200), () -> assertTrue(
                fault.get() != null || readers.stream().allMatch(reader -> reader.nextNumber == perQueue)));
        assertEquals(null, fault.get(), "a message is out of order or damaged");
        System.out.printf("%s read %d messages, %d of them repeats, in %d s%n", group,
                readers.stream().mapToLong(reader -> reader.nextOffset).sum(),
                readers.stream().mapToLong(reader -> reader.nextOffset - perQueue).sum(),
                Duration.ofNanos(System.nanoTime() - began).toSeconds());
        consumer.shutdown();
    }

    private void fill(DefaultMQProducer producer, MessageQueue queue) {
        try {
            for (long first = 0; first < perQueue; first += BATCH) {
                while (!send(producer, queue, first)) {
                    Thread.sleep(100);
                }
                sent.addAndGet(BATCH);
            }
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }

    private static boolean send(DefaultMQProducer producer, MessageQueue queue, long first)
            throws InterruptedException {
        List<Message> batch = new ArrayList<>();
        LongStream.range(first, first + BATCH).forEach(number -> batch.add(new Message(TOPIC, body(number))));
        try {
            producer.send(batch, queue);
            return true;
        } catch (MQClientException | MQBrokerException | RemotingException e) {
            return false;
        }
    }

    private static byte[] body(long number) {
        var body = new byte[BODY_BYTES];
        Arrays.fill(body, (byte) number);
        return ByteBuffer.wrap(body).putLong(number).array();
    }

    /** How far one queue has been read. */
    private static final class QueueReader {
        private volatile long nextOffset;
        private volatile long nextNumber;

        synchronized boolean follows(MessageExt message) {
            long number = ByteBuffer.wrap(message.getBody()).getLong();
            boolean isNext = message.getQueueOffset() == nextOffset && number <= nextNumber;
            nextOffset = message.getQueueOffset() + 1;
            nextNumber = Math.max(nextNumber, number + 1);
            return isNext && Arrays.equals(message.getBody(), body(number));
        }
    }
}
