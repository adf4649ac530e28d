import java.io.*;
import java.lang.reflect.*;
import java.math.BigDecimal;
import java.time.LocalDateTime;
import java.util.*;
import java.util.concurrent.ConcurrentHashMap;
import java.util.zip.*;

/** Writes the `jdk-*.ser` files and `order.zip`. Run `java Samples.java` in this directory, on Java 17 or later. */
public class Samples {
    enum Status { UNPAID }

    static class Entity implements Serializable {
        Long orderId = 738529527931269425L;
    }

    record Line(long id, String sku, Order order) implements Serializable {}

    static class Handler implements InvocationHandler, Serializable {
        public Object invoke(Object proxy, Method method, Object[] arguments) { return null; }
    }

    static class Order extends Entity {
        int id = 7;
        boolean gift = true;
        char grade = 'A';
        double weight = 1.5;
        Status status = Status.UNPAID;
        BigDecimal total = new BigDecimal("19.90");
        LocalDateTime created = LocalDateTime.of(2027, 1, 2, 10, 30);
        String buyer = "\u5f20\u0000\ud83c\udf75";
        byte[] signature = {1, 2, 3};
        String[][] notes = {{"ring", null}, {"twice"}};
        Class<?> type = String.class;
        Set<Status> seen = EnumSet.of(Status.UNPAID);
        List<String> tags = List.of("tea");
        List<Line> lines = new ArrayList<>(List.of(new Line(-3, "TEA-1", this)));
        Object lazy = Proxy.newProxyInstance(null, new Class<?>[] {Runnable.class}, new Handler());
    }

    record Both(long id, String orderSn) implements Serializable {}

    static class Base implements Serializable {
        Long id;
    }

    static class Shadowing extends Base {
        Long id = 1001L;
    }

    static class Loop implements Serializable {
        String pattern = "order.created";
        Loop data = this;
    }

    static void write(String name, Object value) throws IOException {
        try (ObjectOutputStream out = new ObjectOutputStream(new FileOutputStream("jdk-" + name + ".ser"))) {
            out.writeObject(value);
        }
    }

    public static void main(String[] arguments) throws IOException {
        Map<String, Object> map = Map.of("orderId", 1001L);
        write("order", new Order());
        write("both", new Both(7, "A1001"));
        write("shadowing", new Shadowing());
        write("loop", new Loop());
        write("linked-hash-map", new LinkedHashMap<>(map));
        write("tree-map", new TreeMap<>(map));
        write("hashtable", new Hashtable<>(map));
        write("concurrent-map", new ConcurrentHashMap<>(map));
        write("uuid", UUID.fromString("f23e4567-e89b-12d3-a456-426614174000"));
        write("unicode", "\u8ba2\u5355\u00e9\ud83c\udf75");
        write("json", "{\"orderId\":\"A1001\"}");
        write("double", 7.385295279312694e17);
        write("enum", Status.UNPAID);
        try (var zip = new ZipOutputStream(new FileOutputStream("order.zip"))) {
            zip.putNextEntry(new ZipEntry("amqp"));
            zip.write("{\"order_id\":\"zip\"}".getBytes());
        }
    }
}
