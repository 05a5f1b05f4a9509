package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.with;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.annotation.Retention;
import java.lang.annotation.RetentionPolicy;
import java.lang.reflect.Method;
import java.time.Duration;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Kerolox;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.OwnBroker;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.DisabledIfSystemProperty;
import org.junit.platform.commons.support.ReflectionSupport;

class DelayTest extends BrokerTest {
    private static final int MESSAGE_ILLEGAL = 13;
    private static final int ILLEGAL_OPERATION = 604;

    /** The places of the words in a decoded recall handle. Only Kerolox has the last. */
    private static final int HANDLE_TOPIC = 1;
    private static final int HANDLE_BROKER = 2;
    private static final int HANDLE_DUE_TIME = 3;
    private static final int HANDLE_UNIQUE_KEY = 4;
    private static final int HANDLE_EXTENSION = 5;

    private final Map<String, Long> dueMillis = new HashMap<>();

    /** Marks a test of recall, which the 4.x client lacks. */
    @Retention(RetentionPolicy.RUNTIME)
    @DisabledIfSystemProperty(named = "client.version", matches = "4\\..*", disabledReason = "no recall")
    private @interface Recalls {
    }

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, 2);
    }

    @Test
    void everyKindOfDelayDeliversOnceAndNeverEarly() throws Exception {
        var arrivalMillis = new ConcurrentHashMap<String, Long>();
        clients.member(group)
            .handingTo(message -> arrivalMillis.putIfAbsent(body(message), System.currentTimeMillis()))
            .join(topic);

        sendDelayed(2000, timer("seconds", "TIMER_DELAY_SEC", 2));
        sendDelayed(2500, timer("millis", "TIMER_DELAY_MS", 2500));
        long instant = System.currentTimeMillis() + 3300;
        send(timer("instant", "TIMER_DELIVER_MS", instant));
        dueMillis.put("instant", instant);
        sendDelayed(1000, timer("level-1", "DELAY", 1));
        sendDelayed(5000, timer("level-2", "DELAY", 2));
        sendDelayed(1000, with(timer("level-over-timer", "DELAY", 1), "TIMER_DELAY_SEC", 3600));
        // Gives a second copy of any other message the time to show.
        sendDelayed(6000, timer("last", "TIMER_DELAY_SEC", 6));

        Await.value(dueMillis.keySet(), () -> Set.copyOf(arrivalMillis.keySet()), "bodies received");
        dueMillis.forEach((body, due) -> {
            long earlyMillis = due - arrivalMillis.get(body);
            assertTrue(earlyMillis <= 0, body + " is " + earlyMillis + " ms early");
        });
        assertEquals(sorted(List.copyOf(dueMillis.keySet())), sorted(stored(dueMillis.size())));
    }

    @Test
    void pastTimeDeliversAtOnceAndBadTimesAreRefused() throws Exception {
        Duration tooLong = Duration.ofDays(400);
        List<Message> refused = List.of(
            timer("words", "TIMER_DELAY_SEC", "soon"),
            timer("fraction", "TIMER_DELAY_MS", "1.5"),
            timer("date", "TIMER_DELIVER_MS", "2030-01-01"),
            timer("far seconds", "TIMER_DELAY_SEC", tooLong.toSeconds()),
            timer("far millis", "TIMER_DELAY_MS", tooLong.toMillis()),
            timer("far instant", "TIMER_DELIVER_MS", System.currentTimeMillis() + tooLong.toMillis()));
        for (Message message : refused) {
            var refusal = assertThrows(MQBrokerException.class, () -> send(message), body(message));
            assertEquals(MESSAGE_ILLEGAL, refusal.getResponseCode(), body(message));
        }

        send(timer("past", "TIMER_DELIVER_MS", System.currentTimeMillis() - 60_000));
        send(message(topic, "plain"));

        assertEquals(List.of("past", "plain"), stored(2));
    }

    /** RocketMQ delivers both copies at once. */
    @Test
    @KeroloxOnly
    void forwardedTimerWaitsOnlyForANewDelay() throws Exception {
        send(timer("first", "TIMER_DELAY_MS", 100));
        MessageExt fired = clients.puller().readAll(queue(1), 1).get(0);
        fired.setBody("untouched".getBytes(UTF_8));
        send(fired);
        fired.setBody("new delay".getBytes(UTF_8));
        sendDelayed(2000, with(fired, "TIMER_DELAY_MS", 2000));

        List<MessageExt> all = clients.puller().readAll(queue(1), 3);
        assertEquals(List.of("first", "untouched", "new delay"), bodies(all));
        assertEquals(fired.getProperty("TIMER_OUT_MS"), all.get(1).getProperty("TIMER_OUT_MS"));
        assertTrue(all.get(2).getStoreTimestamp() >= dueMillis.get("new delay"), "delivered early");
    }

    @Test
    @OwnBroker
    void pendingTimersSurviveAKill(Kerolox broker) throws Exception {
        send(timer("in 300 days", "TIMER_DELAY_SEC", Duration.ofDays(300).toSeconds()));
        long due = System.currentTimeMillis() + 4000;
        send(timer("pending", "TIMER_DELIVER_MS", due));

        broker.kill();
        broker.start();

        MessageExt delivered = clients.puller().readAll(queue(1), 1).get(0);
        assertTrue(delivered.getStoreTimestamp() >= due, "delivered early");
        producer = clients.producer();
        send(timer("last", "TIMER_DELAY_SEC", 1));
        assertEquals(List.of("pending", "last"), stored(2));
    }

    @Test
    @Recalls
    void recalledTimerNeverArrivesAndForgedHandlesRecallNothing() throws Exception {
        SendResult recalled = send(timer("recalled", "TIMER_DELAY_SEC", 5));
        assertEquals(recalled.getMsgId(), recall(handle(recalled)));

        String handle = handle(send(timer("kept", "TIMER_DELAY_SEC", 6)));
        assertRefused(forged(handle, HANDLE_TOPIC, "another-topic"));
        assertRefused(forged(handle, HANDLE_BROKER, "another-broker"));
        assertRefused(forged(handle, HANDLE_DUE_TIME, "1000"));

        assertEquals(List.of("kept"), stored(1));
    }

    /** RocketMQ reports success for any well-formed handle, whether or not it names a message. */
    @Test
    @Recalls
    @KeroloxOnly
    void handleThatNamesNoTimerIsRefused() throws Exception {
        String handle = handle(send(timer("kept", "TIMER_DELAY_SEC", 3)));

        assertRefused(forged(handle, HANDLE_UNIQUE_KEY, "0".repeat(32)));
        assertRefused(forged(handle, HANDLE_EXTENSION, "nonsense"));

        assertEquals(List.of("kept"), stored(1));
    }

    private Message timer(String body, String property, Object value) {
        return with(message(topic, body), property, value);
    }

    /** Not to queue 0, where a message would also land if the broker forgot its queue. */
    private SendResult send(Message message) throws Exception {
        return acknowledged(producer.send(message, queue(1)));
    }

    private void sendDelayed(long delayMillis, Message message) throws Exception {
        dueMillis.put(body(message), System.currentTimeMillis() + delayMillis);
        send(message);
    }

    private List<String> stored(int count) throws Exception {
        return bodies(clients.puller().readAll(queue(1), count));
    }

    private void assertRefused(String handle) {
        var refusal = assertThrows(MQBrokerException.class, () -> recall(handle), decoded(handle));
        assertEquals(ILLEGAL_OPERATION, refusal.getResponseCode(), decoded(handle));
    }

    /** By reflection, like {@link #handle}, so that this class compiles with the 4.x client. */
    private String recall(String handle) throws Exception {
        Method recall = DefaultMQProducer.class.getMethod("recallMessage", String.class, String.class);
        return (String) ReflectionSupport.invokeMethod(recall, producer, topic, handle);
    }

    private static String handle(SendResult sent) throws Exception {
        return (String) SendResult.class.getMethod("getRecallHandle").invoke(sent);
    }

    private static String forged(String handle, int place, String word) {
        String[] words = decoded(handle).split(" ");
        words[place] = word;
        return Base64.getUrlEncoder().encodeToString(String.join(" ", words).getBytes(UTF_8));
    }

    private static String decoded(String handle) {
        return new String(Base64.getUrlDecoder().decode(handle), UTF_8);
    }
}
