package kerolox.cluster.history;

/** A broken promise, and the events that show it. */
public record Anomaly(Kind kind, String evidence) {
    /** The ways in which a log can fail its clients. */
    public enum Kind {
        /** A message that was acknowledged or read is not at its place in the end. */
        LOST_WRITE,
        /** One offset named two messages. */
        INCONSISTENT_OFFSET,
        /** A message was read although its send was refused. */
        ABORTED_READ,
        /** A message was read that nobody sent. */
        PHANTOM,
        /** A message that was sent once had two places. */
        DUPLICATE,
        /** A pull passed over an offset. */
        SKIPPED_POLL,
        /** A pull went back to an earlier offset. */
        BACKWARD_POLL
    }
}
