// A small general-purpose target. It hashes its input, using the heap, the stack and static data.
#include <stdio.h>
#include <stdlib.h>

unsigned histogram[16];

__attribute__((noipa)) unsigned long weigh(const unsigned char *bytes, const unsigned char *end) {
    unsigned long sum = 0;
    for (; bytes < end; bytes++)
        sum = sum * 31 + *bytes, histogram[*bytes % 16]++;
    return sum;
}

__attribute__((noipa)) void never_called(void) { puts("unreachable"); }

int main(void) {
    unsigned char *bytes = calloc(1, 1000);
    size_t length = fread(bytes, 1, 1000, stdin);
    printf("%zu bytes, weight %lx", length, weigh(bytes, bytes + 1000));
    for (int i = 0; i < 16; i++)
        printf(" %u", histogram[i]);
    puts("");
}
