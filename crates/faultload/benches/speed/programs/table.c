/* Fills a table of as many megabytes as the argument says, and prints the sum of a walk through it. */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    unsigned long count = (argc > 1 ? atol(argv[1]) : 1) << 17, *table = malloc(count * sizeof *table), sum = 0;
    for (unsigned long i = 0; i < count; i++)
        table[i] = i * 0x9e3779b97f4a7c15;
    for (unsigned long i = 0; i < count / 64; i++)
        sum += table[(table[i] >> 20) % count];
    printf("%lx\n", sum);
}
