// Reads optional settings, and saves two files. It ignores errors in `first`, and with -DSECOND_BUG also in `second`.
#include <stdio.h>

static void read_settings(void) {
    FILE *settings = fopen("settings", "r");
    if (settings) fclose(settings);
}

static void save_first(void) {
    FILE *first = fopen("first", "w");
    if (first) fputs("one\n", first), fclose(first);
}

static int save_second(void) {
    FILE *second = fopen("second", "w");
    if (!second) return 1;
    fputs("two\n", second);
    int failed = fclose(second) != 0;
#ifdef SECOND_BUG
    failed = 0;
#endif
    return failed;
}

int main(void) {
    if (save_second()) return 1;
    read_settings();
    save_first();
}
