package kerolox.clients;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.bodies;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.tagged;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.TimeoutException;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Puller;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.consumer.PullStatus;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class PullTest extends BrokerTest {
    private Puller puller;

    @BeforeEach
    void createTopic() throws Exception {
        admin.putTopic(topic, 1);
        puller = clients.puller();
    }

    @Test
    void pullStartsAtItsOffsetAndKeepsToItsLimit() throws Exception {
        List<String> sent = numbered("message", 10);
        send(producer, queue(0), sent);
        puller.awaitEnd(queue(0), 10);

        PullResult result = puller.pull(queue(0), "*", 3, 4);

        assertAnswer(PullStatus.FOUND, 7, result);
        assertEquals(sent.subList(3, 7), bodies(result.getMsgFoundList()));
        assertEquals(0, result.getMinOffset());
        assertEquals(10, result.getMaxOffset());
    }

    @Test
    void pullAtTheEndFindsNothingAndBeyondItIsCorrected() throws Exception {
        assertAnswer(PullStatus.NO_NEW_MSG, 0, puller.pull(queue(0), "*", 0, 32));
        assertAnswer(PullStatus.OFFSET_ILLEGAL, 0, puller.pull(queue(0), "*", 5, 32));

        send(producer, queue(0), numbered("message", 3));
        puller.awaitEnd(queue(0), 3);

        assertAnswer(PullStatus.NO_NEW_MSG, 3, puller.pull(queue(0), "*", 3, 32));
        assertAnswer(PullStatus.OFFSET_ILLEGAL, 3, puller.pull(queue(0), "*", 5, 32));
    }

    @Test
    void brokerAppliesTheTagFilter() throws Exception {
        for (String tag : List.of("c", "ab", "a", "c", "标签", "b")) {
            acknowledged(producer.send(tagged(topic, tag)));
        }
        acknowledged(producer.send(message(topic, "untagged")));
        puller.awaitEnd(queue(0), 7);

        // The client filters too, but only the broker can fill a limit of two with matches.
        PullResult either = puller.pull(queue(0), "a || b", 0, 2);
        assertEquals(List.of("a", "b"), bodies(either.getMsgFoundList()));
        assertEquals(List.of("标签"), bodies(puller.pull(queue(0), "标签", 0, 1).getMsgFoundList()));
        assertAnswer(PullStatus.NO_MATCHED_MSG, 7, puller.pull(queue(0), "absent", 0, 32));
    }

    @Test
    void sendWakesAHeldPull() throws Exception {
        var answer = puller.longPoll(queue(0), 0, Duration.ofSeconds(25));
        Await.value(1, () -> puller.traffic().pulls(), "pulls sent");
        assertThrows(TimeoutException.class, () -> answer.get(500, MILLISECONDS), "the pull was not held");

        send(producer, queue(0), List.of("wake"));

        // Ends before the hold does, so that expiry cannot pass for waking.
        PullResult result = answer.get(15, SECONDS);
        assertAnswer(PullStatus.FOUND, 1, result);
        assertEquals(List.of("wake"), bodies(result.getMsgFoundList()));
    }

    @Test
    void heldPullEndsEmptyWhenNothingArrives() throws Exception {
        assertAnswer(PullStatus.NO_NEW_MSG, 0, puller.longPoll(queue(0), 0, Duration.ofMillis(500)).get());
    }

    private static void assertAnswer(PullStatus status, long nextOffset, PullResult result) {
        assertEquals(status, result.getPullStatus());
        assertEquals(nextOffset, result.getNextBeginOffset(), "next offset");
    }
}
