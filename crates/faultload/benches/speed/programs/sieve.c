/* Sieves the primes below about a million, as many times as the argument says, and prints their count and sum. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    long rounds = argc > 1 ? atol(argv[1]) : 1;
    char *composite = malloc(1000000 + rounds);
    for (long limit = 1000000; limit < 1000000 + rounds; limit++) {
        long count = 0, sum = 0;
        memset(composite, 0, limit);
        for (long number = 2; number < limit; number++) {
            if (composite[number]) continue;
            count++;
            sum += number;
            for (long multiple = number * number; multiple < limit; multiple += number)
                composite[multiple] = 1;
        }
        printf("%ld %ld\n", count, sum);
    }
}
