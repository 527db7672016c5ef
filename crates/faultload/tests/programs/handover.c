// Three threads take turns through a mutex and a condition variable, and then one yields until another has finished.
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static unsigned long turn, hash;
static volatile int finished;

static void *play(void *player) {
    for (int round = 0; round < 4; round++) {
        pthread_mutex_lock(&lock);
        while (turn % 3 != (unsigned long)player) pthread_cond_wait(&changed, &lock);
        hash = hash * 31 + turn++;
        pthread_cond_broadcast(&changed);
        pthread_mutex_unlock(&lock);
    }
    finished = turn == 12;
    return NULL;
}

int main(void) {
    pthread_t others[2];
    for (long i = 0; i < 2; i++) pthread_create(&others[i], NULL, play, (void *)(i + 1));
    play(NULL);
    while (!finished) sched_yield();
    return printf("%lu\n", hash) < 0;
}
