// A server that keeps one note in a file, and its clients, which talk to it over a Unix socket.
//
//   serve     Starts the server. It fails if an earlier server's files are there, and logs what differs in every run.
//   careful   Sends a note, and checks every call.
//   careless  Sends a note, but ignores a write that fails.
//   list      Prints the server's note.
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static const struct sockaddr_un address = {AF_UNIX, "socket"};

static void serve(int listener) {
    if (bind(listener, (const struct sockaddr *)&address, sizeof address) || listen(listener, 8)) err(1, "listen");
    int notes = open("notes", O_RDWR | O_CREAT | O_EXCL, 0644), log = open("server.log", O_WRONLY | O_CREAT, 0644);
    if (notes < 0 || log < 0) err(1, "open");
    for (int client; (client = accept(listener, NULL, NULL)) >= 0; close(client)) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        for (int i = 0; i < 3; i++) dprintf((int[]){1, 2, log}[i], "serving at %ld\n", now.tv_nsec);
        char text[64];
        ssize_t length = recv(client, text, sizeof text, MSG_WAITALL);
        if (length > 0 && pwrite(notes, text, length, 0) != length) err(1, "pwrite");
        send(client, text, pread(notes, text, sizeof text, 0), MSG_NOSIGNAL);
    }
}

int main(int argc, char **argv) {
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    if (argc < 2 || connection < 0) err(1, "socket");
    if (!strcmp(argv[1], "serve")) serve(connection);
    if (connect(connection, (const struct sockaddr *)&address, sizeof address)) err(1, "connect");
    int is_listing = !strcmp(argv[1], "list");
    for (const char *rest = is_listing ? "" : "the whole note"; *rest;) {
        ssize_t sent = write(connection, rest, strlen(rest));
        if (sent < 0 && !strcmp(argv[1], "careless")) break;
        if (sent < 0) err(1, "write");
        rest += sent;
    }
    char reply[64];
    ssize_t length = shutdown(connection, SHUT_WR) ? -1 : recv(connection, reply, sizeof reply, MSG_WAITALL);
    if (length < 0) err(1, "reply");
    return is_listing && write(1, reply, length) != length;
}
