package kerolox.shop;

import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import java.util.Map;
import kerolox.fixture.Await;
import kerolox.fixture.Names;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.spring.support.DefaultRocketMQListenerContainer;
import org.springframework.beans.factory.config.BeanPostProcessor;

/** Gives a run its own topics, and lets listeners find retry topics without the 30 s wait for a route. */
final class Setup implements BeanPostProcessor {
    /** Begins the name of every topic and group. */
    static final String SHOP = Names.unique("spring");

    /** Payments share one queue, so that a later one proves that an earlier one was withheld. */
    private static final Map<String, Integer> QUEUES =
        Map.of("orders", 4, "parcels", 4, "reminders", 4, "payments", 1, "invoices", 2, "quotes", 2);

    static String namesrv() {
        String namesrv = System.getProperty("namesrv");
        assertNotNull(namesrv, "set the property namesrv");
        return namesrv;
    }

    static String topic(String name) {
        return SHOP + "-" + name;
    }

    static void createTopics() throws MQClientException {
        var producer = new DefaultMQProducer(SHOP + "-setup");
        producer.setNamesrvAddr(namesrv());
        producer.start();
        try {
            var admin = MQClientManager.getInstance().getOrCreateMQClientInstance(producer).getMQAdminImpl();
            for (var entry : QUEUES.entrySet()) {
                String topic = topic(entry.getKey());
                admin.createTopic(producer.getCreateTopicKey(), topic, entry.getValue());
                Await.passes(() -> assertFalse(admin.fetchPublishMessageQueues(topic).isEmpty()));
            }
        } finally {
            producer.shutdown();
        }
    }

    @Override
    public Object postProcessAfterInitialization(Object bean, String name) {
        if (bean instanceof DefaultRocketMQListenerContainer container) {
            container.getConsumer().setPollNameServerInterval(1000);
        }
        return bean;
    }
}
