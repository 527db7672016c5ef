// Has a function in which skipping each instruction has a known effect.
#include <stdio.h>

long total;

__asm__(".globl step\n.type step, @function\n"
        "step: nop\n"
        "      inc %rdi\n"
        "      mov %rdi, total(%rip)\n"
        "      ret\n"
        "      ud2\n"
        ".size step, . - step");
void step(long);

int main(void) {
    step(41);
    printf("%ld\n", total);
}
