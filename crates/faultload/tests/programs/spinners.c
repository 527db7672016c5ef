// A target for what translated code does without the tracer. Its output shows the whole schedule and the virtual time.
#define _GNU_SOURCE
#include <fenv.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 3, ROUNDS = 120 };
static volatile long turn;
static volatile unsigned long history;
static __thread volatile unsigned long own;
static char *pages;

static void note(unsigned long value) { history = history * 31 + value; }

static void read_clock(void *result) {
    long status = syscall(SYS_clock_gettime, CLOCK_MONOTONIC, result);
    note(status ? 1 : ((struct timespec *)result)->tv_nsec);
}

/* Makes the calls that can be answered inline, and similar ones that cannot. Some rounds use up a time slice. */
static void make_calls(long round) {
    int word;
    for (int i = 0; i < (round % 9 ? 2 : 300); i++) note(syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1));
    if (round % 20 == 3) {
        for (int i = 0; i < 100; i++) read_clock(pages), note(write(1, ".", 1));
        read_clock(pages + 4088), read_clock(pages + 4096), read_clock(pages + 8192), read_clock(NULL);
        note(syscall(SYS_futex, (char *)&word + 1, FUTEX_WAKE_PRIVATE, 1));
    }
}

/* Takes turns with the others, and keeps a rounding mode, a vector register, a variable and a signal mask of its own. */
__attribute__((noipa)) void *take_turns(void *argument) {
    long number = (long)argument;
    double sum = 0;
    sigset_t mask, old;
    fesetround((int[]){FE_TONEAREST, FE_UPWARD, FE_DOWNWARD}[number]);
    for (long round = 0; round < ROUNDS; round++) {
        while (turn % THREADS != number) __builtin_ia32_pause(), sum += 0.1, note(number), own++;
        make_calls(round);
        if (round % 40 == 10 + 2 * number || round % 40 == 15) {
            sigemptyset(&mask);
            if (round % 40 != 15) sigaddset(&mask, SIGUSR1 + number);
            pthread_sigmask(SIG_SETMASK, &mask, &old);
            note(*(unsigned long *)&old);
        }
        turn++;
    }
    printf("%a %lu\n", sum, own);
    return NULL;
}

/* A loop over registers, which misses its end if a fault hits its counter. */
__attribute__((noipa)) unsigned long mix(unsigned long hash) {
    __asm__("xor %%ecx, %%ecx; 1: lea (%0,%0,4), %0; xor %%rcx, %0; add $3, %%rcx; cmp $300000, %%rcx; jne 1b"
            : "+r"(hash) : : "rcx", "cc");
    return hash;
}

static void *run_mix(void *unused) { return history = mix(1), NULL; }

/* Exits with a status that depends on how far the interrupted loop has come. */
static void on_signal(int signal, siginfo_t *info, void *context) {
    _exit(10 + ((ucontext_t *)context)->uc_mcontext.gregs[REG_RCX] % 101);
}

int main(int count, char **arguments) {
    const char *job = arguments[1];
    pthread_t threads[THREADS];
    if (!strcmp(job, "turns")) {
        /* The first page is writable, the second is read-only, and the third is not mapped. */
        pages = mmap(NULL, 3 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (long i = 1; i < THREADS; i++) pthread_create(&threads[i], NULL, take_turns, (void *)i);
        mprotect(pages + 4096, 4096, PROT_READ), munmap(pages + 8192, 4096);
        take_turns(0);
        for (int i = 1; i < THREADS; i++) pthread_join(threads[i], NULL);
        read_clock(pages);
    } else {
        /* Waits for the loop for ever, gives up after a while, or sends its thread a signal then. */
        struct timespec deadline = {time(NULL) + 2, 0};
        sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, NULL);
        pthread_create(threads, NULL, run_mix, NULL);
        if (pthread_timedjoin_np(threads[0], NULL, strcmp(job, "wait") ? &deadline : NULL)) {
            if (!strcmp(job, "give-up")) return 3;
            pthread_kill(threads[0], SIGUSR1), pthread_join(threads[0], NULL);
        }
    }
    return printf("%lx\n", history) < 0;
}
