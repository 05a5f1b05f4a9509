package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.with;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.Clients;
import kerolox.fixture.Command;
import kerolox.fixture.Kerolox;
import kerolox.fixture.KeroloxOnly;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

@KeroloxOnly
class SecurityTest {
    private static final int TIMEOUT_MILLIS = (int) Await.DEADLINE.toMillis();
    private static final String TOPIC = "orders";
    private static final String ACCOUNTS = """
        [accounts.root]
        secret = "root-secret"
        topics.admin = ["*"]
        cluster = ["monitor"]
        [accounts.shop]
        secret = "shop-secret"
        topics.send = ["orders"]
        [accounts.worker]
        secret = "worker-secret"
        topics.consume = ["orders"]
        groups.consume = ["shipping"]
        """;

    private Kerolox broker;
    private Clients clients;
    private Admin admin;

    @BeforeEach
    void startBroker(@TempDir Path files) throws Exception {
        Files.writeString(files.resolve("acl.toml"), ACCOUNTS);
        Command.of("openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=test".split(" "))
            .with("-out", files + "/cert", "-keyout", files + "/key").run();
        broker = new Kerolox("security", "--acl-file", files + "/acl.toml",
            "--tls-cert", files + "/cert", "--tls-key", files + "/key");
        broker.start();
        clients = new Clients(broker.namesrv());
        var stock = new DefaultMQAdminExt(account("root"), TIMEOUT_MILLIS);
        adopt(stock, stock::shutdown);
        stock.start();
        admin = new Admin(stock);
        admin.putTopic(TOPIC, 1);
    }

    @AfterEach
    void stop() throws Exception {
        clients.close();
        broker.close();
    }

    @Test
    void everyFlowWorksOverTlsWithNoMoreThanItsOwnRights() throws Exception {
        var shop = new TransactionMQProducer("shop", account("shop"));
        shop.setTransactionListener(new CommitsWhenAsked());
        start(shop);
        Message order = with(message(TOPIC, "retried"), "größe", "\"大\"");
        order.setKeys("key");
        var sent = acknowledged(shop.send(order));
        shop.sendMessageInTransaction(
            with(message(TOPIC, "checked"), "CHECK_IMMUNITY_TIME_IN_SECONDS", "1"), null);
        Set<String> done = consume(start(new DefaultMQProducer("replies", account("worker"))));

        Await.value(Set.of("retried", "checked"), () -> Set.copyOf(done), "messages consumed");
        assertEquals("re: asked", body(shop.request(message(TOPIC, "asked"), TIMEOUT_MILLIS)));
        assertEquals("retried", body(admin.stock().viewMessage(TOPIC, sent.getOffsetMsgId())));
        var found = admin.stock().queryMessage(TOPIC, "key", 1, 0, Long.MAX_VALUE).getMessageList();
        assertEquals("retried", body(found.get(0)));
        assertEquals(List.of(), broker.log().stream().filter(it -> it.contains("denied")).toList());
    }

    @Test
    void missingRightOrSecretOrTlsIsNamed() throws Exception {
        DefaultMQProducer worker = start(new DefaultMQProducer("workers", account("worker")));
        assertRefused("account worker lacks the right send", () -> worker.send(message(TOPIC, "m")));

        var wrong = new AclClientRPCHook(new SessionCredentials("shop", "worker-secret"));
        DefaultMQProducer guesser = start(new DefaultMQProducer("guessers", wrong));
        assertRefused("the secret is wrong", () -> guesser.fetchPublishMessageQueues(TOPIC));
        DefaultMQProducer stranger = start(new DefaultMQProducer("strangers"));
        assertRefused("not signed", () -> stranger.fetchPublishMessageQueues(TOPIC));

        var plain = new DefaultMQProducer("plain", account("shop"));
        adopt(plain, plain::shutdown);
        plain.setUseTLS(false);
        plain.start();
        Await.passes(() -> assertRefused("only TLS", () -> plain.fetchPublishMessageQueues(TOPIC)));
    }

    /** Fails each message once, and replies to requests. Returns the bodies of those that came again. */
    private Set<String> consume(DefaultMQProducer replier) throws Exception {
        Set<String> done = ConcurrentHashMap.newKeySet();
        var consumer =
            new DefaultMQPushConsumer("shipping", account("worker"), new AllocateMessageQueueAveragely());
        adopt(consumer, consumer::shutdown);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(TOPIC, "*");
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            MessageExt message = messages.get(0);
            context.setDelayLevelWhenNextConsume(1);
            if (body(message).equals("asked")) {
                reply(replier, message);
            } else if (message.getReconsumeTimes() == 0) {
                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
            }
            done.add(body(message));
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        return done;
    }

    private static void reply(DefaultMQProducer replier, MessageExt request) {
        try {
            replier.send(MessageUtil.createReplyMessage(request, "re: asked".getBytes(UTF_8)));
        } catch (Exception e) {
            throw new IllegalStateException(e);
        }
    }

    private static void assertRefused(String cause, Executable call) {
        var texts = new StringBuilder();
        for (Throwable it = assertThrows(Exception.class, call); it != null; it = it.getCause()) {
            texts.append(it.getMessage());
        }
        assertTrue(texts.toString().contains(cause), texts.toString());
    }

    private static RPCHook account(String name) {
        return new AclClientRPCHook(new SessionCredentials(name, name + "-secret", "a token"));
    }

    private DefaultMQProducer start(DefaultMQProducer producer) throws Exception {
        adopt(producer, producer::shutdown);
        producer.setSendMsgTimeout(TIMEOUT_MILLIS);
        producer.start();
        return producer;
    }

    private void adopt(ClientConfig client, Runnable shutdown) {
        clients.adopt(client, shutdown);
        client.setUseTLS(true);
    }

    /** Leaves every verdict to the broker's check. */
    private static final class CommitsWhenAsked implements TransactionListener {
        @Override
        public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
            return LocalTransactionState.UNKNOW;
        }

        @Override
        public LocalTransactionState checkLocalTransaction(MessageExt message) {
            return LocalTransactionState.COMMIT_MESSAGE;
        }
    }
}
