import org.apache.rocketmq.store.ha.DefaultHAService;

/**
 * Keeps the broker's replication port closed. RocketMQ opens that port on every interface,
 * whatever {@code bindAddress} says, and a lone broker has no use for it.
 */
public final class NoReplicationListener extends DefaultHAService {
    @Override
    public void start() {
    }
}
