package kerolox.clients;

import static java.util.stream.Collectors.toSet;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.message;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import java.util.Set;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.trace.TraceView;
import org.junit.jupiter.api.Test;

class TraceTest extends BrokerTest {
    private static final String TRACE_TOPIC = "RMQ_SYS_TRACE_TOPIC";

    @Test
    void messageIdFindsTheTracesOfItsSendAndItsConsumption() throws Exception {
        admin.putTopic(topic, 1);
        DefaultMQProducer traced = clients.tracedProducer();
        Member member = clients.tracedMember(group).join(topic);

        String id = acknowledged(traced.send(message(topic, "traced"))).getMsgId();

        member.awaitExactly(List.of("traced"));
        var expected = Set.of("Pub " + traced.getProducerGroup(), "SubBefore " + group, "SubAfter " + group);
        Await.eventually(() -> assertEquals(expected, traces(id)));
    }

    /** The kind and the group of each trace. One trace message may hold several. */
    private Set<String> traces(String id) throws Exception {
        return admin.stock().queryMessage(TRACE_TOPIC, id, 32, 0, Long.MAX_VALUE).getMessageList().stream()
            .flatMap(message -> TraceView.decodeFromTraceTransData(id, message).stream())
            .map(trace -> trace.getMsgType() + " " + trace.getGroupName())
            .collect(toSet());
    }
}
