// Smooths a grid as many times as the argument says, in OpenMP's parallel loops.
#include <stdio.h>
#include <stdlib.h>

#define SIDE 400
static double grid[SIDE][SIDE], next[SIDE][SIDE];

int main(int argc, char **argv) {
    int steps = argc > 1 ? atoi(argv[1]) : 1;
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++) grid[i][j] = (i * 31 + j * 17) % 101;
    for (int step = 0; step < steps; step++) {
#pragma omp parallel for
        for (int i = 1; i < SIDE - 1; i++)
            for (int j = 1; j < SIDE - 1; j++)
                next[i][j] = (grid[i - 1][j] + grid[i + 1][j] + grid[i][j - 1] + grid[i][j + 1]) / 4;
#pragma omp parallel for
        for (int i = 1; i < SIDE - 1; i++)
            for (int j = 1; j < SIDE - 1; j++) grid[i][j] = next[i][j];
    }
    double total = 0;
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++) total += grid[i][j];
    printf("%.6f\n", total);
}
