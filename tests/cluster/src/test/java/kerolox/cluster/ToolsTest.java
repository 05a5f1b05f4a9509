package kerolox.cluster;

import static java.util.stream.Collectors.toSet;
import static kerolox.fixture.Admin.BROKER_NAME;
import static kerolox.fixture.Admin.CLUSTER;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.message;
import static org.junit.jupiter.api.Assertions.assertAll;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.reflect.Field;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.regex.Pattern;
import kerolox.fixture.Await;
import kerolox.fixture.Clients;
import kerolox.fixture.Command;
import kerolox.fixture.Kerolox;
import kerolox.fixture.MqAdmin;
import kerolox.fixture.cluster.BrokerGroup;
import kerolox.fixture.cluster.Node;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.apache.rocketmq.tools.command.MQAdminStartup;
import org.apache.rocketmq.tools.command.SubCommand;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** What only RocketMQ 5's mqadmin asks for, and the requests of the dashboard and the exporter. */
class ToolsTest {
    private static final String ACCOUNTS = """
            [accounts.root]
            secret = "root-secret"
            topics.admin = ["*"]
            groups.admin = ["*"]
            cluster = ["admin", "accounts"]
            """;

    @TempDir
    private static Path files;
    private static Kerolox kerolox;
    private static Clients clients;
    private static DefaultMQAdminExt admin;
    private static MqAdmin mqadmin;
    private static String broker;

    @BeforeAll
    static void start() throws Exception {
        kerolox = startGuarded("tools");
        clients = new Clients(kerolox.namesrv());
        mqadmin = new MqAdmin(kerolox.namesrv(), Shop.account("root"));
        admin = new DefaultMQAdminExt(Shop.account("root"), Clients.LONG_TIMEOUT.toMillis());
        clients.adopt(admin, admin::shutdown);
        admin.start();
        broker = kerolox.broker();
        admin.createAndUpdateTopicConfig(broker, new TopicConfig("orders", 1, 1));
        DefaultMQProducer producer = producer("root");
        for (int i = 0; i < 3; i++) {
            acknowledged(producer.send(message("orders", "order")));
        }
        admin.updateConsumeOffset(broker, "billing", new MessageQueue("orders", BROKER_NAME, 0), 1);
    }

    @AfterAll
    static void stop() throws Exception {
        clients.close();
        kerolox.close();
    }

    @Test
    void theManualListsEveryCommand() throws Exception {
        Field field = MQAdminStartup.class.getDeclaredField("SUB_COMMANDS");
        field.setAccessible(true);
        MQAdminStartup.initCommand();
        Set<String> commands =
                ((List<?>) field.get(null)).stream()
                        .map(it -> ((SubCommand) it).commandName()).collect(toSet());
        String firstColumn = Files.readAllLines(Command.source("docs/reference/mqadmin.md")).stream()
                .filter(line -> line.startsWith("| `")).map(line -> line.split("\\|")[1]).toList().toString();
        assertEquals(96, commands.size());
        assertEquals(commands,
                Pattern.compile("`(\\w+)`").matcher(firstColumn).results()
                        .map(it -> it.group(1)).collect(toSet()));
    }

    @Test
    void commandsShowAndChangeTheBroker() throws Exception {
        Files.writeString(files.resolve("topics"),
                "[{'topicName':'listed','readQueueNums':3,'writeQueueNums':3}]");
        Files.writeString(files.resolve("groups"), "[{'groupName':'listed','retryMaxTimes':5}]");
        expect(mqadmin, """
                updateTopicList -b BROKER -f FILES/topics => success
                updateSubGroupList -b BROKER -f FILES/groups => success
                updateBrokerConfig -b BROKER -k fileReservedTime -v 100 => success
                updateBrokerConfig -b BROKER -k storePathRootDir -v /tmp => cannot be changed by a request
                brokerConsumeStats -b BROKER => orders billing broker-a 0 3 1 2
                producer -b BROKER => root-producers
                queryCq -t orders -q 0 -i 1 => max: 3, min: 0
                deleteExpiredCommitLog -b BROKER => success
                wipeWritePerm -b broker-a => OK
                """);
        assertEquals(4, admin.examineTopicRouteInfo("orders").getQueueDatas().get(0).getPerm());
        expect(mqadmin, "addWritePerm -b broker-a => OK");
        assertEquals(6, admin.examineTopicRouteInfo("orders").getQueueDatas().get(0).getPerm());
        assertEquals(3, admin.examineTopicConfig(broker, "listed").getReadQueueNums());
        assertEquals(5, admin.examineSubscriptionGroupConfig(broker, "listed").getRetryMaxTimes());
        assertEquals("100", admin.getBrokerConfig(broker).getProperty("fileReservedTime"));
    }

    @Test
    void commandsThatDoNotApplySayWhy() throws Exception {
        expect(mqadmin, """
                cleanExpiredCQ -b BROKER => an index goes with its segment
                cleanUnusedTopic -b BROKER => leaves no files behind
                getNamesrvConfig => no settings apart from
                addBroker -c BROKER -b conf => no broker container
                resetMasterFlushOffset -b BROKER -o 0 => no flush offset
                getColdDataFlowCtrInfo -b BROKER => give an account a quota
                setCommitLogReadAheadMode -b BROKER -m 1 => no read-ahead mode
                switchTimerEngine -b BROKER -e R => one timer engine
                getBrokerLiteInfo -b BROKER => no lite topics
                """);
    }

    @Test
    void usersAndTheirRulesAreManagedAndEnforced() throws Exception {
        expect(mqadmin, "createUser -c DefaultCluster -u till -p first-secret => success");
        expect(mqadmin, """
                updateUser -b BROKER -u till -p till-secret => success
                createAcl -b BROKER -s User:till -r Topic:ord*,Topic:gone -a Pub -d Allow => success
                """);
        DefaultMQProducer till = producer("till");
        acknowledged(till.send(message("ordinary", "m")));
        expect(mqadmin, """
                updateAcl -b BROKER -s User:till -r Topic:ordinary -a Pub -d Deny -i 127.0.0.0/8 => success
                deleteAcl -b BROKER -s User:till -r Topic:gone => success
                """);
        assertThrows(Exception.class, () -> till.send(message("ordinary", "m")));
        expect(mqadmin, """
                getUser -b BROKER -u till => till null Normal enable
                listUser -b BROKER => root null Normal enable
                getAcl -b BROKER -s User:till => Topic:ordinary [Pub] [127.0.0.0/8] Deny
                listAcl -b BROKER -s till => User:till Custom Topic:ord* [Pub] [] Allow
                """);
        assertEquals(2, admin.getAcl(broker, "User:till").getPolicies().get(0).getEntries().size());

        // No secret ever leaves a broker, so only a user that both have can be copied from Kerolox.
        Kerolox other = startGuarded("other");
        try {
            String target = other.broker();
            admin.createUser(target, "till", "till-secret", "Super");
            expect(mqadmin, "copyUser -f BROKER -t " + target + " -u till => success\n"
                    + "copyAcl -f BROKER -t " + target + " -s User:till => success");
            assertEquals("Normal", admin.getUser(target, "till").getUserType());
            assertEquals(2, admin.getAcl(target, "User:till").getPolicies().get(0).getEntries().size());
        } finally {
            other.close();
        }
        expect(mqadmin, "deleteUser -b BROKER -u till => success");
        assertThrows(Exception.class, () -> till.send(message("orders", "m")));
        assertFalse(kerolox.log().toString().contains("-secret"), "a secret is in the log");
    }

    @Test
    void theControllersCommandsShowAndMoveTheRoles() throws Exception {
        try (var group = BrokerGroup.onLoopback("roles")) {
            group.start();
            Node primary = group.awaitInSync();
            Node replica = group.others(primary).get(1);
            var tool = new MqAdmin(replica.namesrv());
            var sets = admin.getInSyncStateData(replica.namesrv(), List.of(BROKER_NAME));
            long id = sets.getReplicasInfoTable().get(BROKER_NAME).getInSyncReplicas().stream()
                    .filter(it -> it.getBrokerAddress().equals(replica.broker()))
                    .findAny().get().getBrokerId();
            expect(tool, """
                    haStatus -c DefaultCluster => #InSyncSlaveNum 2
                    getSyncStateSet -a %1$s -b broker-a => #MasterAddr %2$s
                    getBrokerEpoch -b broker-a => #Epoch: EpochEntry{epoch=
                    getControllerMetaData -a %1$s => #Peer: %3$s
                    """.formatted(replica.namesrv(), primary.broker(), primary.peer()));
            expect(tool, "electMaster -a %s -c DefaultCluster -bn broker-a -b %d => #BrokerMasterAddr %s"
                    .formatted(replica.namesrv(), id, replica.broker()));
            assertEquals(replica, group.awaitInSync());
        }
    }

    /** The exporter drops all of a broker's figures if one is missing, or does not parse. */
    @Test
    void theExporterCanParseEveryFigure() throws Exception {
        Map<String, String> figures = admin.fetchBrokerRuntimeStats(broker).getTable();
        var formats = Map.of(
                "-?\\d+", """
                        bootTimestamp brokerVersion commitLogMaxOffset commitLogMinOffset dispatchBehindBytes
                        dispatchMaxBuffer earliestMessageTimeStamp getMessageEntireTimeMax
                        msgGetTotalTodayMorning msgGetTotalTodayNow msgGetTotalYesterdayMorning
                        msgPutTotalTodayMorning msgPutTotalTodayNow msgPutTotalYesterdayMorning
                        pageCacheLockTimeMills putMessageEntireTimeMax putMessageSizeTotal
                        putMessageTimesTotal
                        pullThreadPoolQueueCapacity pullThreadPoolQueueHeadWaitTimeMills
                        pullThreadPoolQueueSize
                        queryThreadPoolQueueCapacity queryThreadPoolQueueHeadWaitTimeMills
                        queryThreadPoolQueueSize sendThreadPoolQueueCapacity sendThreadPoolQueueSize
                        sendThreadPoolQueueHeadWaitTimeMills remainTransientStoreBufferNumbs
                        startAcceptSendRequestTimeStamp""",
                "[\\d.]+", "commitLogDiskRatio consumeQueueDiskRatio putMessageAverageSize putLatency99",
                "[\\d.]+ [\\d.]+ [\\d.]+", "putTps getFoundTps getMissTps getTotalTps getTransferredTps",
                "\\d+ B", "remainHowManyDataToFlush",
                "Total : [\\d.]+ \\w+, Free : [\\d.]+ \\w+\\.", "commitLogDirCapacity",
                "(\\[[^ ]+]:\\d+ ){13}", "putMessageDistributeTime");
        formats.forEach((format, keys) -> List.of(keys.split("\\s+")).forEach(
                key -> assertTrue(figures.getOrDefault(key, "").matches(format),
                        key + "=" + figures.get(key))));
    }

    /** Both tools ask these of every topic that has a route, and the exporter of every group on it. */
    @Test
    void everyListedTopicHasStatistics() throws Exception {
        assertTrue(admin.fetchAllTopicList().getTopicList().contains("TBW102"));
        for (String topic : admin.fetchAllTopicList().getTopicList()) {
            assertFalse(admin.examineTopicStats(topic).getOffsetTable().isEmpty(), topic);
            assertEquals(topic, admin.examineTopicConfig(broker, topic).getTopicName());
            admin.viewBrokerStatsData(broker, "TOPIC_PUT_SIZE", topic);
            for (String group : admin.queryTopicConsumeByWho(topic).getGroupList()) {
                for (String name : List.of("GROUP_GET_NUMS", "GROUP_GET_SIZE", "SNDBCK_PUT_NUMS")) {
                    admin.viewBrokerStatsData(broker, name, topic + "@" + group);
                }
            }
        }
        Await.passes(() -> {
            assertTrue(admin.viewBrokerStatsData(broker, "BROKER_PUT_NUMS", CLUSTER)
                    .getStatsDay().getSum() >= 3);
            assertTrue(admin.viewBrokerStatsData(broker, "TOPIC_PUT_SIZE", "orders")
                    .getStatsDay().getSum() > 15);
            assertTrue(admin.getAllProducerInfo(broker).getData().containsKey("root-producers"));
        });
    }

    /** Each line has a command and what it must print. They run side by side, since each is slow to end. */
    private static void expect(MqAdmin tool, String script) {
        ExecutorService threads = Executors.newCachedThreadPool();
        List<Executable> checks = new ArrayList<>();
        for (String line : script.lines().toList()) {
            String[] parts = line.replace("BROKER", broker).replace("FILES", "" + files).split(" => ");
            Future<String> printed = threads.submit(() -> tool.attempt("%s", parts[0]).toString());
            checks.add(() -> assertTrue(printed.get().contains(parts[1]), line + "\n" + printed.get()));
        }
        threads.shutdown();
        assertAll(checks);
    }

    private static Kerolox startGuarded(String name) throws Exception {
        Path accounts = Files.writeString(files.resolve(name + ".toml"), ACCOUNTS);
        var started = new Kerolox(name, "--acl-file", "" + accounts, "--memory", "256MiB");
        started.start();
        return started;
    }

    private static DefaultMQProducer producer(String account) throws Exception {
        var producer = new DefaultMQProducer(account + "-producers", Shop.account(account));
        clients.adopt(producer, producer::shutdown);
        producer.setSendMsgTimeout((int) Clients.LONG_TIMEOUT.toMillis());
        producer.start();
        return producer;
    }
}
