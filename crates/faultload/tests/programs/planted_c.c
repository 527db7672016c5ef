// Bugs in error paths, each with a mended twin: planted_c NAME [mended]. A comment marks the line of each finding.
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool mended;
static const char TEXT[] = "one line of the report\n";

static _Noreturn void die(const char *what) {
    perror(what);
    exit(1);
}

static int open_or_die(const char *path, int flags) {
    int fd = open(path, flags, 0644);
    if (fd < 0) die(path);
    return fd;
}

static void write_or_die(int fd, const char *data, size_t size) {
    for (ssize_t written; size > 0; data += written, size -= written)
        if ((written = write(fd, data, size)) < 0) die("write");
}

static void save_number(long number) {
    FILE *out = fopen("out", "w");
    if (!out || fprintf(out, "%ld\n", number) < 0 || fclose(out)) die("out");
}

// The optimiser turns the last call into a jump, which leaves no frame.
__attribute__((noinline)) void save_report(const char *path) {
    FILE *out = fopen(path, "w");
    if (!out) die(path);
    fputs(TEXT, out);
    if (mended) {
        if (ferror(out) || fclose(out)) die(path);
        return;
    }
    fclose(out); // bug: unchecked_close
}

static void unchecked_close(void) {
    save_report("first");
    save_report("second");
}

static void unchecked_open(void) {
    FILE *in = fopen("in", "r"); // bug: unchecked_open
    if (mended && !in) die("in");
    int first = fgetc(in);
    if (ferror(in)) die("in");
    save_number(first);
}

static void double_free(void) {
    char *volatile buffer = malloc(64);
    int status = 0, fd = open_or_die("in", O_RDONLY);
    if (read(fd, buffer, 1) < 0) { // bug: double_free
        if (!mended) free(buffer);
        status = 1;
        goto out;
    }
    save_number(buffer[0]);
out:
    free(buffer);
    if (status) die("in");
}

static void short_write(void) {
    int fd = open_or_die("out", O_WRONLY | O_CREAT);
    if (mended) write_or_die(fd, TEXT, strlen(TEXT));
    else if (write(fd, TEXT, strlen(TEXT)) < 0) die("out"); // bug: short_write
    if (close(fd)) die("out");
}

static inline long count_bytes(int fd) {
    char buffer[16];
    long total = 0, count;
    while ((count = read(fd, buffer, sizeof buffer)) > 0) total += count; // bug: error_as_end
    if (mended && count < 0) die("in");
    return total;
}

static void error_as_end(void) {
    save_number(count_bytes(open_or_die("in", O_RDONLY)));
}

static void endless_retry(void) {
    int fd = open_or_die("out", O_WRONLY | O_CREAT);
    for (int attempt = 1; write(fd, "x", 1) != 1; attempt++) // bug: endless_retry
        if (mended && attempt == 3) die("out");
    if (close(fd)) die("out");
}

int main(int argc, char **argv) {
    mended = argc > 2;
#define RUN(name) if (!strcmp(argv[1], #name)) return name(), 0
    RUN(unchecked_close);
    RUN(unchecked_open);
    RUN(double_free);
    RUN(short_write);
    RUN(error_as_end);
    RUN(endless_retry);
    return 2;
}
