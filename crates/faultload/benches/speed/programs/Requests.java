import faultload.Guard;

/** Prints the microseconds that each bit flip takes or, outside an experiment, that a mark takes. */
public class Requests {
    static long total;

    public static void main(String[] words) {
        long[] cells = new long[1 << 20];
        long start = System.nanoTime();
        if (!Guard.isInExperiment()) {
            for (int mark = 0; mark < 1_000_000_000; mark++) {
                Guard.mark("event");
            }
            System.out.printf("took Java mark: %f%n", (System.nanoTime() - start) / 1e12);
            return;
        }
        Guard.init();
        StringBuilder report = new StringBuilder();
        for (int fault = 0; fault < 10; fault++) {
            start = System.nanoTime();
            boolean landed = fault % 2 == 0 ? Guard.flip(cells) : Guard.flip(Requests.class, "total");
            double taken = (System.nanoTime() - start) / 1e3;
            if (landed) {
                report.append(fault % 2 == 0 ? "took Java array" : "took Java static field");
                report.append(fault < 2 ? ", the first: " : ": ").append(taken).append('\n');
            }
        }
        System.out.print(report);
    }
}
