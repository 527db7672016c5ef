// A target for the scheduler of exact mode. Its argument picks how it uses threads, child processes and timers.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* A quarter of `table` is printed at the end, and nothing reads the rest of it, or `spare`. */
unsigned long table[64], spare[64];
static pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t together;
static volatile sig_atomic_t flag;

__attribute__((noipa)) void add_up(volatile long *sum) {
    for (long i = 0; i < 100000; i++) *sum += i;
}

static void *add_up_twice(void *sum) {
    for (int round = 0; round < 2; round++) pthread_barrier_wait(&together), add_up(sum);
    return NULL;
}

__attribute__((noipa)) int report(long sum) {
    for (int i = 0; i < 16; i++) printf("%lx ", table[i]);
    return printf("%ld\n", sum) < 0;
}

static int sum_in_threads(void) {
    long sums[2] = {0};
    pthread_t threads[2];
    pthread_barrier_init(&together, NULL, 2);
    for (int i = 0; i < 2; i++)
        if (pthread_create(&threads[i], NULL, add_up_twice, &sums[i])) return 1;
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    return report(sums[0] + sums[1]);
}

/* Two children add to shared memory under a file lock, and say so through a pipe and through a socket. */
static int sum_in_children(void) {
    long *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int channels[2][2];
    if (shared == MAP_FAILED || pipe(channels[0]) || socketpair(AF_UNIX, SOCK_STREAM, 0, channels[1])) return 1;
    /* These bytes stay unread while the children work. */
    int waiting[2];
    char unread[4] = "";
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, waiting) || write(waiting[0], "a", 1) + write(waiting[0], "b", 1) != 2) return 1;
    for (int i = 0; i < 2; i++) {
        if (!fork()) {
            int lock = open("lock", O_CREAT | O_RDWR, 0644);
            flock(lock, LOCK_EX);
            long sum = *shared;
            usleep(1000), add_up(&sum);
            *shared = sum;
            close(lock);
            _exit(write(channels[i][1], "x", 1) != 1);
        }
        close(channels[i][1]);
    }
    char byte;
    for (int i = 0; i < 2; i++)
        if (read(channels[i][0], &byte, 1) != 1) return 1;
    while (wait(NULL) > 0) {}
    return read(waiting[1], unread, 3) != 2 || puts(unread) < 0 || report(*shared);
}

static void *lock_backwards(void *unused) {
    pthread_mutex_lock(&second), usleep(1000), pthread_mutex_lock(&first);
    return NULL;
}

static void deadlock(void) {
    pthread_t other;
    pthread_create(&other, NULL, lock_backwards, NULL);
    pthread_mutex_lock(&first), usleep(1000), pthread_mutex_lock(&second);
}

static void *raise_flag(void *unused) { return flag = 1, NULL; }
static void on_alarm(int signal) { flag = 1; }

int main(int count, char **arguments) {
    const char *job = arguments[1];
    pthread_t other;
    if (!strcmp(job, "sum")) return sum_in_threads();
    if (!strcmp(job, "children")) return sum_in_children();
    if (!strcmp(job, "deadlock")) deadlock();
    if (!strcmp(job, "deadlock-on-error") && write(1, "a", 1) != 1) deadlock();
    if (!strcmp(job, "recover") && write(1, "a\n", 2) != 2) return system("echo a");
    if (!strcmp(job, "spin")) {
        /* Waits for a thread and then for a timer, without a system call. */
        pthread_create(&other, NULL, raise_flag, NULL);
        while (!flag) {}
        flag = 0;
        signal(SIGALRM, on_alarm);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 2000}}, NULL);
        while (!flag) {}
        return puts("rang") < 0;
    }
    if (!strcmp(job, "vary")) {
        /* Without any fault, one native run in ten prints another digit. */
        struct timespec now;
        long sum = 0;
        pthread_create(&other, NULL, raise_flag, NULL), pthread_join(other, NULL);
        clock_gettime(CLOCK_MONOTONIC, &now);
        for (int i = 0; i < 20; i++) add_up(&sum);
        return printf("%d\n", now.tv_nsec / 1000 % 10 == 0) < 0;
    }
    if (!strcmp(job, "cores")) return printf("%ld\n", sysconf(_SC_NPROCESSORS_ONLN)) < 0;
    return 0;
}
