import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.Message;

/**
 * Sends flat out through the stock client. Its arguments are NAMESRV TOPIC BODY_BYTES IN_FLIGHT. For each
 * line of standard input it sends for that many seconds, and prints a line of JSON.
 */
public final class Producer {
    private long[] latencies = new long[1024];
    private int sent;
    private int errors;

    private Producer() {
    }

    public static void main(String[] args) throws Exception {
        var body = new byte[Integer.parseInt(args[2])];
        new Random(0).nextBytes(body);
        var client = new DefaultMQProducer("kerolox-bench");
        client.setNamesrvAddr(args[0]);
        client.start();
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (var line = input.readLine(); line != null; line = input.readLine()) {
            var sample = new Producer();
            long start = System.nanoTime();
            long end = start + TimeUnit.SECONDS.toNanos(Long.parseLong(line));
            sample.send(client, args[1], body, Integer.parseInt(args[3]), end);
            System.out.println(sample.json(System.nanoTime() - start));
        }
        client.shutdown();
    }

    private void send(DefaultMQProducer client, String topic, byte[] body, int inFlight, long end)
            throws Exception {
        var room = new Semaphore(inFlight);
        while (System.nanoTime() < end) {
            room.acquire();
            long start = System.nanoTime();
            client.send(new Message(topic, body), new SendCallback() {
                @Override
                public void onSuccess(SendResult result) {
                    count(result.getSendStatus() == SendStatus.SEND_OK, System.nanoTime() - start);
                    room.release();
                }

                @Override
                public void onException(Throwable error) {
                    count(false, 0);
                    room.release();
                }
            });
        }
        room.acquire(inFlight);
    }

    private synchronized void count(boolean succeeded, long nanos) {
        if (!succeeded) {
            errors++;
            return;
        }
        if (sent == latencies.length) {
            latencies = Arrays.copyOf(latencies, 2 * sent);
        }
        latencies[sent++] = nanos / 1000;
    }

    private synchronized String json(long nanos) {
        Arrays.sort(latencies, 0, sent);
        return "{\"messages\":" + sent + ",\"errors\":" + errors + ",\"seconds\":" + nanos / 1e9
            + ",\"latency_us\":{\"p50\":" + latencies[sent / 2]
            + ",\"p99\":" + latencies[(int) (sent * 0.99)] + "}}";
    }
}
