/* Sorts as many numbers as the argument says, and prints a hash of the result. */
#include <stdio.h>
#include <stdlib.h>

static void quicksort(unsigned *items, long low, long high) {
    while (low < high) {
        unsigned pivot = items[low + (high - low) / 2];
        long left = low, right = high;
        while (left <= right) {
            while (items[left] < pivot) left++;
            while (items[right] > pivot) right--;
            if (left <= right) {
                unsigned held = items[left];
                items[left++] = items[right];
                items[right--] = held;
            }
        }
        quicksort(items, low, right);
        low = left;
    }
}

int main(int argc, char **argv) {
    long count = argc > 1 ? atol(argv[1]) : 1000;
    unsigned *items = malloc(count * sizeof *items), state = 1;
    for (long i = 0; i < count; i++)
        items[i] = state = state * 1664525 + 1013904223;
    quicksort(items, 0, count - 1);
    unsigned long hash = 0;
    for (long i = 0; i < count; i++)
        hash = hash * 31 + items[i];
    printf("%lx\n", hash);
}
