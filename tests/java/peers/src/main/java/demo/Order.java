package demo;

import java.io.Serializable;
import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** An argument with nested objects, a cycle, a long string and a decoy "group". */
public final class Order implements Serializable {
  private static final long serialVersionUID = 1;

  private final Date placed = new Date();
  private final BigDecimal total = new BigDecimal("12.50");
  private final HashMap<String, String> labels = new HashMap<>(Map.of("group", "decoy"));
  private final ArrayList<Object> parts =
      new ArrayList<>(List.of(1L << 40, Math.PI, "订单😀".repeat(9000), new int[] {1, 2}));
  private Order parent;

  static Order sample() {
    Order order = new Order();
    Order part = new Order();
    part.parent = order;
    order.parts.add(part);
    return order;
  }
}
