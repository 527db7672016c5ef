// If its one write fails, it runs away in the manner that its argument names. It gives up at 2.5 GiB of memory.
#define _GNU_SOURCE
#include <cpuid.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>
#include <x86intrin.h>

#define WAY(name) !strcmp(arguments[1], name)

int main(int count, char **arguments) {
    const long size = 32 << 20;
    unsigned a, b, c, d;
    if (write(1, "start\n", 6) == 6) return 0;
    while (WAY("cpuid")) __asm__ volatile("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(0), "c"(0));
    while (WAY("rdtsc")) __rdtsc();
    for (int turn = 0; turn < 80; turn++) {
        if (WAY("mapping") && mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) == MAP_FAILED) return 1;
        if (WAY("memfd") && posix_fallocate(memfd_create("hoard", 0), 0, size)) return 1;
        if (WAY("segment") && shmget(IPC_PRIVATE, size, 0600) < 0) return 1;
    }
    return 99;
}
