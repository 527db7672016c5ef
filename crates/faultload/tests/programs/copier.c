// A target for failing system calls. It moves `in` to `out`, making only the mistake that its argument names.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

static const char *mistake = "";
static volatile sig_atomic_t too_late;
#define MAKES(name) !strcmp(mistake, name)

static void note(int signal) { too_late = signal; }

__attribute__((noipa)) static void put(int out, char *bytes, long length) {
    while (length > 0) {
        struct iovec halves[2] = {{bytes, length / 4}, {bytes + length / 4, length - length / 4}};
        long written = writev(out, halves, 2);
        if (written < 0 && errno == EINTR && !MAKES("no-retry")) continue;
        if (written < 0 && MAKES("retries-for-ever")) continue;
        if (written < 0 && errno != EINTR && !MAKES("unchecked-write")) exit(1);
        if (written < 0 || MAKES("no-loop")) return;
        if (halves[0].iov_len + halves[1].iov_len != (size_t)length) abort();
        bytes += written, length -= written;
    }
}

int main(int count, char **arguments) {
    mistake = count > 1 ? arguments[1] : "";
    if (!MAKES("no-handler")) sigaction(SIGALRM, &(struct sigaction){.sa_handler = note}, NULL), alarm(5);
    int in = open("in", O_RDONLY), out = open("out", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (in < 0 || out < 0) return 1;
    for (;;) {
        char block[100];
        long length = read(in, block, sizeof block);
        if (length < 0 && errno == EINTR) continue;
        if (length < 0 && !MAKES("error-as-end")) return 1;
        if (length <= 0 || (too_late && MAKES("gives-up"))) break;
        put(out, block, length);
        if (length < 100 && MAKES("short-as-end")) break;
    }
    if (MAKES("early-removal") && unlink("in")) return 1;
    while (MAKES("syncs-again") && fsync(out)) {}
    if (close(out) && !MAKES("unchecked-close")) return 1;
    return !MAKES("early-removal") && unlink("in");
}
