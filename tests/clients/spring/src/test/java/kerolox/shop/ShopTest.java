package kerolox.shop;

import static java.util.concurrent.TimeUnit.SECONDS;
import static kerolox.shop.Setup.topic;
import static org.apache.rocketmq.spring.core.RocketMQLocalTransactionState.COMMIT;
import static org.apache.rocketmq.spring.core.RocketMQLocalTransactionState.ROLLBACK;
import static org.apache.rocketmq.spring.core.RocketMQLocalTransactionState.UNKNOWN;
import static org.assertj.core.api.Assertions.assertThat;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import java.util.stream.IntStream;
import kerolox.fixture.Await;
import kerolox.shop.Departments.Audit;
import kerolox.shop.Departments.Ledger;
import kerolox.shop.Departments.Mailroom;
import kerolox.shop.Departments.Pricing;
import kerolox.shop.Departments.Reminders;
import kerolox.shop.Departments.Support;
import kerolox.shop.Departments.Tracking;
import kerolox.shop.Departments.Warehouse;
import kerolox.shop.Journal.Entry;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.spring.core.RocketMQLocalRequestCallback;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionState;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.apache.rocketmq.spring.support.RocketMQHeaders;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.springframework.beans.factory.annotation.Autowired;
import org.springframework.boot.test.context.SpringBootTest;
import org.springframework.context.annotation.Import;
import org.springframework.messaging.Message;
import org.springframework.messaging.support.MessageBuilder;
import org.springframework.test.context.DynamicPropertyRegistry;
import org.springframework.test.context.DynamicPropertySource;

/** Drives one running shop. The ids of each test's orders have a prefix of their own. */
@SpringBootTest
@Import(Setup.class)
class ShopTest {
    private static final long TIMEOUT_MILLIS = Await.DEADLINE.toMillis();
    private static final long DELAY_MILLIS = 5000;

    @Autowired
    private RocketMQTemplate template;
    @Autowired
    private Journal journal;
    @Autowired
    private Bank bank;

    @BeforeAll
    static void createTopics() throws MQClientException {
        Setup.createTopics();
    }

    @DynamicPropertySource
    static void configure(DynamicPropertyRegistry properties) {
        properties.add("rocketmq.name-server", Setup::namesrv);
        properties.add("shop.name", () -> Setup.SHOP);
    }

    @Test
    void syncSendArrivesAsTheSameObject() {
        var order = new Order("sync", "中国", 42);

        assertSent(template.syncSend(topic("orders:placed"), order));

        Await.passes(() -> assertThat(details(Warehouse.class, "sync")).containsExactly(order));
    }

    @Test
    void asyncSendsAreAnsweredAndArrive() throws Exception {
        List<Order> orders = orders("async", 20);

        var answers = new ArrayList<Answer>();
        for (Order order : orders) {
            var answer = new Answer();
            template.asyncSend(topic("orders:placed"), order, answer);
            answers.add(answer);
        }

        for (Answer answer : answers) {
            assertSent(answer.get());
        }
        Await.passes(() -> assertThat(details(Warehouse.class, "async")).hasSameElementsAs(orders));
    }

    @Test
    void batchArrivesInItsOrder() {
        List<Order> orders = orders("batch", 5);
        List<Message<Order>> batch = orders.stream().map(ShopTest::message).toList();

        assertSent(template.syncSend(topic("orders:placed"), batch));

        Await.passes(() -> assertThat(details(Warehouse.class, "batch")).isEqualTo(orders));
    }

    @Test
    void tagsSelectOrders() {
        for (String tag : List.of("placed", "cancelled", "amended")) {
            assertSent(template.syncSendOrderly(topic("orders:" + tag), order("tag-" + tag), "one queue"));
        }

        Await.passes(() -> assertThat(details(Warehouse.class, "tag"))
            .containsExactly(order("tag-placed"), order("tag-amended")));
    }

    @Test
    void sql92SelectsOrders() {
        var least = new Order("sql-least", "eu", 100);
        var large = new Order("sql-large", "uk", 1000);
        var small = new Order("sql-small", "eu", 99);
        var overseas = new Order("sql-overseas", "us", 100);

        assertSent(template.syncSendOrderly(topic("orders"), order("sql-without-headers"), "one queue"));
        for (Order order : List.of(small, least, overseas, large)) {
            assertSent(template.syncSendOrderly(topic("orders"), message(order), "one queue"));
        }

        Await.passes(() -> assertThat(details(Audit.class, "sql")).containsExactly(least, large));
    }

    @Test
    void eachParcelKeepsItsOrderThroughAFailure() {
        List<String> parcels = orders("parcel", 8).stream().map(Order::id).toList();

        for (String step : List.of("packed", "customs", "delivered")) {
            for (String parcel : parcels) {
                var scan = MessageBuilder.withPayload(step).setHeader(RocketMQHeaders.KEYS, parcel).build();
                assertSent(template.syncSendOrderly(topic("parcels"), scan, parcel));
            }
        }

        Await.passes(() -> assertThat(parcels).allSatisfy(parcel ->
            assertThat(details(Tracking.class, parcel))
                .containsExactly("packed", "customs", "customs", "delivered")));
    }

    @Test
    void delayLevelHoldsAReminder() {
        assertDelays("level", order -> template.syncSend(topic("reminders"), order, TIMEOUT_MILLIS, 2));
    }

    @Test
    void timerInSecondsHoldsAReminder() {
        assertDelays("seconds", order -> template.syncSendDelayTimeSeconds(topic("reminders"), order, 5));
    }

    @Test
    void timerInMillisecondsHoldsAReminder() {
        assertDelays("millis", order ->
            template.syncSendDelayTimeMills(topic("reminders"), order, DELAY_MILLIS));
    }

    @Test
    void timerAtAnInstantHoldsAReminder() {
        assertDelays("instant", order -> template.syncSendDeliverTimeMills(
            topic("reminders"), order, System.currentTimeMillis() + DELAY_MILLIS));
    }

    @Test
    void onlyACommittedPaymentIsBooked() {
        pay("direct-refused", ROLLBACK);
        pay("direct-accepted", COMMIT);

        awaitBooked("direct", "direct-accepted");
    }

    @Test
    void brokerChecksBackUntilAPaymentIsSettled() {
        pay("late-refused", UNKNOWN);
        pay("late-accepted", UNKNOWN);

        Await.passes(() -> assertThat(journal.entries(Bank.class, "late")).extracting(Entry::orderId)
            .containsOnly("late-refused", "late-accepted"));
        assertThat(details(Ledger.class, "late")).isEmpty();

        bank.settle("late-refused", ROLLBACK);
        Await.passes(() -> assertThat(details(Bank.class, "late-refused")).contains(ROLLBACK));
        bank.settle("late-accepted", COMMIT);
        awaitBooked("late", "late-accepted");
    }

    @Test
    void bouncedInvoiceIsMailedAgainAfterADelay() {
        invoice("once", 1);

        Await.passes(() -> assertThat(details(Mailroom.class, "once")).containsExactly(0, 1));
        List<Entry> attempts = journal.entries(Mailroom.class, "once");
        assertThat(attempts.get(1).epochMillis() - attempts.get(0).epochMillis())
            .isGreaterThanOrEqualTo(SECONDS.toMillis(1));
    }

    @Test
    void invoiceThatKeepsBouncingBecomesADeadLetter() {
        invoice("always", Integer.MAX_VALUE);

        Await.passes(() -> assertThat(details(Support.class, "always")).containsExactly(order("always")));
        assertThat(details(Mailroom.class, "always")).containsExactly(0, 1, 2);
    }

    /** The form that blocks is of no use: in client 5.3.2 it times out at once, on any broker. */
    @Test
    void requestIsAnsweredThroughItsCallback() throws Exception {
        var quote = new Quote();

        template.sendAndReceive(topic("quotes"), new Order("quote", "eu", 10), quote, TIMEOUT_MILLIS);

        assertThat(quote.get()).isEqualTo(new Order("quote", "eu", 10 + Pricing.POSTAGE));
    }

    private void assertDelays(String id, Function<Message<Order>, SendResult> send) {
        long due = System.currentTimeMillis() + DELAY_MILLIS;

        assertSent(send.apply(message(order(id))));

        Await.passes(() -> assertThat(details(Reminders.class, id)).containsExactly(order(id)));
        assertThat(journal.entries(Reminders.class, id).get(0).epochMillis()).isGreaterThanOrEqualTo(due);
    }

    private void pay(String id, RocketMQLocalTransactionState outcome) {
        assertSent(template.sendMessageInTransaction(topic("payments"), message(order(id)), outcome));
    }

    /** RocketMQ repeats a payment that it checks twice. */
    private void awaitBooked(String prefix, String id) {
        Await.passes(() -> assertThat(details(Ledger.class, prefix)).containsOnly(order(id)));
    }

    private void invoice(String id, int bounces) {
        var invoice = MessageBuilder.fromMessage(message(order(id))).setHeader("bounces", bounces).build();
        assertSent(template.syncSend(topic("invoices"), invoice));
    }

    private List<Object> details(Class<?> department, String prefix) {
        return journal.entries(department, prefix).stream().map(Entry::detail).toList();
    }

    private static void assertSent(SendResult result) {
        assertThat(result.getSendStatus()).isEqualTo(SendStatus.SEND_OK);
    }

    private static Order order(String id) {
        return new Order(id, "eu", 1);
    }

    private static List<Order> orders(String prefix, int count) {
        return IntStream.range(0, count).mapToObj(number -> order(prefix + "-" + number)).toList();
    }

    private static Message<Order> message(Order order) {
        return MessageBuilder.withPayload(order)
            .setHeader(RocketMQHeaders.KEYS, order.id())
            .setHeader("order", order.id())
            .setHeader("region", order.region())
            .setHeader("amount", order.amount())
            .build();
    }

    private static final class Answer extends CompletableFuture<SendResult> implements SendCallback {
        @Override
        public void onSuccess(SendResult result) {
            complete(result);
        }

        @Override
        public void onException(Throwable failure) {
            completeExceptionally(failure);
        }
    }

    private static final class Quote extends CompletableFuture<Order>
        implements RocketMQLocalRequestCallback<Order> {
        @Override
        public void onSuccess(Order priced) {
            complete(priced);
        }

        @Override
        public void onException(Throwable failure) {
            completeExceptionally(failure);
        }
    }
}
