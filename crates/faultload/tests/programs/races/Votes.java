/** Threads count votes. They take a lock only if an argument mends the program. */
public class Votes extends Thread {
    static int votes;
    static boolean isMended;

    static void count() {
        votes++; // RACE
    }

    @Override
    public void run() {
        for (int i = 0; i < 5; i++) {
            if (isMended) {
                synchronized (Votes.class) {
                    count();
                }
            } else {
                count();
            }
        }
    }

    public static void main(String[] arguments) throws InterruptedException {
        isMended = arguments.length > 0;
        Thread[] tellers = {new Votes(), new Votes()};
        for (Thread teller : tellers) teller.start();
        for (Thread teller : tellers) teller.join();
        System.out.println(votes);
    }
}
