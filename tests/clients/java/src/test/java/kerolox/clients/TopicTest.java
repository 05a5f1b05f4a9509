package kerolox.clients;

import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.OwnBroker;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.constant.PermName;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.junit.jupiter.api.Test;

class TopicTest extends BrokerTest {
    private static final int TOPIC_NOT_EXIST = 17;

    @Test
    void clusterInfoNamesTheOneBroker() throws Exception {
        var cluster = admin.stock().examineBrokerClusterInfo();

        assertEquals(Map.of(Admin.CLUSTER, Set.of(Admin.BROKER_NAME)), cluster.getClusterAddrTable());
        assertEquals(Set.of(Admin.BROKER_NAME), cluster.getBrokerAddrTable().keySet());
        var broker = cluster.getBrokerAddrTable().get(Admin.BROKER_NAME);
        assertEquals(Admin.CLUSTER, broker.getCluster());
        assertEquals(Admin.BROKER_NAME, broker.getBrokerName());
        assertEquals(Set.of(0L), broker.getBrokerAddrs().keySet());
    }

    @Test
    void topicIsRoutableAsSoonAsItsCreationIsAnswered() throws Exception {
        assertNoRoute();

        admin.putTopic(topic, 3);

        var route = admin.stock().examineTopicRouteInfo(topic);
        assertEquals(1, route.getBrokerDatas().size());
        assertEquals(Map.of(0L, admin.brokerAddress()), route.getBrokerDatas().get(0).getBrokerAddrs());
        assertEquals(Admin.BROKER_NAME, route.getQueueDatas().get(0).getBrokerName());
        assertEquals(PermName.PERM_READ | PermName.PERM_WRITE, route.getQueueDatas().get(0).getPerm());
        assertEquals(new Admin.Counts(3, 3), admin.counts(topic));
        assertTrue(admin.topics().contains(topic));
    }

    @Test
    void raisingTheCountsAddsQueuesAndKeepsMessages() throws Exception {
        admin.putTopic(topic, 2);
        send(producer, queue(1), List.of("before"));

        admin.putTopic(topic, 5);

        Await.value(new Admin.Counts(5, 5), () -> admin.counts(topic), "queue counts");
        send(producer, queue(1), List.of("after"));
        send(producer, queue(4), List.of("new"));
        Puller puller = clients.puller();
        assertEquals(List.of("before", "after"), bodies(puller.readAll(queue(1), 2)));
        assertEquals(List.of("new"), bodies(puller.readAll(queue(4), 1)));
    }

    @Test
    void deletedTopicLeavesTheRoutesAndComesBackEmpty() throws Exception {
        admin.putTopic(topic, 2);
        send(producer, queue(0), numbered("old", 3));
        Puller puller = clients.puller();
        puller.awaitEnd(queue(0), 3);

        admin.deleteTopic(topic);

        assertNoRoute();
        admin.putTopic(topic, 1);
        assertEquals(0, send(producer, queue(0), List.of("new")).get(0).getQueueOffset());
        assertEquals(List.of("new"), bodies(puller.readAll(queue(0), 1)));
    }

    @Test
    void statsGiveEachQueuesOffsetsAndLastStoreTime() throws Exception {
        admin.putTopic(topic, 3);
        send(producer, queue(0), numbered("first", 5));
        send(producer, queue(2), numbered("third", 2));
        Puller puller = clients.puller();
        MessageExt last = puller.readAll(queue(0), 5).get(4);
        puller.awaitEnd(queue(2), 2);

        var stats = admin.stock().examineTopicStats(topic).getOffsetTable();

        var ranges = new HashMap<MessageQueue, String>();
        stats.forEach((queue, row) -> ranges.put(queue, row.getMinOffset() + ".." + row.getMaxOffset()));
        assertEquals(Map.of(queue(0), "0..5", queue(1), "0..0", queue(2), "0..2"), ranges);
        assertEquals(last.getStoreTimestamp(), stats.get(queue(0)).getLastUpdateTimestamp());
    }

    @Test
    void firstSendCreatesTheTopic() throws Exception {
        SendResult result = acknowledged(producer.send(message(topic, "first")));

        Await.value(new Admin.Counts(4, 4), () -> admin.counts(topic), "queue counts");
        assertEquals(List.of("first"), bodies(clients.puller().readAll(result.getMessageQueue(), 1)));
    }

    @Test
    @OwnBroker({"--auto-create-topics", "false"})
    void withoutAutoCreateOnlyAnAdminMakesTopics() throws Exception {
        assertThrows(MQClientException.class, () -> producer.send(message(topic, "refused")));
        assertNoRoute();

        admin.putTopic(topic, 1);

        acknowledged(producer.send(message(topic, "accepted")));
        assertEquals(List.of("accepted"), bodies(clients.puller().readAll(queue(0), 1)));
    }

    private void assertNoRoute() throws Exception {
        var refusal = assertThrows(MQClientException.class, () -> admin.stock().examineTopicRouteInfo(topic));
        assertEquals(TOPIC_NOT_EXIST, refusal.getResponseCode());
        assertFalse(admin.topics().contains(topic));
    }
}
