package kerolox.clients;

import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.send;
import static kerolox.fixture.Messages.sorted;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assumptions.assumeFalse;

import java.util.List;
import kerolox.fixture.Admin;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Kerolox;
import kerolox.fixture.KeroloxOnly;
import kerolox.fixture.Member;
import kerolox.fixture.MqAdmin;
import kerolox.fixture.OwnBroker;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Resets of a group's offsets that no consumer has heard of yet. */
class ResetTest extends BrokerTest {
    /** Few enough for one pull. */
    private static final List<String> SENT = numbered("sent", 20);

    @BeforeEach
    void fillTopic() throws Exception {
        admin.putTopic(topic, 1);
        send(producer, queue(0), SENT);
    }

    @Test
    @OwnBroker
    void resetOutlivesARestartBeforeTheNextPull(Kerolox broker) throws Exception {
        Member member = clients.member(group);
        // The pause after the first pull lets the member be suspended with no pull open.
        member.consumer().setPullInterval(2000);
        member.join(topic).awaitExactly(SENT);
        member.consumer().suspend();

        admin.stock().resetOffsetByTimestamp(topic, group, 0, true);
        broker.stop();
        broker.start();
        Await.value(1, () -> admin.memberIds(group, topic).size(), "members");
        member.commit(queue(0));
        member.consumer().resume();

        member.awaitExactly(sorted(SENT, SENT));
    }

    @Test
    @KeroloxOnly
    void secondResetOfOneQueueReplacesTheFirst() throws Exception {
        assumeFalse(Admin.IS_VERSION_4, "the 4.x tool cannot reset one queue");
        var mqadmin = new MqAdmin(producer.getNamesrvAddr());
        admin.stock().updateConsumeOffset(admin.brokerAddress(), group, queue(0), SENT.size());

        for (int offset : List.of(3, 7)) {
            mqadmin.run("resetOffsetByTime -t %s -g %s -s now -b %s -q 0 -o %d",
                topic, group, admin.brokerAddress(), offset);
            assertEquals(offset, admin.committed(group, queue(0)));
        }

        clients.member(group).join(topic).awaitExactly(SENT.subList(7, SENT.size()));
    }
}
