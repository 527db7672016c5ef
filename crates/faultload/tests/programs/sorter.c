// A target that is hard to fast-forward. It sorts repeatedly while its heap grows, with no rare branch and no call
// during a sort. A sort that a fault has disturbed mostly ends as it does in the golden run.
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
