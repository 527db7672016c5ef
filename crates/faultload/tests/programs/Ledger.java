import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Date;
import java.util.UUID;

/** A Java target. Most of its heap is one array, all of which affects its output. */
public class Ledger {
    static int length(Object text) {
        try {
            return text.toString().length();
        } catch (NullPointerException missing) {
            return 1;
        }
    }

    public static void main(String[] arguments) throws Exception {
        long[] entries = new long[3_000_000];
        for (int round = 0; round < 10; round++)
            for (int i = 0; i < entries.length; i++) entries[i] += i + round;
        long hash = 0;
        for (int i = 0; i < entries.length; i++) hash = hash * 31 + entries[i] + length(i % 100_000 == 99_999 ? null : "");
        // A PrintStream drops errors, and Files does not.
        System.out.println(hash + " " + new Date() + " " + UUID.randomUUID());
        Files.writeString(Path.of("out"), "written\n");
    }
}
