// A target for the resource model: resource_user MEBIBYTES DESCRIPTORS KIBIBYTES. It fills that much memory, opens that
// many more descriptors, and writes a file of that size. It checks every result but those of the writes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **words) {
    size_t size = atol(words[1]) << 20;
    char *volatile memory = malloc(size);
    if (!memory) {
        fputs("out of memory\n", stderr);
        return 1;
    }
    memset(memory, 1, size);
    FILE *file = fopen("out", "w");
    for (int held = 0; held < atoi(words[2]); held++)
        if (!file || dup(0) < 0) return 2;
    for (int written = 0; written < atoi(words[3]); written++) fwrite(memory, 1024, 1, file);
    return 0;
}
