// A target for the instruction clock, with instructions that are hard to count or to translate, and ways in which a
// program could notice that it was translated.
#include <stdio.h>

static char from[64] = "a string of some length", to[64];

int main(void) {
    for (long length = 0; length < 40; length += 13) {
        char *source = from, *target = to;
        long left = length;
        __asm__ volatile("rep movsb" : "+S"(source), "+D"(target), "+c"(left) : : "memory");
        left = length;
        __asm__ volatile("std; rep stosb; cld" : "+D"(target), "+c"(left) : "a"('.') : "memory");
        source = from, target = to, left = length;
        __asm__ volatile("repe cmpsb" : "+S"(source), "+D"(target), "+c"(left) : : "memory", "cc");
        target = from, left += 30;
        __asm__ volatile("repne scasb" : "+D"(target), "+c"(left) : "a"(0) : "memory", "cc");
        printf("%ld ", left);
    }
    long rounds = 9, sum = 0, here, flags, back, saved, kept, call = 110 /* getppid */;
    __asm__ volatile("1: add %%rcx, %0; loop 1b; jrcxz 2f; ud2; 2:" : "+r"(sum), "+c"(rounds) : : "cc");
    __asm__ volatile("call 1f; 1: pop %0" : "=r"(here));
    __asm__ volatile("push $0; call 1f; jmp 2f; 1: ret $8; 2:" : : : "memory");
    __asm__ volatile("cmp %0, %0; stc; jmp 1f; 1: pushf; pop %0" : "=r"(flags) : : "cc");
    __asm__ volatile("cmp %0, %0; syscall; mov %%r11, %2" : "+a"(call), "=c"(back), "=r"(saved) : : "r11", "cc");
    __asm__ volatile("movq $77, -8(%%rsp); lea 1f(%%rip), %0; jmp *%0; 1: mov -8(%%rsp), %0" : "=r"(kept));
    printf("%ld %lx %lx %lx %lx %ld %s\n", sum, here, flags, back, saved, kept, to);
}
