package kerolox.cluster.history;

import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import kerolox.cluster.history.Anomaly.Kind;
import kerolox.cluster.history.Send.Outcome;

/** Finds the anomalies in a finished history, in which no body was sent twice. */
final class Checker {
    private final Map<String, Send> sends = new HashMap<>();
    private final Collection<Poll> polls;
    private final Set<Sighting> remaining;
    /** Whatever an acknowledgement or a read has said about a place. */
    private final Set<Sighting> claims = new LinkedHashSet<>();
    private final List<Anomaly> anomalies = new ArrayList<>();

    Checker(Collection<Send> sends, Collection<Poll> polls, Collection<Sighting> seen, List<Sighting> end) {
        this.polls = polls;
        this.remaining = new HashSet<>(end);
        for (Send send : sends) {
            this.sends.put(send.body(), send);
            if (send.outcome() == Outcome.OK) {
                claims.add(new Sighting(send.place(), send.body()));
            }
        }
        claims.addAll(seen);
        claims.addAll(end);
    }

    List<Anomaly> check() {
        claims.forEach(this::checkFate);
        checkUniqueness();
        polls.forEach(this::checkContinuity);
        return anomalies;
    }

    private void checkFate(Sighting claim) {
        Send send = sends.get(claim.body());
        if (send == null) {
            report(Kind.PHANTOM, claim);
        } else if (send.outcome() == Outcome.FAIL) {
            report(Kind.ABORTED_READ, claim, send);
        } else if (!remaining.contains(claim)) {
            report(Kind.LOST_WRITE, claim, send);
        }
    }

    private void checkUniqueness() {
        var byPlace = new HashMap<Place, Sighting>();
        var byBody = new HashMap<String, Sighting>();
        for (Sighting claim : claims) {
            Sighting rival = byPlace.putIfAbsent(claim.place(), claim);
            if (rival != null) {
                report(Kind.INCONSISTENT_OFFSET, rival, claim);
            }
            Sighting twin = byBody.putIfAbsent(claim.body(), claim);
            if (twin != null) {
                report(Kind.DUPLICATE, twin, claim);
            }
        }
    }

    private void checkContinuity(Poll poll) {
        long expected = poll.from().offset();
        for (Sighting sighting : poll.found()) {
            checkStep(poll, expected, sighting.place().offset());
            expected = sighting.place().offset() + 1;
        }
        checkStep(poll, expected, poll.next());
    }

    private void checkStep(Poll poll, long expected, long actual) {
        if (actual != expected) {
            Kind kind = actual > expected ? Kind.SKIPPED_POLL : Kind.BACKWARD_POLL;
            report(kind, "a pull from " + poll.from() + " gave " + actual + " in place of " + expected);
        }
    }

    private void report(Kind kind, Object... evidence) {
        anomalies.add(new Anomaly(kind, List.of(evidence).toString()));
    }
}
