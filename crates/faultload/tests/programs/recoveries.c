// Correct programs that recover from a failed write with threads, child processes or timers. The argument picks one.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/select.h>
#include <sys/wait.h>
#include <unistd.h>

static _Atomic int is_done;

static int save(const char *path) {
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    return (write(file, "data\n", 5) == 5) & (close(file) == 0);
}

static void *save_after_pauses(void *seconds) {
    while (!save("out")) sleep((long)seconds);
    is_done = 1;
    return NULL;
}

static void *save_and_tell(void *path) {
    while (!save(path)) usleep(1000);
    puts(path);
    return NULL;
}

static void give_up(int signal) { _exit(3); }
static void ignore(int signal) {}

static void die_of(int signal) {
    if (!fork()) raise(signal);
    wait(NULL);
}

int main(int count, char **arguments) {
    const char *job = arguments[1];
    pthread_t one, other;
    if (!strcmp(job, "poll")) {
        pthread_create(&one, NULL, save_after_pauses, (void *)8);
        while (!is_done) usleep(1000);
    } else if (!strcmp(job, "order")) {
        pthread_create(&one, NULL, save_and_tell, "out1"), pthread_create(&other, NULL, save_and_tell, "out2");
        pthread_join(one, NULL), pthread_join(other, NULL);
    } else if (!strcmp(job, "background") || !strcmp(job, "late")) {
        if (!fork()) save_after_pauses((void *)(*job == 'b' ? 2L : 100L));
    } else if (!strcmp(job, "spin")) {
        if (save("out")) return 0;
        pthread_create(&one, NULL, save_after_pauses, NULL);
        while (!is_done) {}
    } else if (!strcmp(job, "watchdog")) {
        signal(SIGALRM, give_up), alarm(5);
        if (!save("out")) for (;;) {}
    } else if (!strcmp(job, "commands")) {
        if (!save("out")) return system("for i in $(seq 100); do /bin/true; done; echo data > out");
    } else if (!strcmp(job, "children")) {
        die_of(SIGTERM);
        if (!save("out")) die_of(SIGUSR1), save("out");
    } else if (!strcmp(job, "select")) {
        struct timeval left = {.tv_usec = 100000};
        signal(SIGALRM, ignore), ualarm(10000, 10000);
        while (select(0, NULL, NULL, NULL, &left) < 0 && errno == EINTR) {}
        save_after_pauses(NULL);
    }
    return 0;
}
