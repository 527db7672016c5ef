// A node for tests of bit flips in a running service. It repeatedly prints how many bits of a variable are set.
#include <stdio.h>
#include <unistd.h>

volatile unsigned long signal_word;

int main(void) {
    for (;; usleep(20000)) {
        printf("%d bits\n", __builtin_popcountl(signal_word));
        fflush(stdout);
    }
}
