// A target for the instruction clock, with calls that never return, and returns to where no call was made.
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <ucontext.h>

static jmp_buf top;
static sigjmp_buf before_signal;
static ucontext_t outer, inner;
static char inner_stack[1 << 15];
static volatile int total;

__attribute__((noinline)) static void descend(int depth) {
    if (depth == 0)
        longjmp(top, 1);
    if (depth > 0)
        descend(depth - 1);
    total = -1;
}

static void escape(int number) { siglongjmp(before_signal, number); }

static void count(void) {
    for (int i = 1; i <= 3; i++) {
        total += i;
        swapcontext(&inner, &outer);
    }
}

int main(void) {
    setjmp(top);
    if (++total < 20)
        descend(total);
    signal(SIGUSR1, escape);
    if (!sigsetjmp(before_signal, 1))
        raise(SIGUSR1);
    getcontext(&inner);
    inner.uc_stack = (stack_t){.ss_sp = inner_stack, .ss_size = sizeof inner_stack};
    inner.uc_link = &outer;
    makecontext(&inner, count, 0);
    for (int i = 0; i < 4; i++)
        swapcontext(&outer, &inner);
    printf("%d\n", total);
}
