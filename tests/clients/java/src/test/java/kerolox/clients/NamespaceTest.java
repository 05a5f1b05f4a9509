package kerolox.clients;

import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.send;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.function.Consumer;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Member;
import kerolox.fixture.Names;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.DisabledIfSystemProperty;
import org.junit.jupiter.api.function.Executable;

/** The client setting {@code namespaceV2}, which leaves the names of topics and groups as they are. */
@KeroloxOnly
@DisabledIfSystemProperty(named = "client.version", matches = "4\\..*", disabledReason = "a 5.x setting")
class NamespaceTest extends BrokerTest {
    private static final int NO_PERMISSION = 16;
    private static final List<String> SENT = List.of("for alpha");

    @Test
    void topicServesItsFirstNamespaceAndRefusesASecond() throws Exception {
        admin.putTopic(topic, 1);
        send(clients.producer(namespace("alpha")::accept), queue(0), SENT);
        Member outsider = member("beta", Names.unique("group"));

        Puller puller = clients.puller(Names.unique("group"), namespace("beta"));
        assertRefused(() -> puller.pull(queue(0), "*", 0, 1));
        DefaultMQProducer sender = clients.producer(namespace("beta")::accept);
        assertRefused(() -> sender.send(message(topic, "from beta"), queue(0)));

        member("alpha", group).awaitExactly(SENT);
        assertEquals(List.of(), outsider.bodies());
    }

    private Member member(String namespace, String name) throws Exception {
        Member member = clients.member(name);
        namespace(namespace).accept(member.consumer());
        return member.join(topic);
    }

    /** Uses reflection, so that this file compiles with the 4.x client too. */
    private static Consumer<ClientConfig> namespace(String name) {
        return client -> {
            try {
                ClientConfig.class.getMethod("setNamespaceV2", String.class).invoke(client, name);
            } catch (ReflectiveOperationException e) {
                throw new AssertionError(e);
            }
        };
    }

    private static void assertRefused(Executable request) {
        MQBrokerException refusal = assertThrows(MQBrokerException.class, request);
        assertEquals(NO_PERMISSION, refusal.getResponseCode());
        assertTrue(refusal.getErrorMessage().contains("setNamespace"), refusal.getErrorMessage());
    }
}
