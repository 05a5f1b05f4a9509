package kerolox.clients;

import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.sorted;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Member;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;

/** A group of 121 bytes has a retry topic of 128, which is one more than a 4.x client can parse. */
@EnabledIfSystemProperty(named = "client.version", matches = "4\\..*", disabledReason = "refuses the name")
class LongGroupNameTest extends BrokerTest {
    private static final int ONE_SECOND_LEVEL = 1;

    @Test
    @KeroloxOnly
    void everyFailedMessageComesBack() throws Exception {
        admin.putTopic(topic, 1);
        List<String> sent = numbered("order", 40);
        send(producer, queue(0), sent);
        var retries = new CopyOnWriteArrayList<MessageExt>();
        Member member = clients.member(group + "x".repeat(121 - group.length()));
        member.consumer().registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            if (messages.get(0).getReconsumeTimes() == 0) {
                context.setDelayLevelWhenNextConsume(ONE_SECOND_LEVEL);
                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
            }
            retries.addAll(messages);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });

        member.join(topic);

        Await.value(sorted(sent), () -> sorted(bodies(retries)), "bodies that came back");
        retries.forEach(retry -> assertEquals(topic, retry.getTopic()));
    }
}
