package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.toMap;
import static kerolox.fixture.Admin.BROKER_NAME;
import static kerolox.fixture.Admin.CLUSTER;
import static kerolox.fixture.Admin.IS_KEROLOX;
import static kerolox.fixture.Admin.IS_VERSION_4;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.sorted;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.regex.Pattern;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import kerolox.fixture.MqAdmin;
import kerolox.fixture.MqAdmin.Printed;
import kerolox.fixture.Names;
import kerolox.fixture.OwnBroker;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.MQVersion;
import org.apache.rocketmq.common.UtilAll;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** The stock command-line tool, judged by the figures that it prints for a known load. */
class MqAdminTest extends BrokerTest {
    private static final long TIMEOUT_MILLIS = Await.DEADLINE.toMillis();
    private static final String THE_BROKER = CLUSTER + " " + BROKER_NAME;
    private static final String CLIENT_VERSION = MQVersion.getVersionDesc(MQVersion.CURRENT_VERSION);
    private static final Pattern TRACK = Pattern.compile("consumerGroup=([^,]+), trackType=(\\w+)");

    private final CompletableFuture<Void> unstuck = new CompletableFuture<>();
    private MqAdmin mqadmin;

    @BeforeEach
    void aimTheTool() {
        mqadmin = new MqAdmin(admin.stock().getNamesrvAddr());
    }

    @AfterEach
    void releaseListeners() {
        unstuck.complete(null);
    }

    @Test
    void clusterListAndBrokerStatusDescribeTheBroker() throws Exception {
        admin.putTopic(topic, 1);
        send(producer, queue(0), numbered("counted", 5));
        long stored = clients.puller().readAll(queue(0), 5).get(0).getStoreTimestamp();

        // Other tests use this broker too, so its totals have only a lower bound.
        Await.passes(() -> {
            List<Long> totals = totalsInAndOut();
            assertTrue(totals.get(0) >= 5 && totals.get(1) >= 5, "messages in and out: " + totals);
        });
        Printed status = mqadmin.run("brokerStatus -b %s", admin.brokerAddress());
        long earliest = Long.parseLong(status.row("earliestMessageTimeStamp :"));
        assertTrue(earliest > 0 && earliest <= stored, "earliest store time: " + earliest);
        double diskRatio = Double.parseDouble(status.row("commitLogDiskRatio :"));
        assertTrue(diskRatio > 0 && diskRatio <= 1, "disk ratio: " + diskRatio);

        // RocketMQ 5 renamed a figure that the 4.x tool reads, which then prints a stack trace.
        Printed list =
            IS_VERSION_4 && !IS_KEROLOX ? mqadmin.attempt("clusterList") : mqadmin.run("clusterList");
        List<String> columns = list.columns(THE_BROKER);
        assertEquals(List.of("0", admin.brokerAddress(), status.row("brokerVersionDesc :")),
            columns.subList(0, 3));
        assertFalse(list.row(THE_BROKER).contains("null"), "a figure is missing:\n" + list);
        if (!IS_VERSION_4) {
            assertEquals("true", columns.get(columns.size() - 1), "activated");
        }
    }

    @Test
    @OwnBroker
    void totalsCountEveryMessageInAndOut() throws Exception {
        admin.putTopic(topic, 3);
        for (int id = 0; id < 3; id++) {
            send(producer, queue(id), numbered("counted", 4));
        }
        Puller puller = clients.puller();
        puller.readAll(queue(0), 4);
        puller.readAll(queue(2), 4);

        Await.eventually(() -> assertEquals(List.of(12L, 8L), totalsInAndOut()));

        Printed status = mqadmin.run("brokerStatus -b %s", admin.brokerAddress());
        assertEquals("12", status.row("msgPutTotalTodayNow :"));
        assertEquals("8", status.row("msgGetTotalTodayNow :"));
    }

    @Test
    void topicCommandsFollowATopicFromCreationToDeletion() throws Exception {
        mqadmin.run("updateTopic -c %s -t %s -r 3 -w 3", CLUSTER, topic);
        send(producer, queue(0), numbered("first", 5));
        send(producer, queue(2), numbered("third", 2));
        Puller puller = clients.puller(group);
        String first = storeTime(puller.readAll(queue(0), 5).get(4));
        String third = storeTime(puller.readAll(queue(2), 2).get(1));
        commit(group, queue(0), 4);

        assertTrue(mqadmin.run("topicList").lines().contains(topic), "listed");
        assertEquals(List.of(group), mqadmin.run("topicList -c").rows(CLUSTER + " " + topic));
        assertRoute(3, 6);
        assertEquals(List.of("0 0 5 " + first, "1 0 0", "2 0 2 " + third),
            mqadmin.run("topicStatus -t %s", topic).rows(BROKER_NAME));

        mqadmin.run("updateTopic -b %s -t %s -r 3 -w 3 -p 4", admin.brokerAddress(), topic);
        assertRoute(3, 4);

        mqadmin.run("deleteTopic -c %s -t %s", CLUSTER, topic);
        assertFalse(admin.topics().contains(topic), "listed after its deletion");
        Printed noRoute = mqadmin.attempt("topicRoute -t %s", topic);
        assertTrue(noRoute.errors().contains("CODE: 17"), noRoute::toString);

        admin.putTopic(topic, 1);
        assertEquals(List.of("0 0 0"), mqadmin.run("topicStatus -t %s", topic).rows(BROKER_NAME));
        assertFalse(admin.groupsOf(topic).contains(group), "the old topic's offsets are still there");
        assertTrue(admin.committed(group, queue(0)) <= 0, "the old topic's offset is still there");
    }

    /** This is how an operator lets a broker drain before taking it away. */
    @Test
    void updateTopicTakesAwayTheWriteQueues() throws Exception {
        admin.putTopic(topic, 2);
        send(producer, queue(1), List.of("left"));

        mqadmin.run("updateTopic -b %s -t %s -r 2 -w 0", admin.brokerAddress(), topic);

        assertEquals(new Admin.Counts(2, 0), admin.counts(topic));
        clients.member(group).join(topic).awaitExactly(List.of("left"));
    }

    @Test
    void updateTopicMarksATopicAsOrdered() throws Exception {
        mqadmin.run("updateTopic -c %s -t %s -r 2 -w 2 -o true", CLUSTER, topic);

        assertEquals(new Admin.Counts(2, 2), admin.counts(topic));
        assertTrue(admin.stock().examineTopicConfig(admin.brokerAddress(), topic).isOrder(), "ordered");
        assertEquals(BROKER_NAME + ":2", admin.stock().getKVConfig("ORDER_TOPIC_CONFIG", topic));

        // Given one broker, the tool reads the entry before it writes it.
        mqadmin.run("updateTopic -b %s -t %s -r 4 -w 4 -o true", admin.brokerAddress(), topic);

        assertEquals(BROKER_NAME + ":4", admin.stock().getKVConfig("ORDER_TOPIC_CONFIG", topic));
    }

    @Test
    void consumerCommandsShowTheLagAndTheMembers() throws Exception {
        admin.putTopic(topic, 2);
        send(producer, queue(0), List.of("done-0", "done-1", "done-2", "stuck-3", "stuck-4"));
        MessageExt lastDone = clients.puller().readAll(queue(0), 5).get(2);
        Member member = stickingMember("*");
        awaitCommit(member, queue(0), 3);
        String clientId = member.consumer().buildMQClientId();
        String host = clientId.split("@")[0];
        String time = UtilAll.formatDate(new Date(lastDone.getStoreTimestamp()), "yyyy-MM-dd HH:mm:ss");
        // After the lag, the 5.x tool shows how much of it has been pulled.
        String lag = IS_VERSION_4 ? "2 " : "2 2 ";
        String noLag = IS_VERSION_4 ? "0 " : "0 0 ";
        String queues = topic + " " + BROKER_NAME;

        Await.value(List.of(0, 1), () -> member.queueIds(topic), "queues held");
        Printed progress = mqadmin.run("consumerProgress -g %s", group);
        assertEquals(List.of("0 5 3 " + lag + time, "1 0 0 " + noLag + "N/A"), progress.rows(queues));
        assertEquals("2", progress.row(IS_VERSION_4 ? "Diff Total:" : "Consume Diff Total:"));
        assertEquals(List.of("0 5 3 " + host + " " + lag + time, "1 0 0 " + host + " " + noLag + "N/A"),
            mqadmin.run("consumerProgress -g %s -s true", group).rows(queues));
        List<String> summary = mqadmin.run("consumerProgress").columns(group);
        assertEquals(List.of("1", CLIENT_VERSION, "PUSH", "CLUSTERING"), summary.subList(0, 4));
        assertEquals("2", summary.get(5), "lag");

        Printed connections = mqadmin.run("consumerConnection -g %s", group);
        String connection = connections.row(clientId);
        assertTrue(connection.matches("127\\.0\\.0\\.1:\\d+ JAVA " + CLIENT_VERSION), connection);
        assertEquals("*", connections.row(topic));
        assertEquals("CONSUME_PASSIVELY", connections.row("ConsumeType:"));
        assertEquals("CLUSTERING", connections.row("MessageModel:"));
        assertEquals("CONSUME_FROM_FIRST_OFFSET", connections.row("ConsumeFromWhere:"));

        unstuck.complete(null);
        awaitCommit(member, queue(0), 5);
        member.leave();
        send(producer, queue(1), numbered("unread", 4));
        Await.value(4L, () -> admin.stock().maxOffset(queue(1)), "max offset");

        summary = mqadmin.run("consumerProgress").columns(group);
        assertEquals(List.of("0", "OFFLINE"), summary.subList(0, 2));
        assertEquals("4", summary.get(summary.size() - 1), "lag");
        Printed offline = mqadmin.attempt("consumerConnection -g %s", group);
        assertTrue(offline.errors().contains("CODE: 206"), offline::toString);
    }

    @Test
    void updateSubGroupStopsAndResumesConsumption() throws Exception {
        admin.putTopic(topic, 1);
        send(producer, queue(0), List.of("held"));

        mqadmin.run("updateSubGroup -c %s -g %s -s false", CLUSTER, group);

        Member member = clients.member(group).join(topic);
        // Pulls that are allowed would end in a long poll, and never come to this many.
        Await.passes(() -> assertTrue(member.traffic().pulls() >= 8, "too few refused pulls"));
        assertEquals(List.of(), member.bodies());

        mqadmin.run("updateSubGroup -b %s -g %s -s true", admin.brokerAddress(), group);

        member.awaitExactly(List.of("held"));
    }

    @Test
    void deleteSubGroupRemovesOffsetsOnlyWhenAsked() throws Exception {
        String cleaned = Names.unique("cleaned");
        admin.putTopic(topic, 1);
        admin.putTopic("%RETRY%" + group, 1);
        send(producer, queue(0), numbered("read", 3));
        commit(group, queue(0), 2);
        commit(cleaned, queue(0), 3);
        assertTrue(groups().containsAll(Set.of(group, cleaned)), "both groups exist");

        mqadmin.run("deleteSubGroup -c %s -g %s", CLUSTER, group);
        mqadmin.run("deleteSubGroup -c %s -g %s -r true", CLUSTER, cleaned);

        assertFalse(admin.topics().contains("%RETRY%" + group), "the retry topic still exists");
        assertEquals(2, admin.committed(group, queue(0)));
        // RocketMQ 5 does not know the name that the 4.x tool gives to this option.
        if (IS_KEROLOX || !IS_VERSION_4) {
            assertEquals(Set.of(group), admin.groupsOf(topic), "groups with offsets");
            assertFalse(groups().contains(cleaned), "the group without offsets still exists");
        }
        // When it keeps the offsets, RocketMQ 5.5.0 looks the deleted group up, which creates it anew.
        if (IS_KEROLOX) {
            assertFalse(groups().contains(group), "the group with offsets still exists");
        }
    }

    /** One test for both, since a client may pause for 10 s when its offset is reset. */
    @Test
    void resetOffsetByTimeRewindsOnlineAndOfflineGroups() throws Exception {
        String offline = Names.unique("offline");
        List<String> early = List.of("early-0", "early-1", "early-2");
        List<String> late = List.of("late-0", "late-1", "late-2");
        admin.putTopic(topic, 2);
        send(producer, queue(0), early.subList(0, 2));
        send(producer, queue(1), early.subList(2, 3));
        long between = System.currentTimeMillis() + 1;
        Await.clockPast(between);
        send(producer, queue(0), late.subList(0, 1));
        send(producer, queue(1), late.subList(1, 3));
        Member online = clients.member(group).join(topic);
        online.awaitExactly(sorted(early, late));
        for (MessageQueue queue : List.of(queue(0), queue(1))) {
            awaitCommit(online, queue, 3);
            commit(offline, queue, 3);
        }

        assertEquals(Map.of("0", "2", "1", "1"), reset(group, between));
        assertEquals(Map.of("0", "2", "1", "1"), reset(offline, between));

        assertEquals(2, admin.committed(offline, queue(0)));
        assertEquals(1, admin.committed(offline, queue(1)));
        // RocketMQ tells a consumer of the reset only when its long poll ends.
        send(producer, queue(0), List.of("wake"));
        send(producer, queue(1), List.of("wake"));
        clients.member(offline).join(topic).awaitExactly(sorted(late, List.of("wake", "wake")));
        Await.value(sorted(early, late, late),
            () -> sorted(online.bodies().stream().filter(body -> !body.equals("wake")).toList()),
            "bodies received by the online group");
    }

    @Test
    void queriesFindAMessageAndSayWhoConsumedIt() throws Exception {
        String offline = Names.unique("offline");
        admin.putTopic(topic, 2);
        // At the end of the queue, the group would pass this one only after a whole long poll.
        SendResult skipped = sendKeyed(queue(1), "other", "order-2", "skipped");
        SendResult done = sendKeyed(queue(1), "wanted", "order-1", "done");
        awaitCommit(stickingMember("wanted"), queue(1), 2);
        SendResult stuck = sendKeyed(queue(1), "wanted", "order-1", "stuck");
        commit(offline, queue(1), 1);
        // The tool finds a group's broker by the route of its retry topic.
        admin.putTopic("%RETRY%" + offline, 1);
        Await.passes(() -> assertEquals(2,
            admin.stock().queryMessage(topic, "order-1", 64, 0, Long.MAX_VALUE).getMessageList().size()));

        Printed byId = queryById(done);
        assertShows(byId, done, "wanted", "order-1", "done");
        assertEquals(done.getOffsetMsgId(), byId.row("OffsetID:"));
        assertEquals(Map.of(group, "CONSUMED", offline, "NOT_ONLINE"), tracks(byId));

        Printed byUniqueKey = mqadmin.run("queryMsgByUniqueKey -t %s -i %s", topic, skipped.getMsgId());
        assertShows(byUniqueKey, skipped, "other", "order-2", "skipped");
        assertEquals("CONSUMED_BUT_FILTERED", tracks(byUniqueKey).get(group));

        Printed byOffset = mqadmin.run("queryMsgByOffset -t %s -b %s -i 1 -o 2", topic, BROKER_NAME);
        assertShows(byOffset, stuck, "wanted", "order-1", "stuck");
        assertEquals(stuck.getOffsetMsgId(), byOffset.row("OffsetID:"));
        assertEquals("NOT_CONSUME_YET", tracks(byOffset).get(group));

        Printed byKey = mqadmin.run("queryMsgByKey -t %s -k order-1", topic);
        assertEquals(List.of("1", "1"), byKey.columns(done.getMsgId()).subList(0, 2));
        assertEquals(List.of("1", "2"), byKey.columns(stuck.getMsgId()).subList(0, 2));
        assertEquals(List.of(), byKey.rows(skipped.getMsgId()));
    }

    @Test
    void printMsgSelectsByTagAndTime() throws Exception {
        admin.putTopic(topic, 2);
        sendKeyed(queue(0), "red", "key", "early-red");
        sendKeyed(queue(1), "blue", "key", "early-blue");
        long between = System.currentTimeMillis() + 1;
        Await.clockPast(between);
        sendKeyed(queue(0), "blue", "key", "late-blue");
        Await.value(2L, () -> admin.stock().maxOffset(queue(0)), "max offset");

        assertEquals(List.of("early-blue", "early-red", "late-blue"), printedBodies("-s *"));
        assertEquals(List.of("early-blue", "late-blue"), printedBodies("-s blue"));
        assertEquals(List.of("late-blue"), printedBodies("-b " + between));
    }

    /** Yesterday's and today's figures together, so that midnight may pass during a test. */
    private List<Long> totalsInAndOut() throws Exception {
        Printed totals = mqadmin.run("clusterList -m");
        List<Long> row = totals.columns(THE_BROKER).stream().map(Long::valueOf).toList();
        return List.of(row.get(0) + row.get(2), row.get(1) + row.get(3));
    }

    private void assertRoute(int queues, int permission) throws Exception {
        JSONObject route = JSON.parseObject(mqadmin.run("topicRoute -t %s", topic).toString());
        JSONObject broker = route.getJSONArray("brokerDatas").getJSONObject(0);
        JSONObject counts = route.getJSONArray("queueDatas").getJSONObject(0);
        var addresses = broker.getJSONObject("brokerAddrs").values();
        assertEquals(List.of(admin.brokerAddress()), List.copyOf(addresses));
        assertEquals(queues, counts.getIntValue("readQueueNums"));
        assertEquals(queues, counts.getIntValue("writeQueueNums"));
        assertEquals(permission, counts.getIntValue("perm"));
    }

    /** A member whose listener does not return from a body that begins with "stuck". */
    private Member stickingMember(String tags) throws Exception {
        return clients.member(group).handingTo(message -> {
            if (body(message).startsWith("stuck")) {
                unstuck.join();
            }
        }).join(topic, tags);
    }

    private void awaitCommit(Member member, MessageQueue queue, long offset) throws Exception {
        Await.passes(() -> {
            member.commit(queue);
            assertEquals(offset, admin.committed(group, queue), "committed offset");
        });
    }

    /** Makes a group that has an offset and no members. */
    private void commit(String name, MessageQueue queue, long offset) throws Exception {
        if (!groups().contains(name)) {
            mqadmin.run("updateSubGroup -c %s -g %s", CLUSTER, name);
        }
        admin.stock().updateConsumeOffset(admin.brokerAddress(), name, queue, offset);
    }

    private Set<String> groups() throws Exception {
        var all = admin.stock().getAllSubscriptionGroup(admin.brokerAddress(), TIMEOUT_MILLIS);
        return all.getSubscriptionGroupTable().keySet();
    }

    /** Returns the new offset that the tool prints for each queue id. */
    private Map<String, String> reset(String name, long time) throws Exception {
        Printed printed = mqadmin.run("resetOffsetByTime -t %s -g %s -s %d", topic, name, time);
        return printed.rows(BROKER_NAME).stream()
            .map(row -> row.split(" "))
            .collect(toMap(columns -> columns[0], columns -> columns[columns.length - 1]));
    }

    private SendResult sendKeyed(MessageQueue queue, String tag, String key, String body) throws Exception {
        return acknowledged(producer.send(new Message(topic, tag, key, body.getBytes(UTF_8)), queue));
    }

    private Printed queryById(SendResult sent) throws Exception {
        String topicOption = IS_VERSION_4 ? "" : " -t " + topic;
        return mqadmin.run("queryMsgById -i %s%s", sent.getOffsetMsgId(), topicOption);
    }

    private void assertShows(Printed printed, SendResult sent, String tag, String key, String body)
        throws Exception {
        Path bodyFile = Path.of(printed.row("Message Body Path:"));
        String saved = Files.readString(bodyFile);
        Files.delete(bodyFile);
        assertEquals(body, saved);
        assertEquals(topic, printed.row("Topic:"));
        assertEquals("[" + tag + "]", printed.row("Tags:"));
        assertEquals("[" + key + "]", printed.row("Keys:"));
        assertEquals(sent.getMessageQueue().getQueueId(), Integer.parseInt(printed.row("Queue ID:")));
        assertEquals(sent.getQueueOffset(), Long.parseLong(printed.row("Queue Offset:")));
        assertEquals(admin.brokerAddress(), printed.row("Store Host:"));
    }

    /** What the tool says that each group has done with the message. */
    private static Map<String, String> tracks(Printed printed) {
        return TRACK.matcher(printed.toString()).results()
            .collect(toMap(track -> track.group(1), track -> track.group(2)));
    }

    private List<String> printedBodies(String options) throws Exception {
        List<String> rows = mqadmin.run("printMsg -t %s %s", topic, options).rows("MSGID:");
        return sorted(rows.stream().map(row -> row.split(" BODY: ")[1]).toList());
    }

    private static String storeTime(MessageExt message) {
        return UtilAll.timeMillisToHumanString2(message.getStoreTimestamp());
    }
}
