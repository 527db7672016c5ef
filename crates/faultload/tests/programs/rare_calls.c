// Makes system calls that programs seldom make, and exits with the error number of the first that fails.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <linux/sched.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count > 1) {
        struct clone_args child = {.exit_signal = SIGCHLD};
        long pid = syscall(SYS_clone3, &child, sizeof child);
        return pid < 0 ? errno : pid > 0 && wait(0) != pid;
    }
    struct open_how how = {.flags = O_RDWR | O_CREAT, .mode = 0644, .resolve = RESOLVE_BENEATH};
    int out = syscall(SYS_openat2, AT_FDCWD, "out", &how, sizeof how);
    char bytes[16], *page = mmap(0, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (out < 0 || page == MAP_FAILED || getrandom(bytes, sizeof bytes, GRND_NONBLOCK) < 0 || flock(out, LOCK_EX | LOCK_NB) ||
        flock(out, LOCK_UN) || fallocate(out, 0, 0, 4096) || mprotect(page, 4096, PROT_READ))
        return errno;
    // Linux releases a descriptor even if `close` fails.
    int error = close(out) ? errno : 0;
    return fcntl(out, F_GETFD) >= 0 ? 255 : error;
}
