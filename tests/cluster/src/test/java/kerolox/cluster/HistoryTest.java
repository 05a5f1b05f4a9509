package kerolox.cluster;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import kerolox.fixture.history.Anomaly;
import kerolox.fixture.history.Anomaly.Kind;
import kerolox.fixture.history.History;
import kerolox.fixture.history.Observation;
import kerolox.fixture.history.Place;
import kerolox.fixture.history.Pull;
import kerolox.fixture.history.Send;
import kerolox.fixture.history.Send.Outcome;
import org.junit.jupiter.api.Test;

/** The checker finds each anomaly in a history made to have it. */
class HistoryTest {
    private final History history = new History();

    @Test
    void anUnknownSendMayBeStoredOrNot() {
        acknowledge(0, "a");
        answer(Outcome.UNKNOWN, "stored");
        answer(Outcome.UNKNOWN, "dropped");
        answer(Outcome.FAIL, "refused");
        history.add(new Pull(place(0), List.of(at(0, "a"), at(1, "stored")), 2));
        assertEquals(List.of(), kinds(at(0, "a"), at(1, "stored")));
    }

    @Test
    void anAcknowledgedMessageMustRemain() {
        acknowledge(0, "a");
        assertEquals(List.of(Kind.LOST_WRITE), kinds());
    }

    @Test
    void aMessageThatWasReadMustRemainAndKeepItsOffset() {
        answer(Outcome.UNKNOWN, "a");
        history.add(at(0, "a"));
        acknowledge(0, "b");
        assertEquals(List.of(Kind.LOST_WRITE, Kind.INCONSISTENT_OFFSET), kinds(at(0, "b")));
    }

    @Test
    void onlyWhatMayHaveBeenStoredIsRead() {
        answer(Outcome.FAIL, "refused");
        assertEquals(List.of(Kind.ABORTED_READ, Kind.PHANTOM), kinds(at(0, "refused"), at(1, "unsent")));
    }

    @Test
    void aMessageIsStoredOnce() {
        acknowledge(1, "a");
        assertEquals(List.of(Kind.DUPLICATE), kinds(at(0, "a"), at(1, "a")));
    }

    @Test
    void pullsNeitherSkipNorGoBack() {
        acknowledge(1, "a");
        history.add(new Pull(place(0), List.of(at(1, "a")), 2));
        history.add(new Pull(place(2), List.of(), 1));
        assertEquals(List.of(Kind.SKIPPED_POLL, Kind.BACKWARD_POLL), kinds(at(1, "a")));
    }

    private void acknowledge(long offset, String body) {
        history.add(new Send(body, Outcome.OK, place(offset), 0, 0, ""));
    }

    private void answer(Outcome outcome, String body) {
        history.add(new Send(body, outcome, null, 0, 0, ""));
    }

    private List<Kind> kinds(Observation... remaining) {
        return history.anomalies(List.of(remaining)).stream().map(Anomaly::kind).toList();
    }

    private static Observation at(long offset, String body) {
        return new Observation(place(offset), body);
    }

    private static Place place(long offset) {
        return new Place("broker-a", 0, offset);
    }
}
