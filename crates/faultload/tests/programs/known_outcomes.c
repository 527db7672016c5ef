// A target with known outcomes: if a fault changes `guard` during `linger`, it misbehaves as its argument says.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

volatile long guard;
static char block[1 << 20];

__attribute__((noipa)) void linger(void) {
    for (volatile int i = 0; i < 10; i++) {}
}

static void save(const char *name, const char *text) {
    FILE *file = fopen(name, "w");
    fputs(text, file), fclose(file);
}

int main(int count, char **arguments) {
    linger();
    const char *deed = guard && count > 1 ? arguments[1] : "";
#define IS(name) !strcmp(deed, name)
    if (IS("exit")) return 3;
    if (IS("abort")) fputs("the guard has changed\n", stderr), abort();
    if (IS("crash")) *(volatile int *)8 = 0;
    if (IS("spin")) for (;;) {}
    while (IS("flood")) write(1, block, sizeof block);
    if (IS("complain")) fputs("something is odd\n", stderr);
    if (IS("stop-short")) return printf("sum 1.0"), 3;
    if (IS("leak")) return printf("sum 9"), 3;
    if (IS("leak-to-file")) return save("report", "bad"), 3;
    if (IS("leave-temporary")) return save("data.tmp", "rubbish"), 3;
    if (IS("truncate")) return save("data", ""), 3;
    if (IS("remove")) return unlink("data"), 3;

    printf("sum %s\n", IS("round") ? "1.0000001" : IS("miscount") ? "1.5" : "1.0000000");
    printf("took %d ms\n", IS("dally") ? 250 : 3);
    if (!IS("forget")) save("report", IS("misreport") ? "bad\n" : "good\n");
    if (IS("chmod")) chmod("report", 0600);
    if (IS("litter")) save("litter.log", "");
    save("data.tmp", "new\n");
    rename("data.tmp", "data");
    return IS("fail-at-end") ? 3 : 0;
}
