// Reserves 512 GiB and works on a few pages of it, for long enough to get checkpoints.
#include <stdio.h>
#include <sys/mman.h>

int main(void) {
    unsigned *cells = mmap(0, 512L << 30, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (cells == MAP_FAILED) return 1;
    unsigned long hash = 0;
    for (int round = 0; round < 100; round++)
        for (long index = 0; index < 4000; index++) hash = hash * 31 + (cells[index % 2 * (100L << 30) + index] += round);
    return printf("%lx\n", hash) < 0;
}
