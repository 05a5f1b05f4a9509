package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static kerolox.fixture.Admin.BROKER_NAME;
import static kerolox.fixture.Admin.CLUSTER;
import static kerolox.fixture.Admin.IS_KEROLOX;
import static kerolox.fixture.Admin.IS_VERSION_4;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import java.math.BigDecimal;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.stream.Stream;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.MQVersion;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.remoting.protocol.LanguageCode;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** The requests behind the stock dashboard's pages, apart from those that {@link MqAdminTest} makes. */
class DashboardTest extends BrokerTest {
    private static final int ALL_GROUPS = 201;
    private static final int TOPIC_CONFIG = 351;
    private static final int SYSTEM_ERROR = 1;
    private static final int TOPIC_NOT_EXIST = 17;
    private static final long TIMEOUT_MILLIS = Await.DEADLINE.toMillis();

    private DefaultMQAdminExt stock;
    private String broker;

    @BeforeEach
    void findTheBroker() throws Exception {
        stock = admin.stock();
        broker = admin.brokerAddress();
    }

    @Test
    void topicPageShowsEachTopicsSettingsAndKind() throws Exception {
        assertEquals(TOPIC_NOT_EXIST, ask(TOPIC_CONFIG, Map.of("topic", topic)).getCode());
        // Only the 5.x class has attributes, so their setter cannot be named.
        TopicConfig wanted = JSON.parseObject("{'attributes':{'+message.type':'FIFO'}}", TopicConfig.class);
        wanted.setTopicName(topic);
        wanted.setReadQueueNums(3);
        wanted.setWriteQueueNums(3);
        wanted.setPerm(4);

        stock.createAndUpdateTopicConfig(broker, wanted);

        TopicConfig listed = stock.getAllTopicConfig(broker, TIMEOUT_MILLIS).getTopicConfigTable().get(topic);
        JSONObject single = body(ask(TOPIC_CONFIG, Map.of("topic", topic)));
        for (JSONObject config : List.of(JSON.parseObject(JSON.toJSONString(listed)), single)) {
            assertEquals(topic, config.getString("topicName"));
            assertEquals(3, config.getIntValue("readQueueNums"));
            assertEquals(3, config.getIntValue("writeQueueNums"));
            assertEquals(4, config.getIntValue("perm"));
            if (!IS_VERSION_4) {
                assertEquals(Map.of("message.type", "FIFO"), config.getJSONObject("attributes"));
            }
        }
        // The name server gives the first two, and the address of a broker that gives the rest.
        Set<String> system = admin.api().getSystemTopicList(TIMEOUT_MILLIS).getTopicList();
        assertTrue(system.containsAll(Set.of(CLUSTER, BROKER_NAME, "TBW102")), system::toString);
        assertFalse(system.contains(topic), "a user's topic counts as a system topic");
    }

    @Test
    void clusterAndProducerPagesShowTheBrokerAndItsProducers() throws Exception {
        admin.putTopic(topic, 1);
        send(producer, queue(0), List.of("hello"));

        Properties settings = stock.getBrokerConfig(broker);
        assertEquals(BROKER_NAME, settings.getProperty("brokerName"));
        assertEquals(CLUSTER, settings.getProperty("brokerClusterName"));

        // A producer is known only from its first heartbeat on.
        Await.passes(() -> {
            var all = stock.examineProducerConnectionInfo(producer.getProducerGroup(), topic);
            assertEquals(1, all.getConnectionSet().size(), "connections");
            var connection = all.getConnectionSet().iterator().next();
            assertEquals(producer.buildMQClientId(), connection.getClientId());
            assertTrue(connection.getClientAddr().matches("127\\.0\\.0\\.1:\\d+"), connection::getClientAddr);
            assertEquals(LanguageCode.JAVA, connection.getLanguage());
            assertEquals(MQVersion.CURRENT_VERSION, connection.getVersion());
        });
        var refusal = assertThrows(MQBrokerException.class,
            () -> stock.examineProducerConnectionInfo(Names.unique("nobody"), topic));
        assertEquals(SYSTEM_ERROR, refusal.getResponseCode());
    }

    @Test
    void consumerPageListsAndEditsAGroupThatAHeartbeatMade() throws Exception {
        admin.putTopic(topic, 2);
        send(producer, queue(1), numbered("read", 3));
        Member member = clients.member(group).join(topic);
        Await.passes(() -> {
            member.commit(queue(1));
            var offsets = stock.examineConsumeStats(group, topic).getOffsetTable();
            assertEquals(Set.of(queue(0), queue(1)), offsets.keySet());
            assertEquals(3, offsets.get(queue(1)).getBrokerOffset());
            assertEquals(3, offsets.get(queue(1)).getConsumerOffset());
        });
        assertEquals(Set.of(group), admin.groupsOf(topic));

        var all = stock.getAllSubscriptionGroup(broker, TIMEOUT_MILLIS);
        var config = all.getSubscriptionGroupTable().get(group);
        assertEquals(group, config.getGroupName());
        assertTrue(config.isConsumeEnable(), "may consume");
        assertEquals(16, config.getRetryMaxTimes());

        config.setRetryMaxTimes(5);
        config.setConsumeBroadcastEnable(false);
        stock.createAndUpdateSubscriptionGroupConfig(broker, config);

        JSONObject table = body(ask(ALL_GROUPS, Map.of())).getJSONObject("subscriptionGroupTable");
        assertEquals(5, table.getJSONObject(group).getInteger("retryMaxTimes"));
        assertEquals(false, table.getJSONObject(group).getBoolean("consumeBroadcastEnable"));
    }

    @Test
    void brokerRelaysRequestsToTheChosenMember() throws Exception {
        admin.putTopic(topic, 2);
        Member chosen = clients.member(group).join(topic);
        Member other = clients.member(group).join(topic);
        chosen.awaitEvenSplit(other, topic, 2);
        String clientId = chosen.consumer().buildMQClientId();

        var info = stock.getConsumerRunningInfo(group, clientId, true);

        assertEquals(List.of(queue(chosen.queueIds(topic).get(0))),
            info.getMqTable().keySet().stream().filter(queue -> queue.getTopic().equals(topic)).toList());
        assertEquals("CONSUME_PASSIVELY", info.getProperties().getProperty("PROP_CONSUME_TYPE"));
        assertTrue(info.getJstack().contains("RebalanceService"), "the stacks of its threads");

        // The group does not subscribe to this topic, so only the relay can deliver its message.
        String elsewhere = Names.unique("elsewhere");
        admin.putTopic(elsewhere, 1);
        var queue = producer.fetchPublishMessageQueues(elsewhere).get(0);
        String id = send(producer, queue, List.of("before", "direct", "after")).get(1).getOffsetMsgId();

        var result = stock.consumeMessageDirectly(group, clientId, elsewhere, id);

        assertEquals("CR_SUCCESS", result.getConsumeResult().name());
        assertEquals(List.of("direct"), chosen.bodies());
        assertEquals(List.of(), other.bodies());

        chosen.leave();
        var noInfo = assertThrows(MQClientException.class,
            () -> stock.getConsumerRunningInfo(group, clientId, false));
        assertEquals(SYSTEM_ERROR, noInfo.getResponseCode());
        var noDelivery = assertThrows(MQClientException.class,
            () -> stock.consumeMessageDirectly(group, clientId, elsewhere, id));
        assertEquals(SYSTEM_ERROR, noDelivery.getResponseCode());
    }

    @Test
    void chartsCountWhatATopicTookAndAGroupRead() throws Exception {
        admin.putTopic(topic, 3);
        for (int id = 0; id < 3; id++) {
            send(producer, queue(id), numbered("counted", 4));
        }
        Puller puller = clients.puller(group);
        puller.readAll(queue(0), 4);
        puller.readAll(queue(2), 4);

        Await.passes(() -> {
            String rates = stock.fetchBrokerRuntimeStats(broker).getTable().get("getTotalTps");
            List<BigDecimal> parsed = Stream.of(rates.split(" ")).map(BigDecimal::new).toList();
            assertTrue(parsed.stream().anyMatch(rate -> rate.signum() > 0), "pull rates: " + rates);
        });
        awaitSum("TOPIC_PUT_NUMS", topic, 12);
        awaitSum("GROUP_GET_NUMS", topic + "@" + group, 8);
    }

    private void awaitSum(String name, String key, long expected) throws Exception {
        Await.passes(() -> {
            var stats = stock.viewBrokerStatsData(broker, name, key);
            assertEquals(expected, stats.getStatsMinute().getSum(), name + " in the last minute");
            assertTrue(stats.getStatsMinute().getTps() > 0, name + " has no rate");
            // RocketMQ samples these two only every ten minutes and every hour.
            if (IS_KEROLOX) {
                assertEquals(expected, stats.getStatsHour().getSum(), name + " in the last hour");
                assertEquals(expected, stats.getStatsDay().getSum(), name + " in the last day");
            }
        });
    }

    /** The dashboard builds some requests itself, with fewer fields than the admin client sends. */
    private RemotingCommand ask(int code, Map<String, String> fields) throws Exception {
        RemotingCommand request = RemotingCommand.createRequestCommand(code, null);
        fields.forEach(request::addExtField);
        return admin.api().getRemotingClient().invokeSync(broker, request, TIMEOUT_MILLIS);
    }

    private static JSONObject body(RemotingCommand response) {
        assertEquals(0, response.getCode(), response.getRemark());
        return JSON.parseObject(new String(response.getBody(), UTF_8));
    }
}
