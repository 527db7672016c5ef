/* Multiplies two matrices of the given size, and prints the sum of each row. */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    long size = argc > 1 ? atol(argv[1]) : 100;
    double *a = malloc(size * size * sizeof *a), *b = malloc(size * size * sizeof *b);
    double *product = malloc(size * size * sizeof *product);
    for (long i = 0; i < size * size; i++) {
        a[i] = (i * 7 % 101) / 3.0;
        b[i] = (i * 13 % 97) / 7.0;
    }
    for (long row = 0; row < size; row++)
        for (long column = 0; column < size; column++) {
            double sum = 0;
            for (long k = 0; k < size; k++)
                sum += a[row * size + k] * b[k * size + column];
            product[row * size + column] = sum;
        }
    for (long row = 0; row < size; row++) {
        double sum = 0;
        for (long column = 0; column < size; column++)
            sum += product[row * size + column];
        printf("%.17g\n", sum);
    }
}
