// A target that must be refused because it has no usable golden run. Its argument picks the reason.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **arguments) {
    const char *flaw = arguments[count - 1];
    if (!strcmp(flaw, "crash"))
        fputs("about to fall\n", stderr), *(volatile int *)8 = 0;
    while (!strcmp(flaw, "spin")) {}
    while (!strcmp(flaw, "wait"))
        pause();
    /* No tracer can trap this instruction; it can only tell a program that asks that there is none. */
    unsigned long random;
    __asm__ volatile("1: rdrand %0; jnc 1b" : "=r"(random) : : "cc");
    fprintf(strcmp(flaw, "vary-file") ? stdout : fopen("lottery", "w"), "drew %016lx\n", random);
    puts("done");
}
