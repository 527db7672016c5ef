// A target for the instruction clock, with handlers for a hardware fault, a raised signal and an alarm. Each prints
// what its signal frame shows of the interrupted code.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

static char page[4096] __attribute__((aligned(4096))), other_stack[1 << 16];

static void handle(int number, siginfo_t *details, void *frame) {
    greg_t *registers = ((ucontext_t *)frame)->uc_mcontext.gregs;
    printf("signal %d at %llx\n", number, registers[REG_RIP]);
    if (number == SIGSEGV)
        mprotect(details->si_addr, sizeof page, PROT_READ | PROT_WRITE);
    if (number == SIGILL)
        registers[REG_RIP] += 2;
    if (number == SIGUSR1)
        raise(SIGUSR2);
}

int main(void) {
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    int numbers[] = {SIGSEGV, SIGILL, SIGTRAP, SIGUSR1, SIGUSR2, SIGALRM};
    for (int i = 0; i < 6; i++)
        sigaction(numbers[i], &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO | (i % 2 * SA_ONSTACK)},
                  NULL);
    mprotect(page, sizeof page, PROT_NONE);
    *(volatile char *)page = 1;
    __asm__ volatile("ud2; int3");
    raise(SIGUSR1);

    /* Blocked until the wait, so that it comes in the same place outside the sandbox too. */
    sigset_t only_alarm, none;
    sigemptyset(&none), sigemptyset(&only_alarm), sigaddset(&only_alarm, SIGALRM);
    sigprocmask(SIG_BLOCK, &only_alarm, NULL);
    alarm(1);
    sigsuspend(&none);
    printf("page %d\n", page[0]);
}
