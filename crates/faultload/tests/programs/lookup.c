/* Looks up one name again and again, and prints each result: the address or the resolver's error. */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **words) {
    for (;; usleep(200000)) {
        struct addrinfo *found;
        double start = now();
        int error = getaddrinfo(words[1], NULL, NULL, &found);
        const char *result = error == EAI_NONAME ? "EAI_NONAME" : error == EAI_AGAIN ? "EAI_AGAIN" : "other";
        if (!error) {
            result = inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr);
            freeaddrinfo(found);
        }
        printf("%s %s %s\n", words[1], result, now() - start >= 0.5 ? "late" : "soon");
        fflush(stdout);
    }
}
