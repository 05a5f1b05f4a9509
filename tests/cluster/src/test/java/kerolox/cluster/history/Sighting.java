package kerolox.cluster.history;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** A body that a consumer found at a place. */
public record Sighting(Place place, String body) {
    public static Sighting of(MessageQueue queue, MessageExt message) {
        var place = new Place(queue.getBrokerName(), message.getQueueId(), message.getQueueOffset());
        return new Sighting(place, new String(message.getBody(), UTF_8));
    }
}
