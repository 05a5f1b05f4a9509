package kerolox.cluster.history;

/** One attempt to send a body. Only a success has a place. Times are {@link System#nanoTime}. */
public record Send(String body, Outcome outcome, Place place, long began, long ended, String answer) {
    /** What the producer may conclude: stored, definitely not stored, or either. */
    public enum Outcome { OK, FAIL, UNKNOWN }
}
