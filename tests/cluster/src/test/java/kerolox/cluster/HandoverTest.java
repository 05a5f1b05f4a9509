package kerolox.cluster;

import static org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel.CLUSTERING;
import static org.junit.jupiter.api.Assertions.assertNotEquals;

import java.util.ArrayList;
import kerolox.fixture.Admin;
import kerolox.fixture.Clients;
import kerolox.fixture.Command;
import kerolox.fixture.Load;
import kerolox.fixture.cluster.BrokerGroup;
import kerolox.fixture.cluster.Frames;
import kerolox.fixture.cluster.Node;
import kerolox.fixture.cluster.PullRecorder;
import kerolox.fixture.cluster.PushRecorder;
import kerolox.fixture.cluster.RecordedClients;
import kerolox.fixture.history.History;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInfo;

/** Planned changes of primary fail no send of a stock producer that never retries. */
class HandoverTest {
    private static final String TOPIC = "handover";
    private static final int QUEUES = 4;

    private final History history = new History();

    private String name;
    private BrokerGroup group;
    private RecordedClients clients;
    private PushRecorder subscriber;
    private PullRecorder reader;
    private Load load;

    @BeforeEach
    void startUnderLoad(TestInfo test) throws Exception {
        name = test.getTestMethod().orElseThrow().getName();
        group = BrokerGroup.onLoopback(name);
        clients = new RecordedClients(group.namesrv(), TOPIC, history);
        group.start();
        group.createTopic(TOPIC, QUEUES);
        subscriber = clients.subscriber("subscribers", CLUSTERING);
        subscriber.awaitQueues(QUEUES);
        reader = clients.reader("live");
        reader.follow();
        load = clients.load(Clients.LONG_TIMEOUT);
        load.awaitProgress();
    }

    @AfterEach
    void stop() throws Exception {
        clients.close();
        group.close();
        history.save(name);
    }

    /** Restarts the primary next unless it has been restarted already, which causes the most handovers. */
    @Test
    void aRollingRestartFailsNoSend() throws Exception {
        var waiting = new ArrayList<>(group.nodes());
        while (!waiting.isEmpty()) {
            Node primary = group.awaitInSync();
            Node node = waiting.contains(primary) ? primary : waiting.get(0);
            waiting.remove(node);
            node.server().stop();
            load.awaitProgress();
            group.start(node);
            assertNotEquals(node, group.awaitInSync(), "the primary after its restart");
        }
        assertUndisturbed();
    }

    @Test
    void theHandoverCommandFailsNoSend() throws Exception {
        for (int i = 0; i < 3; i++) {
            Node before = group.awaitInSync();
            Command.kerolox("cluster", "handover", Admin.BROKER_NAME, "--namesrv", group.namesrv()).run();
            assertNotEquals(before, group.awaitInSync(), "the primary after a handover");
            load.awaitProgress();
        }
        assertUndisturbed();
    }

    private void assertUndisturbed() throws Exception {
        load.awaitProgress();
        load.stop();
        reader.stop();
        load.assertNoSendFailed();
        subscriber.awaitAcknowledged();
        subscriber.stop();
        history.assertSound(clients.reader("final").readAll());
        Frames.awaitIdentical(group);
        System.out.println(name + ": sends " + history.countByOutcome());
    }
}
