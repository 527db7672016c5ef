// A target for replays. A fault in `source` is latent for a long time, is copied, and much later decides a branch.
#include <stdio.h>

volatile long source = 1, copy, spare;

__attribute__((noipa)) void spin(void) {
    for (volatile int i = 0; i < 300000; i++) {}
}

int main(void) {
    spin();
    copy = source;
    spin();
    if (copy != 1)
        return puts("it went wrong") < 0;
    puts("it is fine");
}
