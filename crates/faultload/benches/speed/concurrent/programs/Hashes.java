/** Runs a loop that HotSpot compiles, in two threads. */
public class Hashes extends Thread {
    private final long rounds;
    private long hash;

    Hashes(long seed, long rounds) {
        this.hash = seed;
        this.rounds = rounds;
    }

    @Override
    public void run() {
        for (long round = 0; round < rounds; round++) hash = hash * 31 + (round ^ (hash >>> 7));
    }

    public static void main(String[] arguments) throws InterruptedException {
        long rounds = Long.parseLong(arguments[0]);
        Hashes[] threads = {new Hashes(1, rounds), new Hashes(2, rounds)};
        for (Hashes thread : threads) thread.start();
        for (Hashes thread : threads) {
            thread.join();
            System.out.println(thread.hash);
        }
    }
}
