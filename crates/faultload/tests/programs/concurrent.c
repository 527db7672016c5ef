// A target for timed mode. By default it runs two threads and prints values that could differ from run to run, such as
// the time and random bytes. Its argument picks another behaviour, such as forking or running generated code.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

unsigned long printed[64], spare[64];
static sigjmp_buf safety;

static void recover(int signal) { siglongjmp(safety, signal); }

__attribute__((noipa)) void *add_up(void *sum) {
    for (long i = 0; i < 20000000; i++) *(volatile long *)sum += i;
    return NULL;
}

static void work(void) {
    /* Handles a SIGSEGV of its own, as a Java virtual machine does for a null pointer. */
    signal(SIGSEGV, recover);
    if (!sigsetjmp(safety, 1)) *(volatile int *)8 = 0;
    signal(SIGSEGV, SIG_DFL);
    static long sums[2];
    pthread_t other;
    pthread_create(&other, NULL, add_up, &sums[0]);
    add_up(&sums[1]);
    pthread_join(other, NULL);
    unsigned long random[2], all = 0;
    getrandom(random, 8, 0), read(open("/dev/urandom", O_RDONLY), random + 1, 8);
    struct timespec now;
    struct stat file;
    clock_gettime(CLOCK_REALTIME, &now), fstat(creat("made", 0644), &file);
    for (int i = 0; i < 64; i++) all ^= printed[i];
    printf("%ld %ld %lx %lx %lx %ld.%ld %ld %d\n", sums[0], sums[1], all, random[0], random[1], now.tv_sec, now.tv_nsec,
           file.st_mtim.tv_nsec, getpid());
    fflush(stdout);
    _exit(0);
}

int main(int count, char **arguments) {
    const char *job = count > 1 ? arguments[1] : "";
    if (!strcmp(job, "generate")) {
        /* mov ecx, 50000000; dec ecx; jnz back; ret */
        void *code = mmap(NULL, 4096, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        ((void (*)(void))memcpy(code, "\xb9\x80\xf0\xfa\x02\xff\xc9\x75\xfc\xc3", 10))();
        return puts("done") < 0;
    }
    if (!strcmp(job, "wait")) {
        /* Waits until a date, which must come although it is not the real one. */
        struct timespec start, now;
        clock_gettime(CLOCK_REALTIME, &start);
        struct timespec then = {start.tv_sec + (start.tv_nsec + 50000000) / 1000000000, (start.tv_nsec + 50000000) % 1000000000};
        pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
        pthread_mutex_lock(&lock);
        do {
            pthread_mutex_timedlock(&lock, &then), clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &then, NULL);
            clock_gettime(CLOCK_REALTIME, &now);
        } while (now.tv_sec == start.tv_sec && now.tv_nsec < start.tv_nsec + 50000000);
        return puts("woken") < 0;
    }
    if (!strcmp(job, "fork-bomb")) {
        long sum = 0;
        add_up(&sum);
        for (int i = 0; i < 64; i++)
            while (spare[i])
                if (!fork()) pause();
        return puts("barren") < 0;
    }
    if (!strcmp(job, "replace")) {
        /* Writes through a temporary file whose name differs in every run, and retries a failed write once. */
        struct timespec now;
        char name[32];
        clock_gettime(CLOCK_MONOTONIC, &now), sprintf(name, "new%09ld", now.tv_nsec);
        int out = creat(name, 0644);
        return (write(out, "text", 4) != 4 && write(out, "text", 4) != 4) || rename(name, "out");
    }
    if (!strcmp(job, "many-reads")) {
        char byte;
        for (int i = 0, zeros = open("/dev/zero", O_RDONLY); i < 60000; i++) read(zeros, &byte, 1);
        return read(open(arguments[0], O_RDONLY), &byte, 1) != 1;
    }
    if (!strcmp(job, "watch")) return inotify_init() >= 0 || write(1, "blind", 5) != 5;
    if (!strcmp(job, "reap")) {
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = recover}, NULL);
        int sleeper = fork();
        if (!sleeper) pause();
        int polled = waitpid(sleeper, NULL, WNOHANG);
        return kill(sleeper, SIGPIPE) || polled || wait(NULL) < 0;
    }
    if (!strcmp(job, "call")) {
        /* Prints which sockets it can connect to: its own, and one that was there before it started. */
        struct sockaddr_un own = {AF_UNIX, "own"}, old = {AF_UNIX, "old"};
        int server = socket(AF_UNIX, SOCK_STREAM, 0);
        bind(server, (void *)&own, sizeof own), listen(server, 1);
        for (struct sockaddr_un *to = &own; to; to = to == &own ? &old : NULL)
            if (!connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)to, sizeof *to)) puts(to->sun_path);
        return 0;
    }
    work();
}
