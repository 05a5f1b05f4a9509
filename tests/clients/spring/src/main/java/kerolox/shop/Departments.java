package kerolox.shop;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.rocketmq.common.consumer.ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET;

import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.annotation.ConsumeMode;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.annotation.SelectorType;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQReplyListener;
import org.springframework.stereotype.Component;

/** The shop's listeners. Those with one thread write to the journal in the order of each queue. */
public final class Departments {
    private Departments() {
    }

    /** Picks the goods for new and amended orders. */
    @Component
    @RocketMQMessageListener(topic = "${shop.name}-orders", consumerGroup = "${shop.name}-warehouse",
        selectorExpression = "placed || amended",
        consumeThreadNumber = 1, consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Warehouse(Journal journal) implements RocketMQListener<Order> {
        @Override
        public void onMessage(Order order) {
            journal.add(this, order.id(), order);
        }
    }

    /** Looks at large European orders. */
    @Component
    @RocketMQMessageListener(topic = "${shop.name}-orders", consumerGroup = "${shop.name}-audit",
        selectorType = SelectorType.SQL92, selectorExpression = "amount >= 100 AND region IN ('eu', 'uk')",
        consumeThreadNumber = 1, consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Audit(Journal journal) implements RocketMQListener<Order> {
        @Override
        public void onMessage(Order order) {
            journal.add(this, order.id(), order);
        }
    }

    /** Follows each parcel from step to step. Customs never clear one at the first attempt. */
    @Component
    @RocketMQMessageListener(topic = "${shop.name}-parcels", consumerGroup = "${shop.name}-tracking",
        consumeMode = ConsumeMode.ORDERLY, suspendCurrentQueueTimeMillis = 100,
        consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Tracking(Journal journal) implements RocketMQListener<MessageExt> {
        @Override
        public void onMessage(MessageExt message) {
            String step = new String(message.getBody(), UTF_8);
            journal.add(this, message.getKeys(), step);
            if (step.equals("customs") && message.getReconsumeTimes() == 0) {
                throw new IllegalStateException("held at customs");
            }
        }
    }

    /** Reminds customers of their orders. */
    @Component
    @RocketMQMessageListener(topic = "${shop.name}-reminders", consumerGroup = "${shop.name}-reminders",
        consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Reminders(Journal journal) implements RocketMQListener<Order> {
        @Override
        public void onMessage(Order order) {
            journal.add(this, order.id(), order);
        }
    }

    /** Books the payments that went through. */
    @Component
    @RocketMQMessageListener(topic = "${shop.name}-payments", consumerGroup = "${shop.name}-ledger",
        consumeThreadNumber = 1, consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Ledger(Journal journal) implements RocketMQListener<Order> {
        @Override
        public void onMessage(Order order) {
            journal.add(this, order.id(), order);
        }
    }

    /** Mails invoices, each of which says how many times it will bounce. */
    @Component
    @RocketMQMessageListener(topic = "${shop.name}-invoices", consumerGroup = "${shop.name}-mailroom",
        maxReconsumeTimes = 2, delayLevelWhenNextConsume = 1, consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Mailroom(Journal journal) implements RocketMQListener<MessageExt> {
        @Override
        public void onMessage(MessageExt invoice) {
            journal.add(this, invoice.getKeys(), invoice.getReconsumeTimes());
            if (invoice.getReconsumeTimes() < Integer.parseInt(invoice.getProperty("bounces"))) {
                throw new IllegalStateException("the invoice bounced");
            }
        }
    }

    /** Takes over the invoices on which the mailroom gave up. */
    @Component
    @RocketMQMessageListener(topic = "%DLQ%${shop.name}-mailroom", consumerGroup = "${shop.name}-support",
        consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Support(Journal journal) implements RocketMQListener<Order> {
        @Override
        public void onMessage(Order order) {
            journal.add(this, order.id(), order);
        }
    }

    /** Answers with the order, postage included. */
    @Component
    @RocketMQMessageListener(topic = "${shop.name}-quotes", consumerGroup = "${shop.name}-pricing",
        replyTimeout = 30_000, consumeFromWhere = CONSUME_FROM_FIRST_OFFSET)
    public record Pricing() implements RocketMQReplyListener<Order, Order> {
        public static final int POSTAGE = 5;

        @Override
        public Order onMessage(Order order) {
            return new Order(order.id(), order.region(), order.amount() + POSTAGE);
        }
    }
}
