package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.with;
import static org.junit.jupiter.api.Assertions.assertAll;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import java.util.regex.Pattern;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import kerolox.fixture.Puller;
import kerolox.fixture.Traffic;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.Test;

class SqlFilterTest extends BrokerTest {
    private static final int BAD_SUBSCRIPTION = 23;

    /** The properties of each sample message, by its one-letter body. */
    private static final Map<String, Map<String, String>> SAMPLES = new TreeMap<>(Map.of(
        "a", Map.of("TAGS", "red", "n", "1", "price", "1.5", "region", "eu-west", "urgent", "true"),
        "b", Map.of("TAGS", "green", "n", "5", "price", "10", "region", "us-east", "urgent", "false"),
        "c", Map.of("TAGS", "red", "n", "10", "region", "eu-north", "note", "it's"),
        "d", Map.of("n", "-3", "price", "2.25", "big", "5000000000"),
        "e", Map.of("TAGS", "blue", "n", "many", "region", "ap-west")));

    /** One row for each part of the language. A lite pull consumer has threads for 20 at most. */
    private static final List<Row> BASICS = List.of(
        new Row("n > 1", "bc"),
        new Row("n BETWEEN 1 AND 5", "ab"),
        new Row("price < 2.5", "ad"),
        new Row("urgent = TRUE", "a"),
        new Row("TAGS = 'red'", "ac"),
        new Row("region IN ('us-east', 'ap-west')", "be"),
        new Row("region CONTAINS 'west'", "ae"),
        new Row("price IS NULL", "ce"),
        new Row("NOT (TAGS = 'red')", "be"),
        new Row("TAGS = 'green' OR TAGS = 'red' AND n >= 10", "bc"));

    private static final List<Row> DETAILS = List.of(
        new Row("n = 5", "b"),
        new Row("n <> 5", "acd"),
        new Row("n <= -3", "d"),
        new Row("5 < n", "c"),
        new Row("n NOT BETWEEN 1 AND 5", "cd"),
        new Row("n = '5'", "b"),
        new Row("price = 10.0", "b"),
        new Row("big > 4000000000L", "d"),
        new Row("urgent = FALSE", "b"),
        new Row("note = 'it''s'", "c"),
        new Row("TAGS = 'RED'", ""),
        new Row("TAGS IS NULL", "d"),
        new Row("price is not null and TAGS in ('red')", "a"),
        new Row("region NOT IN ('us-east', 'ap-west')", "ac"),
        new Row("region STARTSWITH 'eu'", "ac"),
        new Row("region ENDSWITH 'east'", "b"),
        new Row("region NOT CONTAINS 'west'", "bc"),
        new Row("region NOT STARTSWITH 'eu'", "be"),
        new Row("region NOT ENDSWITH 'east'", "ace"),
        new Row("(TAGS = 'green' OR TAGS = 'red') AND n >= 10", "c"),
        new Row("n /* a comment */ = 1", "a"),
        // A missing property makes a comparison neither true nor false.
        new Row("absent = 'x'", ""),
        new Row("absent <> 'x'", ""),
        new Row("NOT (absent > 1)", ""),
        new Row("absent > 1 OR TAGS = 'blue'", "e"),
        // So does a property that is not a number.
        new Row("NOT (n > 1)", "ad"));

    /** An expression, and the bodies of the samples that it selects. */
    private record Row(String expression, String matches) {
    }

    /** Each row gets a topic, since a group has one subscription for each. */
    @Test
    void pushAndLitePullConsumersGetOnlyMatches() throws Exception {
        Member member = clients.member(group);
        DefaultLitePullConsumer litePuller = clients.litePullConsumer(Names.unique("lite"), new Traffic());
        var rows = new HashMap<String, Row>();
        for (Row row : BASICS) {
            String rowTopic = Names.unique(topic);
            rows.put(rowTopic, row);
            admin.putTopic(rowTopic, 1);
            member.consumer().subscribe(rowTopic, MessageSelector.bySql(row.expression()));
            litePuller.subscribe(rowTopic, MessageSelector.bySql(row.expression()));
        }
        member.consumer().start();
        litePuller.start();

        // The second round meets held pulls, and comes after whatever the first let through wrongly.
        var polled = new ArrayList<MessageExt>();
        for (int round = 1; round <= 2; round++) {
            for (String rowTopic : rows.keySet()) {
                sendSamples(rowTopic);
            }
            int copies = round;
            Await.passes(() -> assertMatches(rows, copies, member.received()));
            Await.passes(() -> {
                polled.addAll(litePuller.poll(100));
                assertMatches(rows, copies, polled);
            });
        }
    }

    @Test
    void pullsFollowTheDetailsOfTheLanguage() throws Exception {
        admin.putTopic(topic, 1);
        sendSamples(topic);
        Puller puller = clients.puller();
        puller.awaitEnd(queue(0), SAMPLES.size());
        // The client refuses SQL92 until the answer to a heartbeat has told it the broker's version.
        Await.passes(() -> puller.pullBySql(queue(0), "n = 1"));

        assertAll(DETAILS.stream().map(row -> () -> {
            PullResult result = puller.pullBySql(queue(0), row.expression());
            List<MessageExt> found = Objects.requireNonNullElse(result.getMsgFoundList(), List.of());
            assertEquals(row.matches(), String.join("", bodies(found)), row.expression());
            assertEquals(SAMPLES.size(), result.getNextBeginOffset(), row.expression());
        }));
    }

    @Test
    void syntaxErrorFailsTheStart() throws Exception {
        admin.putTopic(topic, 1);

        for (String expression : List.of("n >", "n != 1", "region > 'eu'")) {
            assertEquals(BAD_SUBSCRIPTION, failedStart(expression).getResponseCode(), expression);
        }
    }

    @Test
    @KeroloxOnly
    void syntaxErrorSaysWhereItIs() throws Exception {
        admin.putTopic(topic, 1);

        String complaint = failedStart("n > 1 AND AND n < 5").getErrorMessage();

        assertTrue(Pattern.compile("position \\d+").matcher(complaint).find(), complaint);
    }

    private void sendSamples(String target) throws Exception {
        var batch = new ArrayList<Message>();
        SAMPLES.forEach((body, properties) -> {
            Message sample = message(target, body);
            properties.forEach((name, value) -> with(sample, name, value));
            batch.add(sample);
        });
        acknowledged(producer.send(batch));
    }

    private MQClientException failedStart(String expression) throws Exception {
        DefaultMQPushConsumer consumer = clients.member(Names.unique("group")).consumer();
        consumer.subscribe(topic, MessageSelector.bySql(expression));
        return assertThrows(MQClientException.class, consumer::start, expression);
    }

    private static void assertMatches(Map<String, Row> rows, int copies, List<MessageExt> received) {
        rows.forEach((rowTopic, row) -> {
            List<String> expected = List.of(row.matches().repeat(copies).split(""));
            var actual = received.stream().filter(message -> message.getTopic().equals(rowTopic)).toList();
            assertEquals(sorted(expected), sorted(bodies(actual)), row.expression());
        });
    }
}
