package kerolox.cluster;

import static java.util.stream.Collectors.toSet;
import static kerolox.cluster.Shop.ORDERS;
import static kerolox.fixture.Admin.BROKER_NAME;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET;
import static org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel.BROADCASTING;
import static org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel.CLUSTERING;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.IntStream;
import kerolox.cluster.Shop.Received;
import kerolox.fixture.Await;
import kerolox.fixture.Clients;
import kerolox.fixture.Command;
import kerolox.fixture.Kerolox;
import kerolox.fixture.Ports;
import kerolox.fixture.ServerProcess;
import kerolox.fixture.cluster.ApacheRocketMq;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;
import org.apache.rocketmq.remoting.protocol.RequestCode;
import org.apache.rocketmq.remoting.protocol.subscription.SubscriptionGroupConfig;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Moves a live RocketMQ, with its history and its accounts, by the steps in docs/guides/migrating.md. */
class CutOverTest {
    private static final String REMINDERS = "reminders";
    private static final String DEAD_LETTERS = "%DLQ%mailer";
    private static final int QUEUES = 4;
    private static final int HISTORY = 4000;
    private static final int AUDITED = 100;
    private static final String AUTH = "org.apache.rocketmq.auth.";

    private final Set<String> reminders = ConcurrentHashMap.newKeySet();
    private final Set<String> failedOnce = ConcurrentHashMap.newKeySet();
    private volatile boolean hasMoved;
    private ApacheRocketMq apache;
    private ServerProcess kerolox;
    private ServerProcess tool;
    private Clients clients;
    private DefaultMQAdminExt admin;
    private String listen;
    private String namesrv;

    @BeforeEach
    void startApache() throws Exception {
        apache = new ApacheRocketMq("estate");
        kerolox = new ServerProcess("successor");
        tool = new ServerProcess("migrate");
        clients = new Clients(apache.namesrv());
        listen = Ports.loopback();
        namesrv = Ports.loopback();
        apache.start("authenticationEnabled=true", "authorizationEnabled=true",
                "authenticationMetadataProvider=" + AUTH
                        + "authentication.provider.LocalAuthenticationMetadataProvider",
                "authorizationMetadataProvider=" + AUTH
                        + "authorization.provider.LocalAuthorizationMetadataProvider",
                "initAuthenticationUser={\"username\":\"root\",\"password\":\"root-secret\"}",
                "fileReservedTime=96", "transactionCheckInterval=2000");
        admin = new DefaultMQAdminExt(Shop.account("root"), Clients.LONG_TIMEOUT.toMillis());
        clients.adopt(admin, admin::shutdown);
        admin.start();
        apache.neverShedLoad(admin);
    }

    @AfterEach
    void stop() {
        clients.close();
        tool.close();
        kerolox.close();
        apache.close();
    }

    @Test
    void aLiveEstateMovesWholeThroughKillsAndAWayBack() throws Exception {
        Shop shop = openShop();
        var ledger = new Received();
        var cache = new Received();
        shop.join("ledger", CLUSTERING, CONSUME_FROM_FIRST_OFFSET, ledger);
        shop.join("ledger", CLUSTERING, CONSUME_FROM_FIRST_OFFSET, ledger);
        shop.join("cache", BROADCASTING, CONSUME_FROM_FIRST_OFFSET, cache);
        shop.startTrading();

        check();
        copyThroughKills();
        goBack(shop);
        leaveWorkPending(shop);
        cutOver();
        shop.awaitTrade();

        // Nothing is lost or reordered.
        Await.value(Set.of("early", "timer", "delayed", "retried", "committed"), () -> Set.copyOf(reminders),
                "reminders");
        var audit = new Received();
        shop.join("audit", CLUSTERING, CONSUME_FROM_LAST_OFFSET, audit);
        shop.stopTrading();
        Set<Integer> orders = IntStream.range(0, shop.sent()).boxed().collect(toSet());
        for (var reader : Map.of("ledger", ledger, "cache", cache).entrySet()) {
            Await.eventually(() -> assertTrue(reader.getValue().numbers().containsAll(orders),
                    reader.getKey() + " lacks orders"));
            reader.getValue().assertInOrder(reader.getKey());
        }
        assertTrue(cache.repeats() < HISTORY / 10, "the broadcast member repeats " + cache.repeats());
        System.out.printf("%d orders; longest gap %d ms; repeats: ledger %d, cache %d%n",
                shop.sent(), shop.longestGapMillis(), ledger.repeats(), cache.repeats());

        assertReplays(audit);

        // The accounts have the rights that they had, and the groups their settings.
        assertRefused("account shop lacks the right send", shop, "payroll");
        assertEquals(7, admin.examineSubscriptionGroupConfig(listen, "audit").getRetryMaxTimes());
        assertFalse((kerolox.log() + "" + tool.log()).contains("-secret"), "a secret is in a log");
    }

    /** A replay from the start gives what RocketMQ held, and the offline group goes on where it was. */
    private void assertReplays(Received audit) throws Exception {
        var reopened = new Properties();
        reopened.setProperty("brokerPermission", "4");
        admin.updateBrokerConfig(apache.broker(), reopened);
        Set<Integer> unaudited = new HashSet<>();
        for (int queue = 0; queue < QUEUES; queue++) {
            List<MessageExt> held = replay(apache.broker(), ORDERS, queue);
            List<MessageExt> moved = replay(listen, ORDERS, queue);
            assertTrue(held.size() >= HISTORY / QUEUES && moved.size() > held.size(), "sizes of " + queue);
            assertEquals(facts(held), facts(moved.subList(0, held.size())));
            moved.stream().skip(AUDITED).map(Shop::number).forEach(unaudited::add);
        }
        Await.eventually(() -> assertEquals(unaudited, audit.numbers()));
        List<MessageExt> letters = replay(listen, DEAD_LETTERS, 0);
        assertEquals("poison", body(letters.get(0)));
        assertEquals(facts(replay(apache.broker(), DEAD_LETTERS, 0)), facts(letters));
    }

    /** Gives RocketMQ its topics, its accounts, a history, an offline group and a dead letter. */
    private Shop openShop() throws Exception {
        String broker = apache.broker();
        for (String topic : List.of(ORDERS, REMINDERS, "payroll")) {
            admin.createAndUpdateTopicConfig(broker, new TopicConfig(topic, QUEUES, QUEUES));
        }
        admin.createUser(broker, "shop", "shop-secret", "Normal");
        admin.createUser(broker, "worker", "worker-secret", "Normal");
        admin.createAcl(broker, "User:shop", List.of("Topic:*"), List.of("Pub"), List.of(), "Allow");
        admin.createAcl(broker, "User:shop", List.of("Topic:pay*"), List.of("Pub"), List.of(), "Deny");
        admin.createAcl(broker, "User:worker", List.of("Topic:*", "Group:*"), List.of("Sub"),
                List.of("127.0.0.0/8"), "Allow");
        Await.passes(() -> admin.examineTopicRouteInfo("payroll"));

        var shop = new Shop(clients);
        for (int i = 0; i < HISTORY; i++) {
            shop.sendNext();
        }
        var audit = new SubscriptionGroupConfig();
        audit.setGroupName("audit");
        audit.setRetryMaxTimes(7);
        admin.createAndUpdateSubscriptionGroupConfig(broker, audit);
        for (int queue = 0; queue < QUEUES; queue++) {
            admin.updateConsumeOffset(broker, "audit", new MessageQueue(ORDERS, BROKER_NAME, queue), AUDITED);
        }

        startMailer(shop);
        acknowledged(shop.producer().send(message(REMINDERS, "poison")));
        acknowledged(shop.producer().send(after(1, "early")));
        Await.passes(() -> assertEquals(1, replay(broker, DEAD_LETTERS, 0).size()));
        return shop;
    }

    /** It gives up on one message at once, and has another retried after ten seconds. */
    private void startMailer(Shop shop) throws Exception {
        DefaultMQPushConsumer mailer = shop.consumer("mailer", REMINDERS);
        mailer.setConsumeFromWhere(CONSUME_FROM_FIRST_OFFSET);
        mailer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            String text = body(messages.get(0));
            if (text.equals("poison") || text.equals("retried") && failedOnce.add(text)) {
                context.setDelayLevelWhenNextConsume(text.equals("poison") ? -1 : 3);
                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
            }
            reminders.add(text);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        mailer.start();
    }

    /** What the check prints becomes Kerolox's config file. */
    private void check() throws Exception {
        var compacted = new TopicConfig("balances", 1, 1);
        compacted.setAttributes(Map.of("+cleanup.policy", "COMPACTION"));
        admin.createAndUpdateTopicConfig(apache.broker(), compacted);
        assertTrue(fromApache("check").fail().contains("blocked by 1 finding"));

        String report =
                fromApache("check", "--skip", "balances", "--broker-conf", "" + apache.brokerConf()).run();
        for (String part : List.of("is RocketMQ 5.5.0", "3 accounts", "retention = \"96h\"",
                "client JAVA 5.5.0", "not carried over: ")) {
            assertTrue(report.contains(part), report);
        }
        assertFalse(report.contains("-secret"), report);
        Files.writeString(file("kerolox.toml"), report);
        Files.writeString(file("accounts.toml"), """
                [accounts.operator]
                secret = "operator-secret"
                topics.admin = ["*"]
                groups.admin = ["*"]
                cluster = ["admin", "accounts"]
                """);
    }

    /** Kerolox is given a name server that does not exist here, for the sake of {@link #goBack}. */
    private void copyThroughKills() throws Exception {
        String nowhere = Ports.loopback();
        startKerolox("--namesrv", nowhere);
        tool.start(migrate("copy", "--rate", "100KiB"), "");
        Await.passes(() -> assertTrue(status().getString("phase") != null && copied() > 0, "no copy yet"));
        tool.kill();
        assertTrue(left() > 0, "the copy was over before the kill");

        long before = copied();
        tool.start(migrate("copy", "--rate", "500KiB"), "");
        Await.passes(() -> assertTrue(copied() > before, "the copy does not go on"));
        kerolox.kill();
        startKerolox("--namesrv", nowhere);
        Await.passes(() -> assertSaid("has caught up"));
        tool.kill();
    }

    /** This cut-over waits in vain for its route, and is killed while RocketMQ is closed to sends. */
    private void goBack(Shop shop) throws Exception {
        String plan = migrate("cut-over").fail();
        assertTrue(plan.contains("Sends will fail for about") && plan.contains("add --yes"), plan);

        tool.start(migrate("cut-over", "--yes"), "");
        Await.value("routed", () -> status().getString("phase"), "phase");
        tool.kill();
        assertRefused("unable to service", shop, REMINDERS);
        assertTrue(migrate("cut-over", "--back").run().contains("RocketMQ serves as broker-a again"));
        shop.awaitTrade();
        kerolox.stop();
        startKerolox();
    }

    private void leaveWorkPending(Shop shop) throws Exception {
        var till = new TransactionMQProducer("till", Shop.account("shop"));
        till.setTransactionListener(new DecidesAfterTheMove());
        clients.adopt(till, till::shutdown);
        till.start();
        acknowledged(till.sendMessageInTransaction(message(REMINDERS, "committed"), null));
        acknowledged(till.sendMessageInTransaction(message(REMINDERS, "rolled back"), null));

        Message delayed = message(REMINDERS, "delayed");
        delayed.setDelayTimeLevel(3);
        for (Message message : List.of(message(REMINDERS, "retried"), delayed, after(12, "timer"))) {
            acknowledged(shop.producer().send(message));
        }
        Await.passes(() -> assertTrue(status().getJSONObject("remainder").getLong("timers") >= 3));
    }

    private void cutOver() throws Exception {
        tool.start(migrate("cut-over", "--yes"), "Kerolox serves as broker-a now");
        hasMoved = true;
        Await.eventually(() -> assertSaid("can be shut down"));
        assertEquals(0, left());
        assertTrue(migrate("cut-over", "--back").fail().contains("serves the clients already"));
    }

    private static void assertRefused(String cause, Shop shop, String topic) {
        var refusal = assertThrows(MQClientException.class, () -> shop.producer().send(message(topic, "m")));
        assertTrue(refusal.getCause().getMessage().contains(cause), refusal.getCause()::getMessage);
    }

    private void assertSaid(String text) throws Exception {
        String log = String.join("\n", tool.log());
        assertTrue(log.contains(text), log);
    }

    private void startKerolox(String... more) throws Exception {
        Command serve = Kerolox.serve(kerolox, listen, namesrv).with("--memory", "256MiB", "--config",
                "" + file("kerolox.toml"), "--acl-file", "" + file("accounts.toml"));
        kerolox.start(serve.with(more), Kerolox.READY);
    }

    private Command fromApache(String... words) throws Exception {
        return Command.kerolox("migrate").with(words).with("--from", apache.namesrv(),
                "--from-access-key", "root", "--from-secret-file", secretFile("root"));
    }

    private Command migrate(String... words) throws Exception {
        return fromApache(words).with("--skip", "balances").with(asOperator());
    }

    private Command asOperator() throws Exception {
        return Command.of("-n", namesrv, "--access-key", "operator", "--secret-file", secretFile("operator"));
    }

    private JSONObject status() throws Exception {
        return JSON.parseArray(migrate("status", "--json").run()).getJSONObject(0);
    }

    private long left() throws Exception {
        return status().getJSONObject("remainder").getLong("messages");
    }

    private long copied() throws Exception {
        return Command.kerolox("consume", ORDERS, "--to-end").with(asOperator()).run().lines().count();
    }

    private String secretFile(String account) throws Exception {
        Path path = file(account);
        return "" + (Files.exists(path) ? path : Files.writeString(path, account + "-secret\n"));
    }

    private Path file(String name) {
        return tool.home().resolve(name);
    }

    /** Pulls a whole queue from one address, whatever the routes say. */
    private List<MessageExt> replay(String broker, String topic, int queue) throws Exception {
        var messages = new ArrayList<MessageExt>();
        var client = admin.getDefaultMQAdminExtImpl().getMqClientInstance().getMQClientAPIImpl();
        while (true) {
            RemotingCommand pull = RemotingCommand.createRequestCommand(RequestCode.PULL_MESSAGE, null);
            Map.of("consumerGroup", "TOOLS_CONSUMER", "topic", topic, "queueId", queue,
                    "queueOffset", messages.size(), "maxMsgNums", 32, "sysFlag", 4, "commitOffset", 0,
                    "suspendTimeoutMillis", 0, "subscription", "*", "subVersion", 0)
                    .forEach((name, value) -> pull.addExtField(name, value.toString()));
            var answer = client.getRemotingClient().invokeSync(broker, pull, Await.DEADLINE.toMillis());
            if (answer.getCode() != 0) {
                assertEquals(19, answer.getCode(), answer.getRemark());
                return messages;
            }
            messages.addAll(MessageDecoder.decodes(ByteBuffer.wrap(answer.getBody())));
        }
    }

    private static List<List<Object>> facts(List<MessageExt> messages) {
        return messages.stream().map(it -> Arrays.<Object>asList(it.getQueueId(), it.getQueueOffset(),
                it.getMsgId(), it.getStoreTimestamp(), it.getBornTimestamp(), it.getBornHost(), it.getKeys(),
                it.getTags(), it.getReconsumeTimes(), Arrays.hashCode(it.getBody()))).toList();
    }

    private static Message after(long seconds, String text) {
        Message timer = message(REMINDERS, text);
        timer.setDelayTimeSec(seconds);
        return timer;
    }

    /** Has no verdict for as long as RocketMQ serves. */
    private final class DecidesAfterTheMove implements TransactionListener {
        @Override
        public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
            return LocalTransactionState.UNKNOW;
        }

        @Override
        public LocalTransactionState checkLocalTransaction(MessageExt message) {
            if (!hasMoved) {
                return LocalTransactionState.UNKNOW;
            }
            return body(message).equals("committed")
                    ? LocalTransactionState.COMMIT_MESSAGE : LocalTransactionState.ROLLBACK_MESSAGE;
        }
    }
}
