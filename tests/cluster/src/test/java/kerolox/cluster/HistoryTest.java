package kerolox.cluster;

import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import kerolox.fixture.history.History;
import kerolox.fixture.history.Observation;
import kerolox.fixture.history.Place;
import kerolox.fixture.history.Pull;
import kerolox.fixture.history.Send;
import kerolox.fixture.history.Send.Outcome;
import org.junit.jupiter.api.Test;

/** Every kind of event in a {@link History} reaches the checker, whose own tests are in tests/history. */
class HistoryTest {
    private final History history = new History();

    @Test
    void aSoundHistoryPasses() throws Exception {
        history.add(new Send("a", Outcome.OK, place(0), 0, 0, "SEND_OK"));
        history.add(new Send("stored", Outcome.UNKNOWN, null, 0, 0, "timed out"));
        history.add(new Send("refused", Outcome.FAIL, null, 0, 0, "not available"));
        history.add(new Pull(place(0), List.of(at(0, "a"), at(1, "stored")), 2));
        history.assertSound(List.of(at(0, "a"), at(1, "stored")));
    }

    @Test
    void violationsFailTheTest() {
        history.add(new Send("lost", Outcome.OK, place(0), 0, 0, "SEND_OK"));
        history.add(new Send("refused", Outcome.FAIL, null, 0, 0, "not available"));
        history.add(new Pull(place(1), List.of(at(2, "refused")), 3));

        var failure = assertThrows(AssertionError.class, () -> history.assertSound(List.of(at(3, "unsent"))));

        for (String violation : List.of("LostWrite", "AbortedRead", "SkippedPull", "Garbled")) {
            assertTrue(failure.getMessage().contains(violation), failure.getMessage());
        }
    }

    private static Observation at(long offset, String body) {
        return new Observation(place(offset), body);
    }

    private static Place place(long offset) {
        return new Place("broker-a", 0, offset);
    }
}
