// Prints the microseconds that a process's first bit flip takes in the named region. For any other name, times a mark.
#include "faultload_guard.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// Padding of the data and the code, so that most flips hit something that is not needed to print the result.
char variables[1 << 20];
__asm__(".text\n.fill 1 << 20, 1, 0x90");
char *volatile kept;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(int count, char **words) {
    const char *regions[] = {"code", "static", "heap", "stack"};
    volatile char frame[1 << 16];
    int region = 0, marks = 100000000, grows = count > 2;
    while (region < 4 && strcmp(words[1], regions[region])) {
        region++;
    }
    alarm(10);
    memset(variables, 1, sizeof variables), memset((char *)frame, 1, sizeof frame);
    kept = memset(malloc(4 << 20), 1, 4 << 20);
    faultload_init();
    kept = grows ? malloc(1 << 20) : kept;
    now();
    double start = now();
    for (int mark = 0; region == 4 && mark < marks; mark++) {
        faultload_mark("event");
    }
    if (region == 4 || faultload_flip_in(region)) {
        double taken = (now() - start) / (region == 4 ? marks : 1);
        printf("took %s%s: %f\n", words[1], grows ? ", just after the heap grew" : "", taken);
    }
    return frame[0] == 0;
}
