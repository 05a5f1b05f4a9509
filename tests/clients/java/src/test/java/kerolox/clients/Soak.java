package kerolox.clients;

import java.io.OutputStream;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.remoting.exception.RemotingException;

/** One Java producer and consumer of the soak. tests/soak/run starts it, and describes what it prints. */
public final class Soak {
    private static final int SENDERS = 4;
    private static final int PAUSE_MILLIS = 5;

    private Soak() {
    }

    /** The arguments are the name server, the topic and this client's name. */
    public static void main(String[] args) throws Exception {
        var consumer = new DefaultMQPushConsumer(args[2]);
        consumer.setNamesrvAddr(args[0]);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(args[1], "*");
        consumer.registerMessageListener((MessageListenerConcurrently) (batch, context) -> {
            batch.forEach(it -> System.out.println(
                "got " + it.getKeys() + " " + System.currentTimeMillis() + " " + it.getUserProperty("due")));
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        var producer = new DefaultMQProducer(args[2] + "-producers");
        producer.setNamesrvAddr(args[0]);
        producer.start();

        var isSending = new AtomicBoolean(true);
        for (int sender = 0; sender < SENDERS; sender++) {
            String name = args[2] + "." + sender;
            new Thread(() -> send(producer, args[1], name, isSending)).start();
        }
        System.in.transferTo(OutputStream.nullOutputStream());
        isSending.set(false);
        Thread.currentThread().join();
    }

    private static void send(DefaultMQProducer producer, String topic, String name, AtomicBoolean isSending) {
        var random = ThreadLocalRandom.current();
        for (long number = 0; isSending.get(); number++) {
            var message = new Message(topic, "", name + "." + number, new byte[1 + random.nextInt(2000)]);
            long due = number % 10 == 0 ? System.currentTimeMillis() + random.nextInt(30_000) : 0;
            message.putUserProperty("due", Long.toString(due));
            if (due > 0) {
                // The 4.x client has no method for it.
                message.getProperties().put("TIMER_DELIVER_MS", Long.toString(due));
            }
            try {
                Thread.sleep(PAUSE_MILLIS);
                if (producer.send(message).getSendStatus() == SendStatus.SEND_OK) {
                    System.out.println("sent " + message.getKeys());
                }
            } catch (MQClientException | MQBrokerException | RemotingException | InterruptedException e) {
                System.err.println(e);
            }
        }
    }
}
