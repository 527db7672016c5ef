// A target for the call model. Each function handles a failed allocation in a different way.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define APART __attribute__((noipa))

APART int quota(void) { return 7; }
APART double share(void) { return 0.25; }

APART void trusts(void) { *(volatile char *)malloc(10) = 1; }

APART void checks(void) {
    errno = 0;
    void *volatile block = calloc(1, 10);
    if (!block) exit(errno);
}

APART void skips(void) {
    char *volatile block = malloc(10);
    if (block) puts(strcpy(block, "kept"));
}

APART void retries(void) {
    void *volatile block = NULL;
    while (!block) block = malloc(10);
}

int main(void) {
    static char buffer[BUFSIZ];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    trusts(), checks(), skips(), retries();
    errno = 0;
    int allowed = quota();
    if (allowed < 0) return errno;
    printf("%d %g\n", allowed, share());
}
