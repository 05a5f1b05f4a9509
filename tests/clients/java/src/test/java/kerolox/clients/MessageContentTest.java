package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.net.InetSocketAddress;
import java.util.List;
import java.util.Map;
import java.util.Random;
import kerolox.fixture.Admin;
import kerolox.fixture.BrokerTest;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.common.UtilAll;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.sysflag.MessageSysFlag;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.parallel.ResourceLock;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

class MessageContentTest extends BrokerTest {
    private static final int BODY_BYTES_MAX = 4 << 20;
    private static final int MESSAGE_ILLEGAL = 13;
    private static final String CODEC_PROPERTY = "rocketmq.message.compressType";

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, 1);
    }

    @Test
    void whatTheSenderSetsComesBack() throws Exception {
        var sent = new Message(topic, "größe-标签", randomBytes(256));
        sent.setKeys(List.of("order-1", "customer-2"));
        sent.setFlag(-123_456);
        var properties = Map.of("plain", "value", "名前", "値 🚀", "escaped", "\"a\" \\ {b}\n\t=,;");
        properties.forEach(sent::putUserProperty);

        MessageExt stored = roundTrip(sent);

        assertArrayEquals(sent.getBody(), stored.getBody());
        assertEquals("größe-标签", stored.getTags());
        assertEquals("order-1 customer-2", stored.getKeys());
        assertEquals(-123_456, stored.getFlag());
        properties.forEach((name, value) -> assertEquals(value, stored.getUserProperty(name), name));
    }

    @Test
    void brokerFillsInItsOwnFields() throws Exception {
        long before = System.currentTimeMillis();
        MessageExt stored = roundTrip(message(topic, "stamped"));
        long after = System.currentTimeMillis();

        for (long time : List.of(stored.getBornTimestamp(), stored.getStoreTimestamp())) {
            assertTrue(before <= time && time <= after, time + " is outside " + before + ".." + after);
        }
        var host = (InetSocketAddress) stored.getStoreHost();
        assertEquals(admin.brokerAddress(), host.getAddress().getHostAddress() + ":" + host.getPort());
        assertEquals(UtilAll.crc32(stored.getBody()), stored.getBodyCRC());
        assertEquals(Admin.CLUSTER, stored.getProperty("CLUSTER"));
        assertEquals(0, stored.getReconsumeTimes());
    }

    @ParameterizedTest
    @EnumSource(names = {"ZLIB", "LZ4", "ZSTD"})
    @ResourceLock(CODEC_PROPERTY)
    void compressedBodyPassesThrough(CompressionType codec) throws Exception {
        useCodec(codec);
        String text = "compressible ".repeat(5000);

        MessageExt stored = roundTrip(message(topic, text));

        assertEquals(text, body(stored));
        assertEquals(codec, MessageSysFlag.getCompressionType(stored.getSysFlag()));
        assertTrue(stored.getStoreSize() < text.length() / 10, "stored in " + stored.getStoreSize());
    }

    @Test
    void bodyOfExactlyTheLimitIsStored() throws Exception {
        // Compressing random bytes would grow them past the limit.
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        byte[] body = randomBytes(BODY_BYTES_MAX);

        assertArrayEquals(body, roundTrip(new Message(topic, body)).getBody());
    }

    @Test
    void bodyOverTheLimitIsRefused() throws Exception {
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        producer.setMaxMessageSize(2 * BODY_BYTES_MAX);
        var oversized = new Message(topic, randomBytes(BODY_BYTES_MAX + 1));

        var refusal = assertThrows(MQBrokerException.class, () -> producer.send(oversized, queue(0)));

        assertEquals(MESSAGE_ILLEGAL, refusal.getResponseCode());
        assertEquals("small", body(roundTrip(message(topic, "small"))));
    }

    private MessageExt roundTrip(Message message) throws Exception {
        acknowledged(producer.send(message));
        return clients.puller().readAll(queue(0), 1).get(0);
    }

    /** A producer reads the property when it is made. In 4.9.8 the setter changes only the flag. */
    private void useCodec(CompressionType codec) throws Exception {
        System.setProperty(CODEC_PROPERTY, codec.name());
        try {
            producer = clients.producer();
        } finally {
            System.clearProperty(CODEC_PROPERTY);
        }
    }

    private static byte[] randomBytes(int count) {
        var bytes = new byte[count];
        new Random(count).nextBytes(bytes);
        return bytes;
    }
}
