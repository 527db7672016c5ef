/* Programs with one race each. The first argument names the race, and a second argument mends it. A comment such as
 * "RACE lost-update" marks the line at which the finding belongs. */
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int is_mended;
static long balance;
static pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER, journal = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_changed = PTHREAD_COND_INITIALIZER;
static volatile int is_ready, tickets;
static int *volatile message;

static void lock_if_mended(void) {
    if (is_mended) pthread_mutex_lock(&accounts);
}

static void unlock_if_mended(void) {
    if (is_mended) pthread_mutex_unlock(&accounts);
}

static void *lose_update(void *is_second) {
    lock_if_mended();
    long seen = *(volatile long *)&balance;
    *(volatile long *)&balance = seen + 10; /* RACE lost-update */
    unlock_if_mended();
    return NULL;
}

static void *publish_early(void *is_second) {
    static int text = 7;
    if (is_second) {
        if (is_ready) assert(*message == 7); /* RACE early-flag */
    } else if (is_mended) {
        message = &text;
        is_ready = 1;
    } else {
        is_ready = 1;
        message = &text;
    }
    return NULL;
}

static void *lock_in_both_orders(void *is_second) {
    int is_reversed = is_second && !is_mended;
    pthread_mutex_lock(is_reversed ? &journal : &accounts);
    pthread_mutex_lock(is_reversed ? &accounts : &journal); /* RACE lock-order */
    balance++;
    pthread_mutex_unlock(&journal);
    pthread_mutex_unlock(&accounts);
    return NULL;
}

static void *lose_wakeup(void *is_second) {
    if (is_second) {
        lock_if_mended();
        is_ready = 1;
        pthread_cond_signal(&has_changed);
        unlock_if_mended();
        return NULL;
    }
    pthread_mutex_lock(&accounts);
    while (!is_ready) pthread_cond_wait(&has_changed, &accounts); /* RACE lost-wakeup */
    pthread_mutex_unlock(&accounts);
    return NULL;
}

/* Both threads spin until both have arrived, which never happens if one arrival is lost. */
static void *spin_at_barrier(void *is_second) {
    lock_if_mended();
    tickets++; /* RACE endless-spin */
    unlock_if_mended();
    while (tickets < 2) __builtin_ia32_pause();
    return NULL;
}

/* The first thread returns with the lock if its write fails. The second needs the lock only if it comes later. */
static void *forget_lock(void *is_second) {
    if (!is_second) usleep(1000);
    pthread_mutex_lock(&journal); /* RACE error-path */
    if (!is_second && write(1, "saved\n", 6) != 6) {
        fputs("warning: cannot save\n", stderr);
        if (!is_mended) return NULL;
    }
    pthread_mutex_unlock(&journal);
    return NULL;
}

/* The update is reached only if the other thread is in the middle of its own work. */
static void *update_when_contended(void *is_second) {
    static volatile int is_inside, is_contended;
    if (is_inside) is_contended = 1;
    is_inside = 1;
    if (is_contended) {
        lock_if_mended();
        int seen = tickets;
        tickets = seen + 1;
        assert(tickets == seen + 1); /* RACE rare-path */
        unlock_if_mended();
    }
    is_inside = 0;
    return NULL;
}

/* This is correct, however long the worker is held back. */
static void *wait_for_worker(void *is_second) {
    for (int round = 0; is_second && round < 2000; round++) tickets++;
    if (is_second) is_ready = 1;
    while (!is_ready) {}
    if (!is_second) assert(tickets == 2000);
    return NULL;
}

/* The parent does not look at how its children end. */
static void *abort_if_late(void *is_second) {
    if (is_second) usleep(1000);
    if (mkdir("claimed", 0777) != 0 && !is_second) abort();
    return NULL;
}

static void *print_in_any_order(void *is_second) {
    return (void *)write(1, is_second ? "pong\n" : "ping\n", 5);
}

static void *count_in_file(void *is_second) {
    char text[16] = "";
    int file = open("counter", O_RDWR);
    if (is_mended) flock(file, LOCK_EX);
    if (pread(file, text, sizeof text - 1, 0) < 0) exit(2);
    sprintf(text, "%d\n", atoi(text) + 1);
    if (pwrite(file, text, strlen(text), 0) < 0) exit(2); /* RACE file */
    close(file);
    return NULL;
}

static long *mapped_counter;

static void *count_in_mapping(void *is_second) {
    if (is_mended) return (void *)__sync_fetch_and_add(mapped_counter, 1);
    long seen = *(volatile long *)mapped_counter;
    *(volatile long *)mapped_counter = seen + 1; /* RACE mapping */
    return NULL;
}

int main(int argc, char **argv) {
    struct {
        const char *name;
        void *(*work)(void *);
        int uses_processes;
    } races[] = {
        {"lost-update", lose_update},  {"early-flag", publish_early},     {"lock-order", lock_in_both_orders},
        {"lost-wakeup", lose_wakeup},  {"endless-spin", spin_at_barrier}, {"error-path", forget_lock},
        {"lines", print_in_any_order}, {"file", count_in_file, 1},        {"mapping", count_in_mapping, 1},
        {"rare-path", update_when_contended}, {"child-abort", abort_if_late, 1}, {"busy-wait", wait_for_worker},
    }, *race = races;
    while (strcmp(race->name, argv[1])) race++;
    is_mended = argc > 2;
    mapped_counter = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_t threads[2];
    for (long i = 0; i < 2; i++) {
        if (!race->uses_processes) {
            pthread_create(&threads[i], NULL, race->work, (void *)i);
        } else if (fork() == 0) {
            race->work((void *)i);
            _exit(0);
        }
    }
    for (int i = 0; i < 2; i++) race->uses_processes ? wait(NULL) : pthread_join(threads[i], NULL);
    printf("%ld\n", balance + *mapped_counter);
}
