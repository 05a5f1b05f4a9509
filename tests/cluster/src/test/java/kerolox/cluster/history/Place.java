package kerolox.cluster.history;

/** One offset of one queue. */
public record Place(String broker, int queue, long offset) {
    @Override
    public String toString() {
        return broker + "/" + queue + "@" + offset;
    }
}
