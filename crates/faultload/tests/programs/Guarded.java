import faultload.Guard;

/** Exercises the guard library's Java class, in the way that its first argument names. */
public class Guarded {
    private static long total;
    private double ratio;

    public static void main(String[] words) throws InterruptedException {
        if (words[0].equals("requests")) {
            int[] cells = new int[100];
            Guarded object = new Guarded();
            Guard.flip(cells);
            Guard.flip(Guarded.class, "total");
            Guard.flip(object, "ratio");
            int bits = Long.bitCount(total) + Long.bitCount(Double.doubleToRawLongBits(object.ratio));
            System.out.println(bits + java.util.Arrays.stream(cells).map(Integer::bitCount).sum() + " bits");
            do {
                Guard.mark("commit");
                Thread.sleep(20);
            } while (Guard.isInExperiment());
            return;
        }
        Guard.Handling handling = Guard.Handling.valueOf(words[0]);
        Guard.setHandling(handling);
        Guard.catchFatalErrors(handling);
        Guard.check(total > 0, "the total is positive");
        System.err.println("after the check");
        Thread thread = new Thread(() -> System.out.println(1 / total));
        thread.start();
        thread.join();
        System.out.println(Guard.attempt(() -> System.out.println(words[9])));
    }
}
