package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.tagged;
import static kerolox.fixture.Messages.with;
import static org.apache.rocketmq.client.producer.LocalTransactionState.COMMIT_MESSAGE;
import static org.apache.rocketmq.client.producer.LocalTransactionState.ROLLBACK_MESSAGE;
import static org.apache.rocketmq.client.producer.LocalTransactionState.UNKNOW;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Kerolox;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.OwnBroker;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class TransactionTest extends BrokerTest {
    private final Script script = new Script();
    private TransactionMQProducer transactor;
    private Puller puller;

    @BeforeEach
    void createTopicAndClients() throws Exception {
        admin.putTopic(topic, 1);
        transactor = clients.transactionalProducer(group, script);
        puller = clients.puller();
    }

    @Test
    void onlyCommittedMessagesAppear() throws Exception {
        transact(message(topic, "rolled back"), ROLLBACK_MESSAGE);
        Message order = with(tagged(topic, "committed"), "colour", "green");
        order.setKeys("order-key");
        SendResult sent = transact(order, COMMIT_MESSAGE);

        MessageExt committed = puller.readAll(queue(0), 1).get(0);
        assertEquals("committed", body(committed));
        assertEquals(sent.getMsgId(), committed.getMsgId());
        assertEquals("committed", committed.getTags());
        assertEquals("order-key", committed.getKeys());
        assertEquals("green", committed.getUserProperty("colour"));
        assertEquals(sent.getMsgId(), committed.getTransactionId());
    }

    /** RocketMQ takes the plain send for another half message. */
    @Test
    @KeroloxOnly
    void committedMessageCanBeForwardedPlainlyOrInANewTransaction() throws Exception {
        transact(message(topic, "committed"), COMMIT_MESSAGE);
        MessageExt committed = puller.readAll(queue(0), 1).get(0);

        committed.setBody("same group".getBytes(UTF_8));
        acknowledged(transactor.send(committed));
        committed.setBody("rolled back".getBytes(UTF_8));
        transact(committed, ROLLBACK_MESSAGE);
        committed.setBody("forwarded".getBytes(UTF_8));
        acknowledged(producer.send(committed));

        assertEquals(List.of("committed", "same group", "forwarded"), stored(3));
    }

    @Test
    void undecidedMessagesStayHiddenUntilACheckCommitsThem() throws Exception {
        transact(checkedSoon("rolled back"), UNKNOW);
        SendResult sent = transact(checkedSoon("committed"), UNKNOW);
        transact(checkedSoon("hesitant"), UNKNOW);
        acknowledged(producer.send(message(topic, "plain")));
        assertEquals(List.of("plain"), stored(1));

        script.answer("rolled back", ROLLBACK_MESSAGE);
        script.answer("committed", COMMIT_MESSAGE);
        script.answer("hesitant", UNKNOW, COMMIT_MESSAGE);

        script.awaitAnswered("rolled back", "committed", "hesitant");
        assertEquals(List.of("committed", "hesitant", "plain"), sorted(stored(3)));
        MessageExt checked = script.checks.get("committed");
        assertEquals(topic, checked.getTopic());
        assertEquals(sent.getMsgId(), checked.getTransactionId());
        assertNotNull(checked.getProperty("TRANSACTION_CHECK_TIMES"));
    }

    /** A producer's own decision and its answer to a check can both reach the broker. */
    @Test
    @KeroloxOnly
    void firstDecisionIsFinal() throws Exception {
        Half committed = sendHalf("committed");
        end(committed, COMMIT_MESSAGE);
        end(committed, COMMIT_MESSAGE);
        assertEquals(List.of("committed"), stored(1));
        end(committed, COMMIT_MESSAGE);
        end(committed, ROLLBACK_MESSAGE);
        end(sendHalf("rolled back"), ROLLBACK_MESSAGE);

        // A broker that still took either for undecided would ask before it asks twice about the last.
        script.answer("committed", COMMIT_MESSAGE);
        script.answer("rolled back", COMMIT_MESSAGE);
        script.answer("last", UNKNOW, COMMIT_MESSAGE);
        transact(checkedSoon("last"), UNKNOW);

        script.awaitAnswered("last");
        assertEquals(List.of("committed", "last"), stored(2));
    }

    @Test
    @OwnBroker
    void undecidedMessageIsCheckedAfterAKill(Kerolox broker) throws Exception {
        transact(checkedSoon("committed"), COMMIT_MESSAGE);
        assertEquals(List.of("committed"), stored(1));
        transact(checkedSoon("undecided"), UNKNOW);
        transactor.shutdown();

        broker.kill();
        broker.start();

        puller = clients.puller();
        transactor = clients.transactionalProducer(group, script);
        // A producer heartbeats only to brokers that it has a route to.
        acknowledged(transactor.send(message(topic, "plain")));
        script.answer("committed", COMMIT_MESSAGE);
        script.answer("undecided", UNKNOW, COMMIT_MESSAGE);
        script.awaitAnswered("undecided");
        assertEquals(List.of("committed", "plain", "undecided"), stored(3));
    }

    private Message checkedSoon(String body) {
        return with(message(topic, body), "CHECK_IMMUNITY_TIME_IN_SECONDS", 1);
    }

    private SendResult transact(Message message, LocalTransactionState decision) throws Exception {
        return acknowledged(transactor.sendMessageInTransaction(message, decision));
    }

    /** The first step of {@link #transact}, whose result lacks the offset id that a decision needs. */
    private Half sendHalf(String body) throws Exception {
        Message message = with(with(checkedSoon(body), "TRAN_MSG", true), "PGROUP", group);
        return new Half(message, acknowledged(transactor.send(message)));
    }

    @SuppressWarnings("deprecation")
    private void end(Half half, LocalTransactionState decision) throws Exception {
        transactor.getDefaultMQProducerImpl().endTransaction(half.message(), half.sent(), decision, null);
    }

    private List<String> stored(int count) throws Exception {
        return bodies(puller.readAll(queue(0), count));
    }

    private record Half(Message message, SendResult sent) {
    }

    /**
     * Answers the checks of each body as told, and with "unknown" before and after. No answer is given
     * twice, because RocketMQ may ask again just after a commit and would store a second copy.
     */
    private static final class Script implements TransactionListener {
        private final Map<String, Queue<LocalTransactionState>> answers = new ConcurrentHashMap<>();
        private final Map<String, MessageExt> checks = new ConcurrentHashMap<>();

        void answer(String body, LocalTransactionState... inTurn) {
            answers.put(body, new ConcurrentLinkedQueue<>(List.of(inTurn)));
        }

        void awaitAnswered(String... bodies) throws Exception {
            for (String body : bodies) {
                Await.value(List.of(), () -> List.copyOf(answers.get(body)), "answers left for " + body);
            }
        }

        @Override
        public LocalTransactionState executeLocalTransaction(Message message, Object decision) {
            return (LocalTransactionState) decision;
        }

        @Override
        public LocalTransactionState checkLocalTransaction(MessageExt message) {
            checks.put(body(message), message);
            Queue<LocalTransactionState> left = answers.get(body(message));
            return left == null || left.isEmpty() ? UNKNOW : left.remove();
        }
    }
}
