package kerolox.clients;

import static kerolox.fixture.Messages.numbered;
import static kerolox.fixture.Messages.sorted;
import static kerolox.fixture.Messages.spread;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import kerolox.fixture.Await;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Member;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class RebalanceTest extends BrokerTest {
    private static final int QUEUES = 4;
    private static final List<Integer> ALL_QUEUES = List.of(0, 1, 2, 3);

    private Member first;

    @BeforeEach
    void joinFirstMember() throws Exception {
        admin.putTopic(topic, QUEUES);
        first = clients.member(group).join(topic);
        Await.value(ALL_QUEUES, () -> first.queueIds(topic), "queues of a lone member");
    }

    @Test
    void membersShareTheQueuesAndTheLastOneTakesThemBack() throws Exception {
        Member second = clients.member(group).join(topic);
        first.awaitEvenSplit(second, topic, QUEUES);
        List<String> shared = numbered("shared", 10 * QUEUES);

        spread(producer, topic, shared);

        List<String> firstShare = shareOf(first, shared);
        first.awaitExactly(firstShare);
        second.awaitExactly(shareOf(second, shared));

        second.leave();
        Await.value(ALL_QUEUES, () -> first.queueIds(topic), "queues of the last member");
        List<String> alone = numbered("alone", 10 * QUEUES);
        spread(producer, topic, alone);

        // The leaver's last commit is oneway and can lose the race with the takeover, so its
        // messages may come again.
        List<String> repeatable = second.bodies();
        Await.value(
            sorted(firstShare, alone),
            () -> sorted(first.bodies().stream().filter(body -> !repeatable.contains(body)).toList()),
            "bodies received");
    }

    /** The notice is what spares members the wait for their rebalance timer, 20 s by default. */
    @Test
    void membersAreToldOfEachJoinAndLeave() throws Exception {
        int beforeJoin = notices();
        Member second = clients.member(group).join(topic);
        Await.passes(() -> assertTrue(notices() > beforeJoin, "no notice of the join"));
        Await.value(sorted(List.of(id(first), id(second))), () -> admin.memberIds(group, topic), "members");
        first.awaitEvenSplit(second, topic, QUEUES);

        int beforeLeave = notices();
        second.leave();
        Await.passes(() -> assertTrue(notices() > beforeLeave, "no notice of the leave"));
        Await.value(List.of(id(first)), () -> admin.memberIds(group, topic), "members");
    }

    private int notices() {
        return first.traffic().membershipNotices();
    }

    private static String id(Member member) {
        return member.consumer().buildMQClientId();
    }

    private List<String> shareOf(Member member, List<String> spread) {
        List<Integer> held = member.queueIds(topic);
        return spread.stream().filter(body -> held.contains(spread.indexOf(body) % QUEUES)).toList();
    }
}
