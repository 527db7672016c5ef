// A DNS server at ::1 that knows every name, and a client that keeps one socket to each server in its arguments, as
// nginx does. Ten times a second it asks each for `web`, and prints a line with the response codes.
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

static int open_socket(const char *host, int (*attach)(int, const struct sockaddr *, socklen_t)) {
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM};
    if (getaddrinfo(host, "53", &hints, &found)) _exit(1);
    int made = socket(found->ai_family, SOCK_DGRAM, 0);
    if (attach(made, found->ai_addr, found->ai_addrlen)) _exit(1);
    return made;
}

static void serve(int server) {
    for (;;) {
        unsigned char packet[512];
        struct sockaddr_storage client;
        socklen_t size = sizeof client;
        long length = recvfrom(server, packet, sizeof packet, 0, (struct sockaddr *)&client, &size);
        packet[2] |= 0x80;
        if (length > 0) sendto(server, packet, length, 0, (struct sockaddr *)&client, size);
    }
}

int main(int count, char **words) {
    static const char query[] = "\0\1\1\0\0\1\0\0\0\0\0\0\3web\0\0\1\0\1";
    int server = open_socket("::1", bind), sockets[count];
    if (!fork()) serve(server);
    for (int index = 1; index < count; index++) {
        sockets[index] = open_socket(words[index], connect);
        setsockopt(sockets[index], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){1, 0}, sizeof(struct timeval));
    }
    for (;; usleep(100000)) {
        for (int index = 1; index < count; index++) {
            unsigned char answer[512];
            if (send(sockets[index], query, sizeof query - 1, 0) > 0 && recv(sockets[index], answer, sizeof answer, 0) > 3)
                printf("%d", answer[3] & 15);
            else
                printf(errno == ECONNREFUSED ? "refused" : "silent");
            putchar(index + 1 < count ? ' ' : '\n');
        }
        fflush(stdout);
    }
}
