// A target for fast-forwarding. It accesses each of its arrays once, each by another kind of instruction or system
// call, with long pauses between. With an argument it ends with accesses that cannot be predicted.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define SIZE 4096
char written[SIZE], gathered[SIZE], copied[SIZE], reversed[SIZE], straddled[SIZE], wide[SIZE], refilled[SIZE];
char filed[SIZE], relayed[SIZE], relay[SIZE], handled[SIZE], unused[SIZE];
static __thread char local[SIZE];

static void rest(void) {
    for (long round = 0; round < 800000; round++) __asm__ volatile("" ::: "memory");
}

static void say(unsigned long sum) {
    write(1, &sum, sizeof sum);
    rest();
}

static unsigned long sum_of(const volatile char *store) {
    unsigned long sum = 0;
    for (int i = 0; i < SIZE; i++) sum = sum * 31 + store[i];
    return sum;
}

static char *page(void) {
    return memset(mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, SIZE);
}

static void handle(int signal) {
    say(sum_of(handled) + signal);
}

int main(int count, char **arguments) {
    char *moved = page(), *dropped = page(), *hidden = page(), copy[SIZE], *from, *to;
    unsigned long sum = 0, left;
    int file = creat("errand", 0644), zeros = open("/dev/zero", O_RDONLY);
    rest(), rest(), rest();
    write(1, written, SIZE), rest();
    writev(1, (struct iovec[]){{gathered, 100}, {gathered + 100, SIZE - 100}}, 2), rest();
    for (int i = 0; i < SIZE; i++) ((volatile char *)relay)[i] = relayed[i], ((volatile char *)relayed)[i] = 0;
    from = copied, to = copy, left = SIZE;
    __asm__ volatile("rep movsb" : "+S"(from), "+D"(to), "+c"(left)::"memory");
    say(sum_of(copy));
    from = reversed + SIZE - 8, to = copy + SIZE - 8, left = SIZE / 8;
    __asm__ volatile("std; rep movsq; cld" : "+S"(from), "+D"(to), "+c"(left)::"memory");
    say(sum_of(copy));
    for (int i = 1; i < SIZE - 8; i += 16) __asm__ volatile("add (%1), %0" : "+r"(sum) : "r"(straddled + i + 6));
    say(sum);
    for (int i = 0; i < SIZE; i += 16)
        __asm__ volatile("movdqu (%0), %%xmm0; movdqu %%xmm0, (%1)" ::"r"(wide + i), "r"(copy + i) : "xmm0", "memory");
    say(sum_of(copy));
    for (long i = 0; i < SIZE; i += 8)
        __asm__ volatile("add %%fs:(%1), %0" : "+r"(sum) : "r"(local - (char *)__builtin_thread_pointer() + i));
    say(sum);
    read(zeros, refilled, SIZE / 2), rest();
    moved = mremap(moved, SIZE, 100 * SIZE, MREMAP_MAYMOVE), rest();
    madvise(dropped, SIZE, MADV_DONTNEED), rest();
    write(file, filed, SIZE), rest(), rest();
    say(sum_of(refilled) + sum_of(moved) + sum_of(dropped) + sum_of(relay));
    if (count > 1) {
        mprotect(hidden, SIZE, PROT_NONE), rest(), rest(), rest();
        signal(SIGUSR1, handle), raise(SIGUSR1);
        mprotect(hidden, SIZE, PROT_READ), say(sum_of(hidden));
    }
    return !arguments;
}
