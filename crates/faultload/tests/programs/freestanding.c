// The target for comparisons with injector.c: a few hundred instructions without the C library, in which a fault can
// have each outcome. Every loop walks through memory or is endless, so no run ends close to the hang budget.
#define APART __attribute__((noipa))

static int numbers[6] = {41, 7, 23, 5, 19, 2};
static volatile long ready[4] = {1, 1, 1, 1};
static struct { int sorted[6], folded; float mean; } results;

APART static long call(long number, long first, void *second, long third) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
    return number;
}

APART static void leave(int status) {
    call(231, status, 0, 0);
    __builtin_trap();
}

APART static int add(int one, int other) { return one + other; }
APART static int divide(int one, int other) { return one * 100 / other; }
static int (*volatile operations[2])(int, int) = {add, divide};

APART static int fold(const int *next, const int *end) {
    return next == end ? 1 : operations[*next & 1](fold(next + 1, end), *next);
}

APART static void sort(int *first, int *end) {
    for (int *next = first + 1; next < end; next++)
        for (int *at = next, held = *at; at > first && at[-1] > held; at--)
            at[0] = at[-1], at[-1] = held;
}

APART static void copy(void *to, const void *from, long length) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
}

APART void run(void) {
    /* Not on the stack, where a runaway sort would reach the random bytes that the kernel leaves there. */
    static int local[6];
    copy(local, numbers, sizeof local);
    sort(local, local + 6);
    float sum = 0;
    for (int i = 0; i < 6; i++)
        sum += local[i];
    results.mean = sum / 6;
    results.folded = fold(local, local + 6);
    if (local[0] != 2 || local[5] != 41)
        leave(3);
    while (ready[3] != 1) {}
    if (add(0, 0))
        for (;;) {}
    copy(results.sorted, local, sizeof local);
    call(1, 1, &results, sizeof results);
    leave(0);
}

__asm__(".globl _start; _start: call run");
