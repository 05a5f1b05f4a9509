package kerolox.shop;

/** Travels as JSON. */
public record Order(String id, String region, int amount) {
}
