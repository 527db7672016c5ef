// A target whose guard detects an error long after the fault. It prints a balance, and compares it with a copy only
// after a long loop. Its argument is the guard's way of handling errors, or "vote".
#include "faultload_guard.h"
#include <stdio.h>
#include <string.h>

volatile long balance = 1000;

__attribute__((noipa)) void begin(void) {}

int main(int count, char **words) {
    long copy = 1000, seen;
    faultload_set_handling(count > 1 ? FAULTLOAD_GO_ON : FAULTLOAD_STOP);
    begin();
    for (volatile int round = 0; round < 100000; round++) {}
    seen = balance;
    if (count > 1 && !strcmp(words[1], "vote")) {
        seen = *(const long *)faultload_vote(&seen, &copy, &copy, sizeof copy);
    } else if (seen != copy) {
        faultload_detected("audit", "the balance differs from its copy");
    }
    printf("%ld\n", seen);
}
