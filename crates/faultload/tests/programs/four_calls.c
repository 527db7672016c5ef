// Opens a file four times and allocates four times. Its exit status has a bit for each call that failed.
#include <fcntl.h>
#include <stdlib.h>

void *volatile block;

int main(void) {
    int failures = 0;
    for (int turn = 0; turn < 4; turn++) {
        if (open("in", O_RDONLY) < 0) failures |= 1 << turn;
        if (!(block = malloc(8))) failures |= 16 << turn;
    }
    return failures;
}
