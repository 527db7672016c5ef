import java.net.InetAddress;
import java.net.UnknownHostException;
import java.security.Security;
import java.util.concurrent.locks.LockSupport;

/** Looks up each argument again and again, and prints each result: the address or the resolver's error. */
public class Lookup {
    static void watch(String name) {
        for (; ; LockSupport.parkNanos(200_000_000)) {
            long start = System.nanoTime();
            String result;
            try {
                result = InetAddress.getByName(name).getHostAddress();
            } catch (UnknownHostException error) {
                result = error.getMessage().contains("Temporary failure") ? "Temporary" : "UnknownHost";
            }
            System.out.println(name + " " + result + (System.nanoTime() - start >= 500_000_000 ? " late" : " soon"));
        }
    }

    public static void main(String[] names) {
        Security.setProperty("networkaddress.cache.ttl", "0");
        Security.setProperty("networkaddress.cache.negative.ttl", "0");
        for (var name : names) {
            new Thread(() -> watch(name)).start();
        }
    }
}
