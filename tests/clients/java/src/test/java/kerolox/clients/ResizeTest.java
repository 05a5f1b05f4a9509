package kerolox.clients;

import static java.util.concurrent.TimeUnit.MINUTES;
import static org.junit.jupiter.api.Assertions.assertAll;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import kerolox.fixture.Admin.Counts;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.ConsumerMix;
import kerolox.fixture.Kerolox;
import kerolox.fixture.Load;
import kerolox.fixture.Load.Routing;
import kerolox.fixture.Member;
import kerolox.fixture.OwnBroker;
import kerolox.fixture.Timers;
import kerolox.fixture.TopicCommand;
import kerolox.fixture.TopicCommand.Status;
import kerolox.fixture.history.History;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInfo;
import org.junit.jupiter.api.Timeout;

/**
 * Takes a topic from 4 queues to 8, 4 and 6 under a {@link Load}, read by a {@link ConsumerMix}.
 * No queue counts as young, because reading such a queue from its start would hide a loss.
 */
@Tag("slow")
@OwnBroker({"--young-queue-age", "0s"})
@Timeout(value = 30, unit = MINUTES)
class ResizeTest extends BrokerTest {
    private static final int SLOTS = 64;
    private static final int SEND_TIMEOUT_MILLIS = 20_000;
    private static final Duration SEND_PAUSE = Duration.ofMillis(30);
    private static final Pattern LOGGED_PHASE = Pattern.compile("resizing .*phase=(\\w+)");

    private final List<String> resumedPhases = new ArrayList<>();
    /** The producers that never fetch another route, each with the write queue count of its route. */
    private final Map<DefaultMQProducer, Integer> staleProducers = new HashMap<>();
    private Kerolox broker;
    private TopicCommand command;
    private boolean isOrdered;
    private Load load;
    private ConsumerMix consumers;

    @BeforeEach
    void takeBroker(Kerolox own) {
        broker = own;
        command = new TopicCommand(own, topic);
    }

    @AfterEach
    void stopAndReport(TestInfo test) throws Exception {
        if (load != null) {
            load.stop();
            consumers.stop();
            String restarts = resumedPhases.isEmpty() ? "" : "; restarted in " + resumedPhases;
            String name = test.getTestMethod().orElseThrow().getName();
            System.out.printf("%s: %s; %s%s%n", name, load, consumers, restarts);
        }
    }

    @Test
    void queuesRetireAndReopen() throws Exception {
        begin(false, false);
        resizeAndWait();
        assertNothingWentWrong();
    }

    @Test
    void queuesRetireAndReopenAcrossKills() throws Exception {
        begin(false, false);
        resizeWithKills();
        assertNothingWentWrong();
    }

    @Test
    void orderedTopicKeepsEachKeysOrder() throws Exception {
        begin(true, false);
        resizeAndWait();
        assertNothingWentWrong();
    }

    @Test
    void orderedTopicKeepsEachKeysOrderAcrossKills() throws Exception {
        begin(true, false);
        resizeWithKills();
        assertNothingWentWrong();
    }

    @Test
    void offlineGroupHoldsUpTheShrink() throws Exception {
        begin(false, true);
        command.resize(8);
        settleAtEight();
        command.resize(4);
        endBehindTheOfflineGroup();
        assertNothingWentWrong();
    }

    @Test
    void offlineGroupHoldsUpTheShrinkAcrossKills() throws Exception {
        begin(false, true);
        growAndShrinkWithKills();
        endBehindTheOfflineGroup();
        assertNothingWentWrong();
    }

    @Test
    void offlineOrderlyGroupCatchesUpInOrder() throws Exception {
        begin(true, true);
        command.resize(8);
        settleAtEight();
        command.resize(4);
        endBehindTheOfflineGroup();
        assertNothingWentWrong();
    }

    @Test
    void updateTopicIsSafeWhateverItsCounts() throws Exception {
        begin(false, false);

        updateTopic(new Counts(8, 4), new Counts(8, 8));
        settleAtEight();
        updateTopic(new Counts(8, 4), new Counts(4, 4));
        settle(4, 4);
        // Writes before reads: the wrong way round.
        updateTopic(new Counts(4, 6));
        addStaleProducer(6);
        settle(4, 4);
        admin.putTopic(topic, 6);
        settle(6, 6);

        assertNothingWentWrong();
    }

    @Test
    void manualTwoStepsShowTheCountsThatWereSet() throws Exception {
        begin(false, false);

        updateTopic(new Counts(8, 4));
        settle(8, 4);
        updateTopic(new Counts(8, 8));
        settleAtEight();
        updateTopic(new Counts(8, 4));
        // The second step comes while the slow group is still behind.
        updateTopic(new Counts(4, 4));
        settle(4, 4);
        updateTopic(new Counts(6, 4));
        // And this one before the consumers have the new route.
        updateTopic(new Counts(6, 6));
        settle(6, 6);

        assertNothingWentWrong();
    }

    /** Creates the topic with four queues, and starts its consumers and then its producers. */
    private void begin(boolean ordered, boolean hasOfflineGroup) throws Exception {
        isOrdered = ordered;
        if (ordered) {
            command.create(4, "--ordered", "--slots", Integer.toString(SLOTS));
        } else {
            command.create(4);
        }
        load = new Load(topic, ordered ? Routing.HASH_OF_KEY : Routing.ROUND_ROBIN, new History());
        consumers = new ConsumerMix(clients, topic, ordered);
        Member leaver = hasOfflineGroup ? consumers.connectOfflineGroup() : null;
        consumers.join(4);
        if (hasOfflineGroup) {
            Await.value(4, () -> leaver.queueIds(topic).size(), "queues held by the offline group");
        }
        addProducer((int) Timers.SLOW_ROUTE_POLL.toMillis());
        addStaleProducer(writeCount(4));
        load.awaitWritesTo(4);
        if (hasOfflineGroup) {
            for (int id = 0; id < 4; id++) {
                var queue = queue(id);
                Await.passes(() -> assertTrue(admin.committed(consumers.offlineGroup(), queue) > 0,
                    "the offline group has committed nothing on " + queue));
            }
            leaver.leave();
        }
    }

    private DefaultMQProducer addProducer(int routePollMillis) throws Exception {
        DefaultMQProducer added = clients.producer(it -> it.setPollNameServerInterval(routePollMillis));
        added.setSendMsgTimeout(SEND_TIMEOUT_MILLIS);
        load.addSender(added, SEND_PAUSE);
        load.awaitEverySender(1);
        return added;
    }

    private void addStaleProducer(int writeQueues) throws Exception {
        staleProducers.put(addProducer(Integer.MAX_VALUE), writeQueues);
    }

    private void resizeAndWait() throws Exception {
        command.resize(8, "--wait");
        assertEquals(steady(8, 8), command.describe());
        settleAtEight();
        command.resize(4, "--wait");
        assertEquals(steady(4, 4), command.describe());
        settle(4, 4);
        command.resize(6, "--wait");
        assertEquals(steady(6, 6), command.describe());
        settle(6, 6);
    }

    private void resizeWithKills() throws Exception {
        growAndShrinkWithKills();
        settle(4, 4);
        killWhileOpening(6);
        settle(6, 6);
    }

    /** Leaves the topic draining towards four queues. */
    private void growAndShrinkWithKills() throws Exception {
        killWhileOpening(8);
        Await.passes(() -> assertNotEquals("opening", command.describe().phase()));
        killAndRestart();
        settleAtEight();
        command.resize(4);
        killAndRestart();
    }

    /** Opening takes a few syncs, less than a command takes to exit. Even this kill may come too late. */
    private void killWhileOpening(int queues) throws Exception {
        admin.putTopic(topic, queues);
        killAndRestart();
    }

    private void killAndRestart() throws Exception {
        load.duringOutage(() -> {
            broker.kill();
            broker.start();
        });
        // Once the broker answers this, it has logged the phase in which it resumed, if any.
        command.describe();
        resumedPhases.add(broker.log().stream().map(LOGGED_PHASE::matcher).filter(Matcher::find)
            .map(match -> match.group(1)).findFirst().orElse("Steady"));
    }

    /** From a shrink to four: gives the last target while the offline group blocks, then brings it back. */
    private void endBehindTheOfflineGroup() throws Exception {
        List<String> blockers = List.of(consumers.offlineGroup() + ": offline");
        settle(new Status("draining", 8, 4, blockers));
        command.resize(6);
        settle(new Status("draining", 8, 6, blockers));
        consumers.connectOfflineGroup();
        settle(6, 6);
    }

    /** Asks for the last of these counts. On its way there, the route may show the others and no more. */
    private void updateTopic(Counts... way) throws Exception {
        Counts target = way[way.length - 1];
        var expected = new ArrayList<>(List.of(admin.counts(topic)));
        var seen = new ArrayList<>(expected);
        expected.addAll(List.of(way));
        admin.putTopic(topic, target);
        Await.passes(() -> {
            Counts counts = admin.counts(topic);
            if (!counts.equals(seen.get(seen.size() - 1))) {
                seen.add(counts);
            }
            assertEquals(target, counts, "counts in the route");
        });
        // A busy machine can miss a step.
        expected.retainAll(seen);
        assertEquals(expected, seen, "counts in the route, in turn");
    }

    /** Also adds a producer that will go on naming the queues that retire. */
    private void settleAtEight() throws Exception {
        settle(8, 8);
        addStaleProducer(writeCount(8));
    }

    private void settle(int read, int active) throws Exception {
        settle(steady(read, active));
        assertEquals(read, admin.counts(topic).read(), "read queues in the route");
    }

    /** Waits until the broker is in this state, and both consumers and producers have followed. */
    private void settle(Status expected) throws Exception {
        Await.eventually(() -> assertEquals(expected, command.describe()));
        load.awaitWritesTo(expected.active());
        consumers.awaitQueues(expected.read());
    }

    private void assertNothingWentWrong() throws Exception {
        assertEquals(new Counts(6, writeCount(6)), admin.counts(topic));
        load.stop();
        Set<Integer> stored = load.stored();
        assertAll(
            load::assertNoSendFailed,
            this::assertRoutesStayedStale,
            () -> Await.eventually(() -> consumers.assertAllReceived(stored)),
            consumers::assertNoInversion);
    }

    @SuppressWarnings("deprecation")
    private void assertRoutesStayedStale() {
        staleProducers.forEach((stale, writeQueues) -> {
            var route = stale.getDefaultMQProducerImpl().getTopicPublishInfoTable().get(topic);
            assertEquals(writeQueues, route.getMessageQueueList().size(),
                "queues in a stale producer's route");
        });
    }

    private int writeCount(int queues) {
        return isOrdered ? SLOTS : queues;
    }

    private static Status steady(int read, int active) {
        return new Status("steady", read, active, List.of());
    }
}
