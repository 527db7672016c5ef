// An ordinary target for the instruction clock, with heap use, indirect calls, strings and formatted numbers.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int by_text(const void *one, const void *other) { return strcmp(*(char **)one, *(char **)other); }

int main(void) {
    char text[] = "pack my box with five dozen liquor jugs", *words[8];
    int count = 0;
    for (char *word = strtok(text, " "); word; word = strtok(NULL, " "))
        words[count++] = strdup(word);
    qsort(words, count, sizeof *words, by_text);
    for (int i = 0; i < count; i++)
        printf("%s%c", words[i], i + 1 < count ? ' ' : '\n');
    printf("%.3f\n", strlen(words[0]) / 7.0);
}
