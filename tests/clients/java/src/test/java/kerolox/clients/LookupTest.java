package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.sorted;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.ArrayList;
import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import org.apache.rocketmq.client.QueryResult;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageClientIDSetter;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

class LookupTest extends BrokerTest {
    /** The client's own code for a query that found nothing. */
    private static final int NO_MESSAGE = 208;
    /** RocketMQ's index keeps times to the second, so a range has to end well clear of a message. */
    private static final long MARGIN_MILLIS = 1100;

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, 4);
    }

    @Test
    void keyFindsItsMessagesWithinTheRangeAndTheLimit() throws Exception {
        send("early", 0, "shared", "only-early");
        send("unrelated", 1, "shared-not");
        long between = System.currentTimeMillis() + MARGIN_MILLIS;
        Await.clockPast(between + MARGIN_MILLIS);
        send("late-1", 2, "only-late", "shared");
        send("late-2", 3, "shared");

        List<String> all = List.of("early", "late-1", "late-2");
        Await.value(all, () -> byKey("shared", 32, 0, Long.MAX_VALUE), "messages with the key");
        assertEquals(List.of("early"), byKey("only-early", 32, 0, Long.MAX_VALUE));
        assertEquals(List.of("late-1"), byKey("only-late", 32, 0, Long.MAX_VALUE));
        assertEquals(List.of("early"), byKey("shared", 32, 0, between));
        assertEquals(List.of("late-1", "late-2"), byKey("shared", 32, between, Long.MAX_VALUE));
        assertEquals(2, byKey("shared", 2, 0, Long.MAX_VALUE).size(), "messages at a limit of 2");
        assertMiss(() -> byKey("absent", 32, 0, Long.MAX_VALUE));
        assertMiss(() -> byKey("only-late", 32, 0, between));
    }

    @Test
    void eitherIdFindsItsMessage() throws Exception {
        var sent = new ArrayList<SendResult>();
        for (int id = 0; id < 4; id++) {
            sent.add(send("in-" + id, id, "key"));
        }

        for (SendResult each : sent) {
            Await.passes(() -> assertIs(each, byUniqueKey(each.getMsgId())));
            assertIs(each, admin.stock().viewMessage(topic, each.getOffsetMsgId()));
        }
        assertMiss(() -> byUniqueKey(MessageClientIDSetter.createUniqID()));
        // An offset id is the broker's address, then 16 digits of position.
        String offsetId = sent.get(0).getOffsetMsgId();
        String unwritten = offsetId.substring(0, offsetId.length() - 16) + "0000100000000000";
        assertMiss(() -> admin.stock().viewMessage(topic, unwritten));
    }

    private SendResult send(String body, int queueId, String... keys) throws Exception {
        Message message = message(topic, body);
        message.setKeys(List.of(keys));
        return acknowledged(producer.send(message, queue(queueId)));
    }

    private List<String> byKey(String key, int limit, long fromMillis, long toMillis) throws Exception {
        QueryResult result = admin.stock().queryMessage(topic, key, limit, fromMillis, toMillis);
        return sorted(bodies(result.getMessageList()));
    }

    /** Not {@code viewMessage}, which first takes the key for an offset id and dials the address in it. */
    @SuppressWarnings("deprecation")
    private MessageExt byUniqueKey(String key) throws Exception {
        return producer.getDefaultMQProducerImpl().queryMessageByUniqKey(topic, key);
    }

    private void assertIs(SendResult sent, MessageExt found) {
        int queueId = sent.getMessageQueue().getQueueId();
        assertEquals("in-" + queueId, body(found));
        assertEquals(topic, found.getTopic());
        assertEquals(queueId, found.getQueueId());
        assertEquals(sent.getQueueOffset(), found.getQueueOffset());
        assertEquals(sent.getMsgId(), found.getMsgId());
    }

    private static void assertMiss(Executable lookup) {
        assertEquals(NO_MESSAGE, assertThrows(MQClientException.class, lookup).getResponseCode());
    }
}
