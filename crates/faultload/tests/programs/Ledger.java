/** A Java target. Most of its heap is one array, all of which affects its output. */
public class Ledger {
    static int length(Object text) {
        try {
            return text.toString().length();
        } catch (NullPointerException missing) {
            return 1;
        }
    }

    public static void main(String[] arguments) {
        long[] entries = new long[1_000_000];
        for (int round = 0; round < 20; round++)
            for (int i = 0; i < entries.length; i++) entries[i] += i + round;
        long hash = 0;
        for (int i = 0; i < entries.length; i++) hash = hash * 31 + entries[i] + length(i % 100_000 == 99_999 ? null : "");
        System.out.println(hash);
        System.out.println(System.nanoTime());
    }
}
