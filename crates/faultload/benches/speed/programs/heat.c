/* Lets heat spread over a square plate for as many steps as the argument says, and prints each row's temperature. */
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 256 };
static double plates[2][SIDE][SIDE];

int main(int argc, char **argv) {
    long steps = argc > 1 ? atol(argv[1]) : 1;
    for (int row = 0; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++)
            plates[0][row][column] = plates[1][row][column] = (row * 7 + column * column) % 100;
    for (long step = 0; step < steps; step++) {
        double(*old)[SIDE] = plates[step % 2], (*new)[SIDE] = plates[1 - step % 2];
        for (int row = 1; row < SIDE - 1; row++)
            for (int column = 1; column < SIDE - 1; column++)
                new[row][column] =
                    0.25 * (old[row - 1][column] + old[row + 1][column] + old[row][column - 1] + old[row][column + 1]);
    }
    for (int row = 0; row < SIDE; row++) {
        double sum = 0;
        for (int column = 0; column < SIDE; column++)
            sum += plates[steps % 2][row][column];
        printf("%.6f\n", sum / SIDE);
    }
}
