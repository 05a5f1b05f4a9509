package kerolox.clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.body;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.with;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.LinkedBlockingQueue;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.RequestCallback;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class RequestReplyTest extends BrokerTest {
    private static final int SYSTEM_ERROR = 1;
    private static final long TIMEOUT_MILLIS = Await.DEADLINE.toMillis();

    private final BlockingQueue<MessageExt> requests = new LinkedBlockingQueue<>();

    @BeforeEach
    void createTopicAndResponder() throws Exception {
        admin.putTopic(topic, 1);
        clients.member(group).handingTo(requests::add).join(topic);
    }

    @Test
    void eachRequesterGetsItsOwnReply() throws Exception {
        DefaultMQProducer blocking = clients.producer();
        var waited = new FutureTask<>(() -> blocking.request(message(topic, "waited"), TIMEOUT_MILLIS));
        new Thread(waited).start();
        Future<Message> calledBack = request(clients.producer(), "called back");

        acknowledged(producer.send(replyTo(nextRequest())));
        acknowledged(producer.send(replyTo(nextRequest())));

        assertEquals("re: waited", body(waited.get(TIMEOUT_MILLIS, MILLISECONDS)));
        Message reply = calledBack.get(TIMEOUT_MILLIS, MILLISECONDS);
        assertEquals("re: called back", body(reply));
        assertEquals("green", reply.getUserProperty("colour"));
    }

    @Test
    void replyToARequesterThatIsGoneFails() throws Exception {
        DefaultMQProducer requester = clients.producer();
        request(requester, "abandoned");
        Message reply = replyTo(nextRequest());

        requester.shutdown();

        var failure = assertThrows(MQClientException.class, () -> producer.send(reply));
        assertEquals(SYSTEM_ERROR, failure.getResponseCode());
    }

    private Future<Message> request(DefaultMQProducer requester, String body) throws Exception {
        var answer = new CompletableFuture<Message>();
        requester.request(message(topic, body), new RequestCallback() {
            @Override
            public void onSuccess(Message reply) {
                // The 5.x client also calls this, with null, when the request has been stored.
                if (reply != null) {
                    answer.complete(reply);
                }
            }

            @Override
            public void onException(Throwable failure) {
                answer.completeExceptionally(failure);
            }
        }, TIMEOUT_MILLIS);
        return answer;
    }

    private MessageExt nextRequest() throws InterruptedException {
        MessageExt request = requests.poll(TIMEOUT_MILLIS, MILLISECONDS);
        assertNotNull(request, "no request arrived");
        return request;
    }

    private static Message replyTo(MessageExt request) throws MQClientException {
        byte[] body = ("re: " + body(request)).getBytes(UTF_8);
        return with(MessageUtil.createReplyMessage(request, body), "colour", "green");
    }
}
