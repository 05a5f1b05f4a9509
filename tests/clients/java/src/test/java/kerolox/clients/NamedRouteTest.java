package kerolox.clients;

import static org.junit.jupiter.api.Assertions.assertEquals;

import kerolox.fixture.Admin;
import kerolox.fixture.BrokerTest;
import org.junit.jupiter.api.Test;

/** The client's own createTopic finds its brokers by a route that is named after a cluster or a broker. */
class NamedRouteTest extends BrokerTest {
    @Test
    void topicIsCreatedByTheClustersName() throws Exception {
        createBy(Admin.CLUSTER);
    }

    @Test
    void topicIsCreatedByTheBrokersName() throws Exception {
        createBy(Admin.BROKER_NAME);
    }

    @SuppressWarnings("deprecation")
    private void createBy(String name) throws Exception {
        // The admin client's method makes the same requests, but its parameters differ between versions.
        producer.getDefaultMQProducerImpl().createTopic(name, topic, 3);

        assertEquals(new Admin.Counts(3, 3), admin.counts(topic));
    }
}
