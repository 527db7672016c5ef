package faultload;

import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.lang.reflect.Array;
import java.lang.reflect.Field;
import java.nio.charset.StandardCharsets;
import java.util.SplittableRandom;

/**
 * Lets a Java program report detected errors to faultload, trigger an experiment's faults, and flip its own bits. It
 * needs no native library. See docs/guard.md.
 */
public final class Guard {
    /** What the program does when an error has been detected. */
    public enum Handling {
        /** Flush the log and exit with {@link #STOPPED}. No shutdown hook runs, so no buffered output escapes. */
        STOP,
        /** Write the report to stderr, and then continue. */
        FLUSH_AND_GO_ON,
        /** Continue at once. The report is written at the next flush, so a crash before then loses it. */
        GO_ON,
    }

    /** The exit status of a program that was stopped because it detected an error. */
    public static final int STOPPED = 70;

    private static final int MAX_DEFERRED_LENGTH = 16 << 10;
    private static final FileOutputStream STDERR = new FileOutputStream(FileDescriptor.err);
    /** The source of random bits, or null outside an experiment. As it is final, the JIT compiler can drop marks. */
    private static final SplittableRandom RANDOM = seededRandom(System.getenv("FAULTLOAD_SEED"));
    private static final StringBuilder deferredLog = new StringBuilder();
    private static volatile Handling handling = Handling.STOP;
    private static boolean flushesAtExit;
    /** A static and an instance field that {@link #init} flips in order to load the reflection classes. */
    private static long staticScratch;
    private long scratch;

    private Guard() {}

    /** Returns whether the program is a node of an experiment. If not, marks and requests for faults do nothing. */
    public static boolean isInExperiment() {
        return RANDOM != null;
    }

    /** Triggers the experiment's faults whose on_mark is this name, and returns without waiting for them. */
    public static void mark(String name) {
        if (RANDOM != null) {
            send(line("mark", name, ""));
        }
    }

    /** Makes the first fault nearly as quick as the later ones, by loading the classes that it needs. */
    public static void init() {
        if (RANDOM == null) {
            return;
        }
        try {
            Guard scratch = new Guard();
            for (Field field : new Field[] {field(Guard.class, "staticScratch"), field(Guard.class, "scratch")}) {
                field.setAccessible(true);
                field.set(scratch, flipped(field.get(scratch), width(field.getType()) - 1));
            }
            long[] cells = {0};
            Array.set(cells, Array.getLength(cells) - 1, Array.get(cells, 0));
            send(describe("heap", new StringBuilder(), 0).substring(0, 0));
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException(error);
        }
    }

    /** Flips a random bit of an array of primitives. Returns false outside an experiment, or if that failed. */
    public static boolean flip(Object array) {
        if (RANDOM == null) {
            return false;
        }
        try {
            int index = below(Array.getLength(array));
            Object old = Array.get(array, index);
            int bit = below(width(array.getClass().getComponentType()));
            Array.set(array, index, flipped(old, bit));
            return report("heap", new StringBuilder("element ").append(index), bit);
        } catch (RuntimeException error) {
            return missed("heap", "it is no array of primitives, or an empty one", error);
        }
    }

    /**
     * Flips a random bit of an object's primitive field, or of a static field if the owner is a class. Returns false
     * outside an experiment, or if that failed.
     */
    public static boolean flip(Object owner, String name) {
        if (RANDOM == null) {
            return false;
        }
        String region = owner instanceof Class<?> ? "static" : "heap";
        try {
            Field field = field(owner instanceof Class<?> ? (Class<?>) owner : owner.getClass(), name);
            field.setAccessible(true);
            int bit = below(width(field.getType()));
            field.set(owner, flipped(field.get(owner), bit));
            return report(region, new StringBuilder(name), bit);
        } catch (ReflectiveOperationException | RuntimeException error) {
            return missed(region, "it has no such primitive field that can be changed", error);
        }
    }

    /** Sets what the program does after each error that is detected from this point on. */
    public static void setHandling(Handling chosen) {
        handling = chosen;
    }

    /** Reports an error that the program's own mechanism has found. Returns only if the handling is to continue. */
    public static void detected(String mechanism, String detail) {
        handle(handling, mechanism, detail);
    }

    /** An executable assertion, which unlike assert is always enabled. Returns the condition. */
    public static boolean check(boolean condition, String what) {
        if (!condition) {
            detected("assertion", what);
        }
        return condition;
    }

    /**
     * Reports uncaught exceptions as detected errors. They are how the virtual machine delivers a fatal signal in Java
     * code. If the handling is to continue, only the affected thread ends.
     */
    public static void catchFatalErrors(Handling chosen) {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> handle(chosen, "exception", error.toString()));
    }

    /** Runs the body, reports whatever it throws as a detected error, and returns whether it completed. */
    public static boolean attempt(Runnable body) {
        try {
            body.run();
            return true;
        } catch (RuntimeException | Error error) {
            detected("exception", error.toString());
            return false;
        }
    }

    /** Writes the reports that GO_ON has deferred. A normal exit does so too. */
    public static synchronized void flush() {
        send(deferredLog.toString());
        deferredLog.setLength(0);
    }

    private static synchronized void handle(Handling policy, String mechanism, String detail) {
        deferredLog.append(line("detected", mechanism, detail));
        if (policy != Handling.GO_ON || deferredLog.length() > MAX_DEFERRED_LENGTH || !willFlushAtExit()) {
            flush();
        }
        if (policy != Handling.GO_ON && policy != Handling.FLUSH_AND_GO_ON) {
            Runtime.getRuntime().halt(STOPPED);
        }
    }

    private static boolean willFlushAtExit() {
        try {
            if (!flushesAtExit) {
                Runtime.getRuntime().addShutdownHook(new Thread(() -> {
                    setNoLaterFlush();
                    flush();
                }));
                flushesAtExit = true;
            }
            return true;
        } catch (IllegalStateException exiting) {
            return false;
        }
    }

    private static synchronized void setNoLaterFlush() {
        flushesAtExit = false;
    }

    private static SplittableRandom seededRandom(String seed) {
        try {
            return seed == null ? null : new SplittableRandom(Long.parseUnsignedLong(seed));
        } catch (NumberFormatException other) {
            return null;
        }
    }

    private static synchronized int below(int limit) {
        return RANDOM.nextInt(limit);
    }

    private static Field field(Class<?> type, String name) throws NoSuchFieldException {
        try {
            return type.getDeclaredField(name);
        } catch (NoSuchFieldException absent) {
            if (type.getSuperclass() == null) {
                throw absent;
            }
            return field(type.getSuperclass(), name);
        }
    }

    private static int width(Class<?> type) {
        if (!type.isPrimitive()) {
            throw new IllegalArgumentException(type.getName());
        }
        return type == boolean.class ? 1
            : type == byte.class ? 8
            : type == short.class || type == char.class ? 16
            : type == int.class || type == float.class ? 32 : 64;
    }

    private static Object flipped(Object value, int bit) {
        if (value instanceof Boolean) return !(Boolean) value;
        if (value instanceof Byte) return (byte) ((Byte) value ^ 1 << bit);
        if (value instanceof Short) return (short) ((Short) value ^ 1 << bit);
        if (value instanceof Character) return (char) ((Character) value ^ 1 << bit);
        if (value instanceof Integer) return (Integer) value ^ 1 << bit;
        if (value instanceof Long) return (Long) value ^ 1L << bit;
        if (value instanceof Float) return Float.intBitsToFloat(Float.floatToRawIntBits((Float) value) ^ 1 << bit);
        return Double.longBitsToDouble(Double.doubleToRawLongBits((Double) value) ^ 1L << bit);
    }

    // These two methods avoid joining strings with +, whose first use takes milliseconds.
    private static boolean report(String region, StringBuilder location, int bit) {
        send(describe(region, location, bit));
        return true;
    }

    private static String describe(String region, StringBuilder location, int bit) {
        StringBuilder line = new StringBuilder("faultload-guard: flipped ").append(region).append(": ");
        return line.append(location).append(" bit ").append(bit).append('\n').toString();
    }

    /** Logs that a requested fault could not be injected, which fails the experiment. */
    private static boolean missed(String region, String why, Exception error) {
        send(line("missed", region, why + " (" + error + ")"));
        return false;
    }

    private static String line(String event, String name, String detail) {
        StringBuilder line = new StringBuilder("faultload-guard: ").append(event).append(' ');
        appendTruncated(line, name == null || name.isEmpty() ? "unnamed" : name.replace(':', '.'), 64);
        appendTruncated(line.append(": "), detail == null ? "" : detail, 160);
        return line.append('\n').toString();
    }

    private static void appendTruncated(StringBuilder line, String text, int bytesLeft) {
        for (int index = 0; index < text.length(); ) {
            int letter = text.codePointAt(index);
            bytesLeft -= letter < 0x80 ? 1 : letter < 0x800 ? 2 : letter < 0x10000 ? 3 : 4;
            if (bytesLeft < 0) {
                return;
            }
            line.appendCodePoint(Character.isISOControl(letter) ? ' ' : letter);
            index += Character.charCount(letter);
        }
    }

    private static void send(String text) {
        try {
            STDERR.write(text.getBytes(StandardCharsets.UTF_8));
        } catch (IOException closed) {
            // There is nowhere else to report that stderr is closed.
        }
    }
}
