package kerolox.shop;

import java.util.List;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;

/** What the departments have done, in the order in which they did it. */
public class Journal {
    /** One deed. */
    public record Entry(Class<?> department, String orderId, Object detail, long epochMillis) {
    }

    private final Queue<Entry> entries = new ConcurrentLinkedQueue<>();

    void add(Object department, String orderId, Object detail) {
        entries.add(new Entry(department.getClass(), orderId, detail, System.currentTimeMillis()));
    }

    /** The department's entries for the orders whose ids begin with the prefix. */
    public List<Entry> entries(Class<?> department, String prefix) {
        return entries.stream()
            .filter(entry -> entry.department() == department && entry.orderId().startsWith(prefix))
            .toList();
    }
}
