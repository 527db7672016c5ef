/* Counts by backtracking the ways to place ten queens, as many times as the argument says, with one square forbidden. */
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 10 };

static long place(int row, unsigned columns, unsigned left, unsigned right, int forbidden) {
    if (row == SIZE)
        return 1;
    long ways = 0;
    for (int column = 0; column < SIZE; column++) {
        unsigned square = 1u << column;
        if (!((columns | left | right) & square) && row * SIZE + column != forbidden)
            ways += place(row + 1, columns | square, (left | square) << 1, (right | square) >> 1, forbidden);
    }
    return ways;
}

int main(int argc, char **argv) {
    long rounds = argc > 1 ? atol(argv[1]) : 1;
    for (long round = 0; round < rounds; round++)
        printf("%ld\n", place(0, 0, 0, 0, round % (SIZE * SIZE)));
}
