/* Finds the shortest paths in a random graph by Dijkstra's algorithm, from as many sources as the argument says. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NODES = 10000, DEGREE = 6 };
static struct entry {
    unsigned distance, node;
} edges[NODES][DEGREE], heap[NODES * DEGREE + 2];
static unsigned distances[NODES], heap_size;

static void push(struct entry entry) {
    unsigned at = ++heap_size;
    for (; at > 1 && heap[at / 2].distance > entry.distance; at /= 2)
        heap[at] = heap[at / 2];
    heap[at] = entry;
}

static struct entry pop(void) {
    struct entry least = heap[1], last = heap[heap_size--];
    unsigned at = 1;
    for (unsigned child; (child = 2 * at) <= heap_size; at = child) {
        child += child < heap_size && heap[child + 1].distance < heap[child].distance;
        if (last.distance <= heap[child].distance)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

int main(int argc, char **argv) {
    long sources = argc > 1 ? atol(argv[1]) : 1;
    for (unsigned node = 0; node < NODES; node++)
        for (int edge = 0; edge < DEGREE; edge++)
            edges[node][edge] = (struct entry){1 + rand() % 100, edge ? rand() % NODES : (node + 1) % NODES};
    for (long source = 0; source < sources; source++) {
        unsigned long total = 0;
        memset(distances, 0xff, sizeof distances);
        distances[source % NODES] = 0;
        for (push((struct entry){0, source % NODES}); heap_size > 0;) {
            struct entry nearest = pop();
            if (nearest.distance > distances[nearest.node])
                continue;
            total += nearest.distance;
            for (struct entry *edge = edges[nearest.node]; edge < edges[nearest.node] + DEGREE; edge++)
                if (nearest.distance + edge->distance < distances[edge->node])
                    push((struct entry){distances[edge->node] = nearest.distance + edge->distance, edge->node});
        }
        printf("%ld %lu\n", source, total);
    }
}
