/* Sorts again and again while its heap grows. No branch is rare and no call is made while it sorts, and a sort that
 * a fault has led astray mostly ends as the golden one does. */
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 400, ROUNDS = 150 };

static void sort(unsigned *first, unsigned *last) {
    if (first >= last) return;
    unsigned pivot = first[(last - first) / 2], *low = first, *high = last;
    while (low <= high) {
        while (*low < pivot) low++;
        while (*high > pivot) high--;
        if (low <= high) {
            unsigned held = *low;
            *low++ = *high, *high-- = held;
        }
    }
    sort(first, high);
    sort(low, last);
}

int main(void) {
    static unsigned *rows[ROUNDS];
    for (unsigned round = 0; round < ROUNDS; round++) {
        unsigned *row = rows[round] = malloc(COUNT * sizeof *row * 2);
        for (unsigned i = 0; i < COUNT; i++) row[i] = (i + round) * (i + 7) * 2654435761u;
        sort(row, row + COUNT - 1);
    }
    unsigned sum = 0;
    for (unsigned round = 0; round < ROUNDS; round++)
        for (unsigned i = 0; i < COUNT; i++) sum = sum * 31 + rows[round][i];
    printf("%u\n", sum);
}
