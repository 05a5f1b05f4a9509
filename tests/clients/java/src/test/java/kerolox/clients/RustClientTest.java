package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.sorted;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Kerolox's own client, in the programs of examples/, side by side with the Java client. */
@EnabledIfEnvironmentVariable(named = "KEROLOX_EXAMPLES", matches = ".+")
class RustClientTest extends BrokerTest {
    /** Two members get unequal shares, and a sign that is mishandled in a hash shows. */
    private static final int QUEUES = 5;
    private static final String TAG = "wanted";

    private Path output;
    private Process rust;

    @BeforeEach
    void createTopic(@TempDir Path directory) throws Exception {
        output = directory.resolve("output");
        admin.putTopic(topic, QUEUES);
        Await.value(new Admin.Counts(QUEUES, QUEUES), () -> admin.counts(topic), "route");
    }

    @AfterEach
    void endRust() {
        if (rust != null) {
            rust.destroyForcibly();
        }
    }

    @Test
    void aKeyGetsTheQueueThatTheHashSelectorPicks() throws Exception {
        List<Object> keys = new ArrayList<>(numbered("order", 20));
        keys.addAll(List.of("polygenelubricants", "a key whose hash overflows", 7L, -7L, Long.MIN_VALUE));
        keys.addAll(List.of(1_234_567_890_123L, -1_234_567_890_123L));

        launch("produce", keys.stream().map(Object::toString));
        awaitSuccess();

        var queues = producer.fetchPublishMessageQueues(topic);
        var selector = new SelectMessageQueueByHash();
        List<Integer> picked = keys.stream()
            .map(key -> selector.select(queues, null, key).getQueueId())
            .toList();
        assertEquals(picked, printed().stream().map(line -> Integer.valueOf(line.split(" ")[1])).toList());
        clients.member(group).join(topic).awaitExactly(keys.stream().map(Object::toString).toList());
    }

    @ParameterizedTest(name = "orderly: {0}")
    @ValueSource(booleans = {false, true})
    void aGroupIsSharedAndTakenBack(boolean isOrderly) throws Exception {
        Member java = (isOrderly ? clients.member(group).orderly() : clients.member(group)).join(topic, TAG);
        List<Integer> all = IntStream.range(0, QUEUES).boxed().toList();
        Await.value(all, () -> java.queueIds(topic), "queues of a lone member");

        launch("consume", isOrderly ? Stream.of(group, TAG, "--orderly") : Stream.of(group, TAG));
        Await.value(2, () -> admin.memberIds(group, topic).size(), "members");
        boolean isJavaFirst = admin.memberIds(group, topic).get(0).equals(java.consumer().buildMQClientId());
        List<Integer> javaQueues = isJavaFirst ? all.subList(0, 3) : all.subList(3, QUEUES);
        Await.value(javaQueues, () -> java.queueIds(topic), "queues of the Java member");

        List<String> shared = send("shared");
        List<String> javaShare = shared.stream().filter(it -> javaQueues.contains(queueOf(it))).toList();
        List<String> rustShare = shared.stream().filter(it -> !javaShare.contains(it)).toList();
        java.awaitExactly(javaShare);
        // Sorting by queue alone keeps the order of delivery within each.
        Await.value(rustShare, () -> rustBodies().sorted(this::byQueue).toList(), "bodies at Rust");

        rust.getOutputStream().close();
        awaitSuccess();
        List<String> alone = send("alone");
        java.awaitExactly(sorted(javaShare, alone));
    }

    @Test
    void leasesAreAcknowledged() throws Exception {
        acknowledged(producer.send(new Message(topic, "slow", "extended".getBytes(UTF_8))));
        acknowledged(producer.send(message(topic, "plain")));
        assertEquals(List.of("extended", "plain"), sorted(run("lease", group, "2")));

        acknowledged(producer.send(message(topic, "later")));
        assertEquals(List.of("later"), run("lease", group, "1"));
    }

    @Test
    void aBroadcastMemberGoesOnWhereItStopped() throws Exception {
        Member java = clients.member(group).broadcasting().join(topic);
        for (String body : List.of("first", "second")) {
            acknowledged(producer.send(message(topic, body), queue(0)));
        }

        String directory = output.resolveSibling("offsets").toString();
        assertEquals(List.of("first"), run("broadcast", group, directory, "1"));
        assertEquals(List.of("second"), run("broadcast", group, directory, "1"));
        java.awaitExactly(List.of("first", "second"));
    }

    @Test
    void javaAnswersARequest() throws Exception {
        var requests = new LinkedBlockingQueue<MessageExt>();
        clients.member(group).handingTo(requests::add).join(topic);
        launch("request", Stream.of("hello"));

        // A body this long is compressed.
        String answer = "long".repeat(2000);
        MessageExt request = requests.poll(Await.DEADLINE.toSeconds(), TimeUnit.SECONDS);
        assertEquals("hello", body(request));
        acknowledged(producer.send(MessageUtil.createReplyMessage(request, answer.getBytes(UTF_8))));
        awaitSuccess();
        assertEquals(List.of(answer), printed());
    }

    @Test
    void javaGetsAReply() throws Exception {
        launch("reply", Stream.of(group, "1"));
        Message reply = clients.producer().request(message(topic, "hello"), Await.DEADLINE.toMillis());
        assertEquals("HELLO", body(reply));
        awaitSuccess();
        assertEquals(List.of(), printed());
    }

    @Test
    void aTimerIsRecalledByAnotherProcess() throws Exception {
        String handle = run("recall", "3600", "reminder").get(0);
        start("recall", Stream.of(handle));
        awaitSuccess();
    }

    @Test
    void javaInflatesEveryFormat() throws Exception {
        var bodies = new ArrayList<String>();
        Path file = output.resolveSibling("body");
        for (String format : List.of("zlib", "lz4", "zstd")) {
            // It spans several of each format's blocks.
            bodies.add(String.join(" ", numbered(format, 30_000)));
            Files.writeString(file, bodies.get(bodies.size() - 1));
            run("compress", format, file.toString());
        }

        Member java = clients.member(group).join(topic);
        java.awaitExactly(bodies);
        assertTrue(java.received().stream().allMatch(it -> it.getStoreSize() < it.getBody().length));
    }

    /** Gives each queue three wanted messages, one large enough to be compressed, among unwanted ones. */
    private List<String> send(String prefix) throws Exception {
        var bodies = new ArrayList<String>();
        for (int id = 0; id < QUEUES; id++) {
            for (String step : List.of("first", "long".repeat(2000), "last")) {
                String body = id + "-" + prefix + "-" + step;
                acknowledged(producer.send(message(topic, "unwanted"), queue(id)));
                acknowledged(producer.send(new Message(topic, TAG, body.getBytes(UTF_8)), queue(id)));
                bodies.add(body);
            }
        }
        return bodies;
    }

    private static int queueOf(String body) {
        return body.charAt(0) - '0';
    }

    private int byQueue(String one, String other) {
        return queueOf(one) - queueOf(other);
    }

    /** Runs an example on the topic to its end, and returns what it printed. */
    private List<String> run(String example, String... arguments) throws Exception {
        launch(example, Stream.of(arguments));
        awaitSuccess();
        return printed();
    }

    private void launch(String example, Stream<String> arguments) throws Exception {
        start(example, Stream.concat(Stream.of(topic), arguments));
    }

    private void start(String example, Stream<String> arguments) throws Exception {
        String program = Path.of(System.getenv("KEROLOX_EXAMPLES"), example).toString();
        var command = Stream.concat(Stream.of(program, producer.getNamesrvAddr()), arguments);
        rust = new ProcessBuilder(command.toList()).redirectErrorStream(true).redirectOutput(output.toFile())
            .start();
    }

    private void awaitSuccess() throws Exception {
        assertTrue(rust.waitFor(Await.DEADLINE.toSeconds(), TimeUnit.SECONDS), "the example did not end");
        assertEquals(0, rust.exitValue(), String.join("\n", printed()));
    }

    private List<String> printed() throws Exception {
        return Files.readAllLines(output);
    }

    private Stream<String> rustBodies() throws Exception {
        return printed().stream().map(line -> line.split(" ", 2)[1]);
    }
}
