// A target for `faultload compare`, whose run time and vulnerable memory are set by its arguments. It loops for the
// given number of rounds, and then prints the given number of words of a table. A fault in any other word is harmless.
#include <stdio.h>
#include <stdlib.h>

volatile long table[4];

int main(int count, char **words) {
    long rounds = atol(words[1]), sum = 0;
    for (volatile long round = 0; round < rounds; round++) {}
    for (int index = 0; index < atoi(words[count - 1]); index++) {
        sum |= table[index];
    }
    printf("%ld\n", sum);
}
