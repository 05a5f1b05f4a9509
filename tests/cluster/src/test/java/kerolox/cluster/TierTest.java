package kerolox.cluster;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.Clients;
import kerolox.fixture.Command;
import kerolox.fixture.Kerolox;
import kerolox.fixture.Ports;
import kerolox.fixture.ServerProcess;
import kerolox.fixture.cluster.BrokerGroup;
import kerolox.fixture.cluster.Node;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** A broker group whose history is on a real S3 server. It sends twenty times its local limit. */
class TierTest {
    private static final long MIB = 1 << 20;
    private static final long TOTAL_BYTES = Long.getLong("tier.mib", 320) * MIB;
    private static final long LOCAL_BYTES = TOTAL_BYTES / 20;
    /** Spares, checkpoints and what is not uploaded yet lie beside the local limit. */
    private static final long SLACK_BYTES = 8 * 16 * MIB;
    private static final Duration PATIENCE = Await.DEADLINE.plusSeconds(TOTAL_BYTES / (10 * MIB));
    private static final String URL = "s3://tier/some/prefix";

    private ServerProcess s3;
    private ServerProcess restored;
    private Command credentials;
    private Command flags;
    private BrokerGroup group;
    private Clients clients;

    @BeforeEach
    void start() throws Exception {
        s3 = new ServerProcess("s3");
        restored = new ServerProcess("restored");
        Command serve = Command.of(Command.source("tests/s3/serve") + "", s3.dataDirectory() + "");
        for (int i = 0; i < 8; i++) {
            serve = serve.with("" + Ports.free());
        }
        s3.start(serve, "s3 ready");
        credentials = Command.of("env", "AWS_ENDPOINT_URL=http://127.0.0.1:" + serve.words().get(2),
                "AWS_ACCESS_KEY_ID=tester", "AWS_SECRET_ACCESS_KEY=tester-secret", "NO_PROXY=*");
        flags = Command.of("--tier-url", URL, "--local-retention-size", LOCAL_BYTES + "B",
                "--tier-interval", "2s");
        group = BrokerGroup.onLoopback("tier", credentials, flags);
        clients = new Clients(group.namesrv());
        group.start();
        group.createTopic(Firehose.TOPIC, Firehose.QUEUES);
    }

    @AfterEach
    void stop() {
        clients.close();
        group.close();
        restored.close();
        s3.close();
    }

    @Test
    void historyOutlivesKillsAnOutageAndTheWholeGroup() throws Exception {
        var firehose = new Firehose(clients, TOTAL_BYTES);
        await(() -> firehose.assertHasSent(0.15));
        killAndRestart(group.others(group.awaitInSync()).get(0));
        await(() -> firehose.assertHasSent(0.3));
        killAndRestart(group.awaitInSync());

        await(() -> firehose.assertHasSent(0.5));
        s3.signal("STOP");
        await(() -> firehose.assertHasSent(0.6));
        Await.passes(() -> assertTrue(status().contains("tier_u"), "the outage is not reported"));
        killAndRestart(group.awaitInSync());
        s3.signal("CONT");

        await(() -> firehose.assertHasSent(0.85));
        Node emptied = group.others(group.awaitInSync()).get(1);
        emptied.server().kill();
        Command.of("rm", "-r", emptied.server().dataDirectory() + "").run();
        group.start(emptied);
        await(() -> firehose.assertHasSent(1));
        await(group::awaitInSync);
        for (Node node : group.nodes()) {
            await(() -> assertTrue(logBytes(node) <= LOCAL_BYTES + SLACK_BYTES, node + " keeps too much"));
        }

        firehose.assertIsReadInOrder(clients, "newcomers", PATIENCE);
        assertRestores(firehose);
    }

    private void assertRestores(Firehose firehose) throws Exception {
        Command restore = credentials.with(Command.kerolox("log", "restore", "--from", URL,
                "--data-dir", restored.dataDirectory() + ""));
        String lastMessage = "\"newest_store_ms\":" + firehose.newestStoreMillis();
        await(() -> assertTrue(restore.with("--dry-run", "--json").run().contains(lastMessage), "no backup"));
        clients.close();
        group.close();
        System.out.print(restore.run());

        String namesrv = Ports.loopback();
        restored.start(credentials.with(Kerolox.serve(restored, Ports.loopback(), namesrv)).with(flags),
                Kerolox.READY);
        clients = new Clients(namesrv);
        firehose.assertIsReadInOrder(clients, "heirs", PATIENCE);
        assertEquals(List.of(), restored.log().stream().filter(it -> it.contains("tier_read")).toList());
    }

    private void killAndRestart(Node node) throws Exception {
        node.server().kill();
        group.start(node);
        await(group::awaitInSync);
    }

    private String status() throws Exception {
        return Command.kerolox("cluster", "status", "--json", "--namesrv", group.namesrv()).run();
    }

    private static long logBytes(Node node) throws IOException {
        try (var files = Files.list(node.server().dataDirectory())) {
            return files.map(Path::toFile).filter(it -> it.getName().endsWith(".log"))
                    .mapToLong(it -> it.length()).sum();
        }
    }

    private static void await(Await.Action check) {
        Await.passes(PATIENCE, Duration.ofMillis(100), check);
    }
}
