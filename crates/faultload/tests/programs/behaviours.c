// A target for repeatability tests. Its argument picks a behaviour that a campaign's shortcuts could get wrong.
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

#define FAULTED __attribute__((noipa))

FAULTED unsigned mix(unsigned value) { return value * 2654435761u + (value >> 7); }

/* Longer than the window after a fault, so that what follows is run natively. */
static void dawdle(void) {
    for (volatile int i = 0; i < 40000; i++) {}
}

FAULTED void read_back(void) {
    int file = open("scratch", O_RDWR | O_CREAT | O_TRUNC, 0644);
    unsigned value = 1;
    /* No flip can make so small a counter run for long. */
    for (volatile unsigned char i = 0; i < 8; i++) {
        value = mix(value);
        write(file, &value, sizeof value);
        pread(file, &value, sizeof value, i / 2 * sizeof value);
    }
    dawdle();
    unsigned values[8] = {0};
    read(open("scratch", O_RDONLY), values, sizeof values);
    unlink("scratch");
    printf("%x %x\n", values[3], values[7]);
}

FAULTED void share(void) {
    unsigned value = mix(mix(1));
    int file = open("mapped", O_RDWR | O_CREAT, 0644);
    ftruncate(file, 4096);
    unsigned *one = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, file, 0);
    unsigned *other = mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 0);
    unsigned *nameless = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < 8; i++)
        one[i + 1] += *nameless += mix(other[i] + value);
    munmap(one, 4096), munmap(nameless, 4096);
    dawdle();
    printf("%x\n", mix(mix(other[8])));
}

FAULTED void tell_time(void) {
    for (int round = 0; round < 2; round++) {
        struct timespec now;
        struct timeval day;
        struct stat file;
        unsigned random = 0, device = 0;
        clock_gettime(CLOCK_MONOTONIC, &now), gettimeofday(&day, NULL), getrandom(&random, sizeof random, 0);
        read(open("/dev/urandom", O_RDONLY), &device, sizeof device);
        fstat(creat(round ? "second" : "first", 0644), &file);
        printf("%x %ld %ld %ld %llu\n", mix(now.tv_nsec), day.tv_usec, time(NULL), clock(), __rdtsc());
        printf("%x %x %d %lu %ld %p\n", random, device, getpid(), file.st_ino, file.st_mtim.tv_nsec, (void *)&now);
        sleep(3600);
        dawdle();
    }
}

/* A bad pointer is used only long after it was made. */
FAULTED char *choose(char *text) { return text + 1; }

static void crash_late(void) {
    char *text = choose("some text");
    dawdle();
    putchar(*text);
}

FAULTED unsigned char same(unsigned char value) { return value; }

/* A fault makes it spin, wait for nothing, or make system calls for ever, by the bit that it hits. */
static void hang(void) {
    volatile unsigned char flipped = same(0);
    while (flipped & 0x03) {}
    while (flipped & 0x1c)
        pause();
    while (flipped & 0x20)
        getpid();
    if (flipped & 0x40)
        raise(SIGSTOP);
    puts("done");
}

int main(int count, char **arguments) {
    struct { const char *name; void (*run)(void); } all[] = {
        {"read-back", read_back}, {"share", share}, {"tell-time", tell_time}, {"crash-late", crash_late}, {"hang", hang},
    };
    for (int i = 0; i < 5; i++)
        if (count == 2 && !strcmp(arguments[1], all[i].name))
            return all[i].run(), 0;
    abort();
}
