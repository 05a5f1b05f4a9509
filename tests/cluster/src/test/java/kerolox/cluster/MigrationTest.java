package kerolox.cluster;

import static java.util.stream.Collectors.toMap;
import static java.util.stream.Collectors.toSet;
import static org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel.BROADCASTING;
import static org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel.CLUSTERING;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Map;
import java.util.Set;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.Clients;
import kerolox.fixture.Command;
import kerolox.fixture.Kerolox;
import kerolox.fixture.Load;
import kerolox.fixture.Ports;
import kerolox.fixture.ServerProcess;
import kerolox.fixture.cluster.ApacheRocketMq;
import kerolox.fixture.cluster.PushRecorder;
import kerolox.fixture.cluster.RecordedClients;
import kerolox.fixture.history.History;
import kerolox.fixture.history.Send;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.protocol.route.QueueData;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;

/** Kerolox beside Apache RocketMQ. The numbered steps are those of docs/guides/migrating.md. */
class MigrationTest {
    private static final String TOPIC = "orders";
    private static final String OURS = "kerolox-a";
    private static final String THEIRS = Admin.BROKER_NAME;
    private static final int QUEUES = 4;
    private static final int READ = 4;
    private static final int READ_WRITE = 6;

    private static ApacheRocketMq apache;

    private final History history = new History();

    @BeforeAll
    static void startApache() throws Exception {
        apache = new ApacheRocketMq("apache");
        apache.start();
    }

    @AfterAll
    static void stopApache() {
        apache.close();
    }

    @Test
    void aLiveTopicMovesToKeroloxWithNoLoss() throws Exception {
        try (var kerolox = new ServerProcess("migration");
             var clients = new RecordedClients(apache.namesrv(), TOPIC, history)) {
            var admin = clients.admin();
            apache.neverShedLoad(admin);
            updateTopic("-c " + Admin.CLUSTER, READ_WRITE);
            awaitRoute(admin, Map.of(THEIRS, READ_WRITE));
            List<PushRecorder> live =
                List.of(clients.subscriber("billing", CLUSTERING), clients.subscriber("cache", BROADCASTING));
            awaitQueues(live, QUEUES);
            commitOnApache(admin, "audit", TOPIC, 0);
            Load load = clients.load(Clients.LONG_TIMEOUT);
            load.awaitProgress();

            // Step 1.
            String listen = startBesideApache(kerolox, OURS);

            // Step 2.
            updateTopic("-b " + listen, READ);
            awaitRoute(admin, Map.of(THEIRS, READ_WRITE, OURS, READ));
            awaitQueues(live, 2 * QUEUES);

            // Step 3.
            updateTopic("-b " + listen, READ_WRITE);
            awaitWritesTo(load, Set.of(THEIRS, OURS));

            // Step 4.
            updateTopic("-c " + Admin.CLUSTER, READ);
            awaitWritesTo(load, Set.of(OURS));

            // Step 5, with a group that has been offline since before step 1.
            PushRecorder late = clients.subscriber("audit", CLUSTERING);
            late.awaitAcknowledged();
            awaitDrained("billing", "audit");
            live.get(1).awaitAcknowledged();

            // Step 6.
            apache.mqadmin().run("deleteTopic -c %s -t %s", Admin.CLUSTER, TOPIC);
            awaitRoute(admin, Map.of(OURS, READ_WRITE));
            awaitQueues(live, QUEUES);
            awaitWritesTo(load, Set.of(OURS));

            load.stop();
            load.assertNoSendFailed();
            for (PushRecorder subscriber : List.of(live.get(0), live.get(1), late)) {
                subscriber.awaitAcknowledged();
            }
        }
    }

    @Test
    void onlyAGroupThatApacheKnowsGetsOurEarlierMessages() throws Exception {
        String topic = "beside";
        try (var kerolox = new ServerProcess("beside");
             var clients = new RecordedClients(apache.namesrv(), topic, history)) {
            var admin = clients.admin();
            apache.neverShedLoad(admin);
            startBesideApache(kerolox, "k0");
            command("topic create beside --queues 1 --cluster " + Admin.CLUSTER).run();
            Await.passes(() -> {
                command("topic create beside --queues 1 --broker k0").run();
                assertEquals(Set.of(THEIRS, "k0"), brokersOf(admin, topic));
            });
            command("send beside earlier --broker k0").run();

            PushRecorder fresh = clients.subscriber("fresh", CLUSTERING);
            fresh.awaitQueues(2);
            command("send beside later --broker k0").run();
            Await.passes(() -> assertEquals(Set.of("later"), fresh.bodies()));
            fresh.stop();

            // This group gets its offset on Apache's broker only after the topic was created on ours.
            command("send beside theirs --broker " + THEIRS).run();
            commitOnApache(admin, "known", topic, 1);
            PushRecorder known = clients.subscriber("known", CLUSTERING);
            Await.passes(() -> assertEquals(Set.of("earlier", "later"), known.bodies()));
        }
    }

    @Test
    void apachesBrokerIsRoutedByOurNameServer() throws Exception {
        String namesrv = Ports.loopback();
        try (var kerolox = new ServerProcess("namesrv");
             var guest = new ApacheRocketMq("apache-guest");
             var clients = new RecordedClients(namesrv, TOPIC, history)) {
            kerolox.start(serve(kerolox, OURS, Ports.loopback(), namesrv), Kerolox.READY);
            guest.startBroker(namesrv);
            var admin = clients.admin();
            guest.neverShedLoad(admin);
            admin.createAndUpdateTopicConfig(guest.broker(), new TopicConfig(TOPIC, QUEUES, QUEUES));
            awaitRoute(admin, Map.of(THEIRS, READ_WRITE));

            PushRecorder subscriber = clients.subscriber("billing", CLUSTERING);
            subscriber.awaitQueues(QUEUES);
            Load load = clients.load(Clients.LONG_TIMEOUT);
            awaitWritesTo(load, Set.of(THEIRS));
            load.stop();
            load.assertNoSendFailed();
            subscriber.awaitAcknowledged();
        }
    }

    @Test
    void ourCommandsChangeOnlyWhatTheyNameBehindApachesNameServer() throws Exception {
        String topic = "shared";
        try (var first = new ServerProcess("commands-first");
             var second = new ServerProcess("commands-second");
             var clients = new RecordedClients(apache.namesrv(), topic, history)) {
            var admin = clients.admin();
            apache.neverShedLoad(admin);
            for (var broker : Map.of("k1", first, "k2", second).entrySet()) {
                Command serve = serve(broker.getValue(), broker.getKey(), Ports.loopback(), "off");
                broker.getValue().start(serve.with("--namesrv", apache.namesrv()), Kerolox.READY);
            }
            command("topic create shared --queues 1 --cluster " + Admin.CLUSTER).run();
            Await.passes(() -> {
                command("topic create shared --queues 1 --cluster kerolox").run();
                assertEquals(Set.of(THEIRS, "k1", "k2"), brokersOf(admin, topic));
            });
            command("send shared theirs --tag Aa --broker " + THEIRS).run();
            commitOnApache(admin, "ledger", topic, 0);
            PushRecorder online = clients.subscriber("display", BROADCASTING);
            online.awaitQueues(3);
            Await.passes(() -> {
                List<String> rows = command("group list").run().replaceAll(" +", " ").lines().toList();
                assertTrue(rows.containsAll(List.of("ledger clustering 0 1 0", "display broadcast 1 0 0")),
                    rows.toString());
            });
            assertTrue(command("group describe display --broker " + THEIRS).run().contains("shared (*)"));
            online.stop();

            for (String change : List.of("topic delete shared", "topic resize shared --queues 2")) {
                assertTrue(command(change).fail().contains("--cluster"), change);
            }
            String refusal = command("topic resize shared --queues 2 --cluster " + Admin.CLUSTER).fail();
            assertTrue(refusal.contains("not Kerolox"), refusal);
            command("topic resize shared --queues 2 --cluster kerolox").run();

            command("topic delete shared --broker k1").run();
            assertEquals(Set.of(THEIRS, "k2"), brokersOf(admin, topic));
            command("topic delete shared --cluster kerolox").run();
            assertEquals(Set.of(THEIRS), brokersOf(admin, topic));
            assertEquals("theirs\n", command("consume shared --to-end").run());
            // The two tags have one hash, which is all that Apache's broker compares.
            assertEquals("", command("consume shared --to-end --tag BB").run());

            command("group delete ledger --cluster " + Admin.CLUSTER).run();
            assertFalse(command("group list").run().contains("ledger"));
        }
    }

    /** Starts a broker and returns its address. No queue counts as young, because that would hide a loss. */
    private static String startBesideApache(ServerProcess kerolox, String name) throws Exception {
        String listen = Ports.loopback();
        kerolox.start(serve(kerolox, name, listen, Ports.loopback()).with("--namesrv", apache.namesrv(),
            "--auto-create-topics", "false", "--young-queue-age", "0s"), Kerolox.READY);
        return listen;
    }

    /** Makes an offline group that has this offset on Apache's first queue of the topic. */
    private static void commitOnApache(DefaultMQAdminExt admin, String group, String topic, long offset)
        throws Exception {
        apache.mqadmin().run("updateSubGroup -b %s -g %s", apache.broker(), group);
        admin.updateConsumeOffset(apache.broker(), group, new MessageQueue(topic, THEIRS, 0), offset);
    }

    /** A {@code kerolox} command that uses Apache's name server. */
    private static Command command(String line) {
        return Command.kerolox(line.split(" ")).with("--namesrv", apache.namesrv());
    }

    private static Set<String> brokersOf(DefaultMQAdminExt admin, String topic) throws Exception {
        return admin.examineTopicRouteInfo(topic).getQueueDatas().stream()
            .map(QueueData::getBrokerName).collect(toSet());
    }

    private static Command serve(ServerProcess server, String name, String listen, String namesrv) {
        return Kerolox.serve(server, listen, namesrv)
            .with("--cluster-name", "kerolox", "--broker-name", name, "--memory", "256MiB");
    }

    private static void updateTopic(String where, int perm) throws Exception {
        apache.mqadmin().run("updateTopic %s -t %s -r %d -w %d -p %d",
            where, TOPIC, QUEUES, QUEUES, perm);
    }

    private static void awaitRoute(DefaultMQAdminExt admin, Map<String, Integer> perms) throws Exception {
        Await.passes(() -> assertEquals(perms, admin.examineTopicRouteInfo(TOPIC).getQueueDatas().stream()
            .collect(toMap(QueueData::getBrokerName, QueueData::getPerm))));
    }

    private static void awaitQueues(List<PushRecorder> subscribers, int count) throws Exception {
        for (PushRecorder subscriber : subscribers) {
            subscriber.awaitQueues(count);
        }
    }

    private void awaitWritesTo(Load load, Set<String> brokers) throws Exception {
        Await.passes(() -> {
            int earlier = history.acknowledged().size();
            load.awaitProgress();
            var recent = history.acknowledged().stream().skip(earlier).map(Send::place);
            assertEquals(brokers, recent.map(place -> place.broker()).collect(toSet()));
        });
    }

    /** The table has a row for each queue of each group, which begins with the topic and the group. */
    private static void awaitDrained(String... groups) throws Exception {
        Await.passes(() -> {
            String table = apache.mqadmin().run("brokerConsumeStats -b %s", apache.broker()).toString();
            for (String group : groups) {
                var rows = table.lines().filter(row -> row.matches(TOPIC + " +" + group + " .*"));
                assertEquals(QUEUES, rows.count(), table);
            }
            assertTrue(table.lines().anyMatch("Diff Total: 0"::equals), table);
        });
    }
}
