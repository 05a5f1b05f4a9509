package kerolox.cluster.history;

import java.util.List;

/** An answered pull: where it began, what it found, and where the broker said to go on. */
public record Poll(Place from, List<Sighting> found, long next) {
}
