// Exercises the guard library's C interface. The first argument names the scenario, and the second the guard's way of
// handling errors.
#include "faultload_guard.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAUSE __attribute__((noipa))

static int level = 7;
static unsigned calls;

// Never taken from outside, so that without the guard an optimiser would know the variable's value.
static int assertion(void) {
    level = 7;
    return FAULTLOAD_ASSERT(level, level == 7) ? 0 : 1;
}

static void square(const void *input, void *result) { *(long *)result = *(const long *)input * *(const long *)input; }
static void count(const void *input, void *result) { (void)input, *(unsigned *)result = calls++; }
PAUSE static void poke(void *address) { *(volatile char *)address = 1; }
PAUSE static int descend(int depth) { return depth < 0 ? 0 : descend(depth + 1) * descend(depth + 2); }
static void overflow(void *context) { (void)context, descend(0); }
static void give_up(void *context) { (void)context, abort(); }
static void nested(void *context) { printf("inner %d\n", faultload_attempt(poke, context)), poke(context); }

static void checks(void) {
    long seven = 7, result = 0;
    int votes[] = {1, 2, 2, 3};
    double a[] = {1, 2, 3, 4, 5, 6}, b[] = {0.5, 1, 0.25}, product[2], sum[6];
    uint64_t flow = 0;
    const uint32_t steps[] = {1, 2, 3};
    faultload_step(&flow, 1, faultload_twice(square, &seven, &result, sizeof result));
    faultload_step(&flow, 2, faultload_multiply(a, b, product, 2, 3, 1));
    faultload_step(&flow, 3, faultload_add(a, a, sum, 3, 2));
    const int *winner = faultload_vote(&votes[0], &votes[1], &votes[2], sizeof *votes);
    printf("%d %ld %g %g %g %d\n", faultload_verify(&flow, steps, 3), result, product[0], product[1], sum[5], *winner);
    fflush(stdout);

    unsigned counted = 0;
    a[0] = __builtin_nan("");
    int passed = faultload_twice(count, NULL, &counted, sizeof counted);
    passed += faultload_vote(&votes[0], &votes[1], &votes[3], sizeof *votes) != NULL;
    passed += faultload_multiply(a, b, product, 2, 3, 1);
    passed += faultload_verify(&flow, steps, 3);
    passed += FAULTLOAD_ASSERT(seven, seven < 0);
    faultload_detected("own: check", "two\nlines");
    printf("%d passed\n", passed);
}

static void signals(int handling) {
    char *pages = faultload_map(5000);
    faultload_catch_fatal_signals(handling);
    faultload_set_locked(pages, 5000, true);
    printf("locked %d\n", faultload_attempt(poke, pages + 4999));
    faultload_set_locked(pages, 5000, false);
    printf("unlocked %d\n", faultload_attempt(poke, pages + 4999));
    faultload_unmap(pages, 5000);
    printf("overflow %d\n", faultload_attempt(overflow, NULL));
    printf("abort %d\n", faultload_attempt(give_up, NULL));
    printf("outer %d\n", faultload_attempt(nested, NULL));
    fflush(stdout);
    poke(NULL);
}

PAUSE static int answer(void) { return 42; }

// The process flips its own bits, and tells what it sees afterwards.
static void requests(void) {
    static unsigned char fixed[64];
    unsigned char local[64] = {0}, *allocated = calloc(64, 1), *all[] = {fixed, local, allocated};
    int bits = 0;
    faultload_init();
    for (int index = 0; index < 3; index++) {
        unsigned char *byte = faultload_flip(all[index], 64);
        bits += byte ? __builtin_popcount(all[index][byte - all[index]]) : 0;
    }
    faultload_flip_at(memchr((void *)answer, 42, 16), 0);
    printf("%d bits, answer %d\n", bits, answer());

    // A child that flips a bit anywhere may die of it, so its log has to tell.
    extern char __executable_start, etext, end;
    printf("bounds %lu %lu %lu %lu\n", (size_t)&__executable_start, (size_t)&etext, (size_t)&end, (size_t)local);
    fflush(stdout);
    for (int region = FAULTLOAD_CODE; region <= FAULTLOAD_STACK; region++) {
        if (fork() == 0) {
            alarm(1);
            faultload_flip_in(region);
            _exit(0);
        }
        wait(NULL);
    }
}

int main(int count, char **words) {
    int handling = count < 3 ? FAULTLOAD_STOP : strcmp(words[2], "flush") ? FAULTLOAD_GO_ON : FAULTLOAD_FLUSH_AND_GO_ON;
    faultload_set_handling(handling);
    if (!strcmp(words[1], "assertion")) {
        return assertion();
    } else if (!strcmp(words[1], "checks")) {
        checks();
    } else if (!strcmp(words[1], "signals")) {
        signals(handling);
    } else if (!strcmp(words[1], "killed")) {
        faultload_detected("own", "before the end");
        raise(SIGKILL);
    } else if (!strcmp(words[1], "watchdog")) {
        faultload_watchdog(20000);
        sleep(100);
    } else if (!strcmp(words[1], "requests")) {
        requests();
    } else if (!strcmp(words[1], "miss")) {
        faultload_flip_at(NULL, 0);
    } else {
        for (int round = 0; faultload_is_in_experiment() || round < 3; round++) {
            faultload_mark(round < 10 ? "commit.begin" : "commit");
            usleep(20000);
        }
    }
    return 0;
}
