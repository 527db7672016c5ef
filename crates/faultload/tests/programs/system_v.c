// Uses System V shared memory, a semaphore and a message queue, under one fixed key, and never removes them. It fails
// if they are left from an earlier run. With an argument it only looks for an existing segment.
#include <err.h>
#include <stdio.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <unistd.h>

enum { KEY = 1179407436, CREATE = IPC_CREAT | IPC_EXCL | 0600 };

int main(int argc, char **argv) {
    int segment = shmget(KEY, 4096, argc > 1 ? 0 : CREATE);
    if (segment < 0) err(1, "shmget");
    int semaphore = semget(KEY, 1, CREATE), queue = msgget(KEY, CREATE);
    int *shared = shmat(segment, NULL, 0);
    if (semaphore < 0 || queue < 0 || shared == (void *)-1) err(1, "set-up");
    struct { long kind; int value; } message = {1, 2};
    if (fork() == 0) {
        *shared = 40;
        _exit(msgsnd(queue, &message, sizeof(int), 0) || semop(semaphore, &(struct sembuf){0, 1, 0}, 1));
    }
    message.value = 0;
    if (semop(semaphore, &(struct sembuf){0, -1, 0}, 1) || msgrcv(queue, &message, sizeof(int), 0, 0) < 0) err(1, "wait");
    return *shared + message.value != 42 || puts("42") < 0 || fflush(stdout);
}
