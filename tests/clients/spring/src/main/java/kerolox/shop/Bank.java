package kerolox.shop;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.rocketmq.spring.annotation.RocketMQTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionState;
import org.springframework.messaging.Message;

/** Decides payments: at once as the sender tells it, or in a check if it has been settled since. */
@RocketMQTransactionListener
public class Bank implements RocketMQLocalTransactionListener {
    private final Map<String, RocketMQLocalTransactionState> settled = new ConcurrentHashMap<>();
    private final Journal journal;

    Bank(Journal journal) {
        this.journal = journal;
    }

    public void settle(String orderId, RocketMQLocalTransactionState outcome) {
        settled.put(orderId, outcome);
    }

    @Override
    @SuppressWarnings("rawtypes")
    public RocketMQLocalTransactionState executeLocalTransaction(Message payment, Object outcome) {
        return (RocketMQLocalTransactionState) outcome;
    }

    @Override
    @SuppressWarnings("rawtypes")
    public RocketMQLocalTransactionState checkLocalTransaction(Message payment) {
        String orderId = payment.getHeaders().get("order", String.class);
        var outcome = settled.getOrDefault(orderId, RocketMQLocalTransactionState.UNKNOWN);
        journal.add(this, orderId, outcome);
        return outcome;
    }
}
