package kerolox.clients;

import static java.util.stream.Collectors.joining;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.tagged;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.producer.MessageQueueSelector;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageClientExt;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class SendTest extends BrokerTest {
    private static final int QUEUES = 4;

    private Puller puller;

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, QUEUES);
        puller = clients.puller();
    }

    @Test
    void syncSendSaysWhereTheMessageIs() throws Exception {
        List<String> sent = numbered("sync", 20);
        var results = new ArrayList<SendResult>();
        for (String body : sent) {
            results.add(acknowledged(producer.send(message(topic, body))));
        }

        assertStoredAsAnswered(sent, results);
    }

    @Test
    void asyncSendSaysWhereTheMessageIs() throws Exception {
        List<String> sent = numbered("async", 200);
        var answers = new ArrayList<CompletableFuture<SendResult>>();
        for (String body : sent) {
            answers.add(sendAsync(message(topic, body)));
        }

        var results = new ArrayList<SendResult>();
        for (var answer : answers) {
            results.add(acknowledged(answer.get()));
        }
        assertStoredAsAnswered(sent, results);
    }

    @Test
    void onewaySendsAreStored() throws Exception {
        assertEquals(sorted(sendOneway(20)), sorted(bodies(puller.readAll(queue(1), 20))));
    }

    @Test
    @KeroloxOnly
    void pipelinedSendsToOneQueueKeepTheirOrder() throws Exception {
        assertEquals(sendOneway(300), bodies(puller.readAll(queue(1), 300)));
    }

    @Test
    void batchBecomesConsecutiveMessagesWithTheirOwnProperties() throws Exception {
        send(producer, queue(2), List.of("single"));
        var batch = new ArrayList<Message>();
        for (String tag : numbered("entry", 10)) {
            Message entry = tagged(topic, tag);
            entry.setFlag(batch.size());
            entry.putUserProperty("own", "of " + tag);
            batch.add(entry);
        }

        SendResult result = acknowledged(producer.send(batch, queue(2)));

        assertEquals(queue(2), result.getMessageQueue());
        assertEquals(1, result.getQueueOffset());
        List<MessageExt> stored = puller.readAll(queue(2), 11).subList(1, 11);
        assertEquals(bodies(batch), bodies(stored));
        for (int i = 0; i < stored.size(); i++) {
            MessageExt entry = stored.get(i);
            assertEquals(i, entry.getFlag());
            assertEquals(body(entry), entry.getTags());
            assertEquals("of " + body(entry), entry.getUserProperty("own"));
        }
        assertEquals(result.getMsgId(), stored.stream().map(MessageExt::getMsgId).collect(joining(",")));
        assertEquals(result.getOffsetMsgId(), stored.stream().map(SendTest::offsetId).collect(joining(",")));
    }

    @Test
    void selectorChoosesTheQueue() throws Exception {
        MessageQueueSelector byIndex = (queues, message, index) -> queues.get((Integer) index);
        for (int id = 0; id < QUEUES; id++) {
            for (String body : numbered("queue" + id, 3)) {
                SendResult result = acknowledged(producer.send(message(topic, body), byIndex, id));
                assertEquals(queue(id), result.getMessageQueue());
            }
        }

        for (int id = 0; id < QUEUES; id++) {
            assertEquals(numbered("queue" + id, 3), bodies(puller.readAll(queue(id), 3)));
        }
    }

    @Test
    @KeroloxOnly
    void queueIdBeyondTheCountWrapsAround() throws Exception {
        List<String> sent = List.of("next", "far");
        var results = List.of(
            acknowledged(producer.send(message(topic, sent.get(0)), queue(QUEUES))),
            acknowledged(producer.send(message(topic, sent.get(1)), queue(QUEUES * 25 + 3))));

        assertEquals(queue(0), results.get(0).getMessageQueue());
        assertEquals(queue(3), results.get(1).getMessageQueue());
        assertStoredAsAnswered(sent, results);
    }

    private List<String> sendOneway(int count) throws Exception {
        List<String> sent = numbered("oneway", count);
        for (String body : sent) {
            producer.sendOneway(message(topic, body), queue(1));
        }
        return sent;
    }

    private CompletableFuture<SendResult> sendAsync(Message message) throws Exception {
        var answer = new CompletableFuture<SendResult>();
        producer.send(message, new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                answer.complete(result);
            }

            @Override
            public void onException(Throwable failure) {
                answer.completeExceptionally(failure);
            }
        });
        return answer;
    }

    /** Each body is at the place and has the ids that its answer gave, and the topic holds no more. */
    private void assertStoredAsAnswered(List<String> sent, List<SendResult> results) throws Exception {
        var stored = new HashMap<MessageQueue, List<MessageExt>>();
        for (int id = 0; id < QUEUES; id++) {
            MessageQueue queue = queue(id);
            long count = results.stream().map(SendResult::getMessageQueue).filter(queue::equals).count();
            stored.put(queue, puller.readAll(queue, (int) count));
        }
        for (int i = 0; i < sent.size(); i++) {
            SendResult result = results.get(i);
            MessageExt message = stored.get(result.getMessageQueue()).get((int) result.getQueueOffset());
            assertEquals(sent.get(i), body(message));
            assertEquals(result.getMsgId(), message.getMsgId());
            assertEquals(result.getOffsetMsgId(), offsetId(message));
        }
        assertEquals(sent.size(), results.stream().map(SendResult::getOffsetMsgId).distinct().count());
    }

    private static String offsetId(MessageExt message) {
        return ((MessageClientExt) message).getOffsetMsgId();
    }
}
