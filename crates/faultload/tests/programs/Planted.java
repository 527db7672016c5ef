// Bugs in error paths, each with a mended twin: Planted NAME [mended]. A comment marks the line of each finding.

import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.PrintWriter;
import java.nio.file.Files;
import java.nio.file.Path;

public class Planted {
    static boolean mended;

    static void printWriter() throws IOException {
        PrintWriter out = new PrintWriter("out");
        out.println("one line of the report");
        out.close(); // bug: printWriter
        if (mended && out.checkError()) throw new IOException("out");
    }

    static void ignoredRename() throws IOException {
        Files.writeString(Path.of("draft"), "new settings\n");
        boolean isRenamed = new File("draft").renameTo(new File("kept")); // bug: ignoredRename
        if (mended && !isRenamed) throw new IOException("kept");
    }

    static void put(FileOutputStream out, int value) throws IOException {
        try {
            out.write(value); // bug: hotLoop
        } catch (IOException error) {
            if (mended) throw error;
        }
    }

    // The first loop has the virtual machine compile `put`.
    static void hotLoop() throws IOException {
        try (var sink = new FileOutputStream("/dev/null"); var out = new FileOutputStream("out")) {
            for (int value = 0; value < 300; value++) put(sink, value);
            put(out, 'x');
        }
    }

    public static void main(String[] arguments) throws IOException {
        mended = arguments.length > 1;
        switch (arguments[0]) {
            case "printWriter" -> printWriter();
            case "ignoredRename" -> ignoredRename();
            case "hotLoop" -> hotLoop();
            default -> System.exit(2);
        }
    }
}
