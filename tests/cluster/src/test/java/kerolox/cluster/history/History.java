package kerolox.cluster.history;

import static java.util.stream.Collectors.counting;
import static java.util.stream.Collectors.groupingBy;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.stream.Stream;
import kerolox.cluster.history.Send.Outcome;

/** All that the clients of one topic did and saw. Any thread may add to it. */
public final class History {
    private static final int SHOWN = 20;

    private final Collection<Send> sends = new ConcurrentLinkedQueue<>();
    private final Collection<Poll> polls = new ConcurrentLinkedQueue<>();
    private final Collection<Sighting> sightings = new ConcurrentLinkedQueue<>();

    public void add(Send send) {
        sends.add(send);
    }

    public void add(Sighting sighting) {
        sightings.add(sighting);
    }

    /** Leaves out a poll that found nothing and stayed where it was. */
    public void add(Poll poll) {
        if (!poll.found().isEmpty() || poll.next() != poll.from().offset()) {
            polls.add(poll);
            sightings.addAll(poll.found());
        }
    }

    public List<Send> acknowledged() {
        return sends.stream().filter(send -> send.outcome() == Outcome.OK).toList();
    }

    public Map<Outcome, Long> tally() {
        return sends.stream().collect(groupingBy(Send::outcome, TreeMap::new, counting()));
    }

    /** Every broken promise, given all that the topic holds in the end. */
    public List<Anomaly> anomalies(List<Sighting> remaining) {
        return new Checker(sends, polls, sightings, remaining).check();
    }

    public void assertSound(List<Sighting> remaining) {
        List<Anomaly> anomalies = anomalies(remaining);
        assertEquals(List.of(), anomalies.stream().limit(SHOWN).toList(), anomalies.size() + " anomalies");
    }

    public void assertNoSendFailed() {
        var failed = sends.stream().filter(send -> !send.answer().equals("SEND_OK")).limit(SHOWN).toList();
        assertEquals(List.of(), failed, "sends: " + tally());
    }

    /** Writes it for the checker of the simulation, which knows one broker group. */
    public void export(String name, List<Sighting> remaining) throws IOException {
        var lines = Stream.of(
            sends.stream().map(send -> event(send.outcome().name(), send.body(), send.place())),
            sightings.stream().map(seen -> event("READ", seen.body(), seen.place())),
            remaining.stream().map(seen -> event("HELD", seen.body(), seen.place())));
        Path file = Path.of(System.getProperty("run.dir"), name + ".events");
        Files.write(file, lines.flatMap(part -> part).toList());
    }

    private static String event(String kind, String body, Place place) {
        return kind + " " + body + (place == null ? "" : " " + place.queue() + " " + place.offset());
    }

    /** Writes it to the run's directory, an event on each line. */
    public void save(String name) throws IOException {
        var lines = Stream.of(sends, polls, sightings).flatMap(Collection::stream).map(Object::toString);
        Files.write(Path.of(System.getProperty("run.dir"), name + ".history"), lines.toList());
    }
}
