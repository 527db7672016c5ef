// Has several unchecked places, and several calls and callers for each.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static FILE *create(const char *path) {
    FILE *out = fopen(path, "w");
    if (!out) exit(1);
    return out;
}

static void write_rows(FILE *out) {
    for (int row = 0; row < 1000; row++) fprintf(out, "row %d\n", row);
}

// This is one bug, whether it shows in `write_rows` or in `fclose`, and whoever calls it.
static void save_table(const char *path) {
    FILE *table = create(path);
    write_rows(table);
    fclose(table);
}

// These are two bugs in one function.
static void save_index_and_log(void) {
    FILE *index = create("index");
    FILE *log = create("log");
    fputs("index\n", index);
    fputs("log\n", log);
    fclose(index);
    fclose(log);
}

static int make_link(const char *path) {
    return symlink(".", path);
}

int main(void) {
    save_table("a");
    save_table("b");
    save_index_and_log();
    // These are two bugs as well, since the helper does report its errors.
    make_link("current");
    make_link("previous");
    // Nothing closes this stream, so it is written after `main` has returned.
    FILE *summary = fopen("summary", "w");
    if (!summary) return 1;
    fputs("done\n", summary);
}
