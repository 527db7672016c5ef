// A node for clock faults. Ten times a second, sleeping by each kind of deadline in turn, it prints the wall clock as
// each interface gives it, and then the monotonic clock.
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

static struct timespec soon(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    time.tv_nsec += 100000000;
    time.tv_sec += time.tv_nsec / 1000000000;
    time.tv_nsec %= 1000000000;
    return time;
}

int main(void) {
    pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    for (int round = 0;; round++) {
        struct timespec direct, steady, deadline = soon(round % 3 ? CLOCK_MONOTONIC : CLOCK_REALTIME);
        struct timeval day;
        syscall(SYS_clock_gettime, CLOCK_REALTIME, &direct);
        gettimeofday(&day, NULL);
        clock_gettime(CLOCK_MONOTONIC, &steady);
        int agree = day.tv_sec - direct.tv_sec < 2 && time(NULL) + 1 >= day.tv_sec && day.tv_sec >= direct.tv_sec;
        printf("[%ld.%06ld, %ld.%09ld, %d]\n", day.tv_sec, day.tv_usec, steady.tv_sec, steady.tv_nsec, agree);
        fflush(stdout);
        long expiries;
        if (round % 3 == 0) pthread_cond_timedwait(&never, &lock, &deadline);
        else if (round % 3 == 1) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL);
        else if (timerfd_settime(timer, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value = deadline}, NULL) ||
                 read(timer, &expiries, sizeof expiries) < 0) return 1;
    }
}
