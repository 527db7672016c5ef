// Sends eight bytes to itself over loopback, in the way that its argument names, and prints what arrives.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WAY(name) !strcmp(arguments[1], name)

static void do_nothing(int signal) { (void)signal; }

int main(int count, char **arguments) {
    struct sockaddr_in address = {AF_INET, htons(7100), {htonl(INADDR_LOOPBACK)}};
    int type = WAY("batch") ? SOCK_DGRAM : SOCK_STREAM;
    int server = socket(AF_INET, type, 0), client = socket(AF_INET, type | (WAY("nonblocking") ? SOCK_NONBLOCK : 0), 0);
    char text[9] = "";
    struct iovec halves[2] = {{"abcd", 4}, {"efgh", 4}};
    if (WAY("handler") || WAY("blocked-handler")) sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, 0);
    if (WAY("blocked-handler")) sigblock(sigmask(SIGUSR1));
    if (WAY("ignores-sigpipe")) signal(SIGPIPE, SIG_IGN);
    if (WAY("timeout")) setsockopt(client, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){60}, sizeof(struct timeval));
    if (bind(server, (void *)&address, sizeof address) || (type == SOCK_STREAM && listen(server, 1))) return 1;
    if (connect(client, (void *)&address, sizeof address)) {
        int error = errno;
        if (error != EINPROGRESS) return 2;
        if (poll(&(struct pollfd){client, POLLOUT}, 1, -1) != 1) return 1;
        if (getsockopt(client, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) || error) return error;
    }
    if (WAY("batch")) {
        struct mmsghdr messages[2] = {{{.msg_iov = halves, .msg_iovlen = 1}}, {{.msg_iov = halves + 1, .msg_iovlen = 1}}};
        // This is a mistake: fewer messages may have been sent.
        if (sendmmsg(client, messages, 2, 0) < 0) return 1;
        for (int at = 0; at < 8 && recv(server, text + at, 4, MSG_DONTWAIT) == 4;) at += 4;
    } else {
        struct msghdr message = {.msg_iov = halves, .msg_iovlen = 2};
        int peer = accept(server, 0, 0);
        if (peer < 0) return 1;
        if (sendmsg(client, &message, WAY("nosignal") ? MSG_NOSIGNAL : 0) < 0) return errno;
        if (message.msg_iovlen != 2 || halves[0].iov_len != 4 || close(client)) return 3;
        if (recv(peer, text, 8, MSG_WAITALL) < 0) return 1;
    }
    return puts(text) < 0 || fflush(stdout);
}
