// Copies `in` to `out`. If `in` cannot be opened, it does what its argument says.
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const char *reaction;
#define IS(name) !strcmp(reaction, name)

static void save(const char *name, const char *mode, const char *text) {
    FILE *file = fopen(name, mode);
    if (!file || fputs(text, file) < 0 || fclose(file)) exit(1);
}

static void leave(int signal) { _exit(3); }

int main(int count, char **arguments) {
    reaction = arguments[1];
    char *volatile line = calloc(64, 1);
    volatile int length = 0;
    FILE *in = fopen("in", "r");
    if (!in && IS("late")) sleep(1);
    if (in && !fgets(line, 64, in)) return 1;
    if (!in) {
        if (IS("double-free")) free(line), free(line);
        if (IS("use-after-free")) return free(line), line[0] = 1, 1;
        if (IS("overflow")) return length = 1 << 30, length *= 4, 1;
        if (IS("catch")) signal(SIGSEGV, leave);
        if (IS("null") || IS("catch")) return *(volatile int *)in;
        if (IS("assert")) assert(in);
        if (IS("abort")) perror("malloc()"), abort();
        if (IS("trap")) __builtin_trap();
        while (IS("wait")) pause();
        if (IS("back-off")) sleep(2);
        for (int turn = 0; IS("long-way") && turn < 100000000; turn++) length++;
        if (IS("spoil-history")) return save("history.log", "w", ""), 1;
        if (IS("truncate")) return save("out", "w", ""), 1;
        if (IS("log")) return save("history.log", "a", "cannot read\n"), 1;
        if (IS("warn")) perror("in");
        if (IS("tell") || IS("tell-and-recover")) puts("error: cannot open the input");
        if (IS("remark")) puts("File in is busy; using the copy");
        if (IS("stray")) puts("total 0");
        if (IS("litter")) save("out.partial", "w", "x");
        strcpy(line, IS("ignore") || IS("warn") || IS("tell") ? "default\n" : "new\n");
    }
    fputs("copying\n", stderr);
    save("out", "w", line);
    if (in || !IS("no-cache")) mkdir("__pycache__", 0755), save("__pycache__/copy.pyc", "w", "compiled");
    chmod("out", in ? 0750 : IS("wider") ? 0755 : IS("unexecutable") ? 0640 : IS("narrower") ? 0700 : 0750);
    if (IS("remark") || IS("stray")) return 0;
    if (in || !IS("mute")) printf("done at 12:00:0%d\n", IS("late") ? (int)(time(0) % 10) : !in && IS("wrong-time"));
    return 0;
}
