/* The reference fault injector, as plain as can be, which shares no code with faultload. It gives each fault a new run,
 * single-steps to the instruction, and flips the bit that the row names.
 *
 *     injector PROGRAM < lines of "INSTRUCTION FAULT" > "golden COUNT", then lines of "OUTCOME LATENCY"
 *
 * PROGRAM is freestanding and small. It cannot count to the budget of a hang, so a run has to end soon or never. */
#define _GNU_SOURCE
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <cpuid.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(done) ((done) ? (void)0 : (perror(#done), exit(2)))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { WINDOW = 100000, MOST_OUTPUT = 1 << 20, ENDLESS_MICROSECONDS = 200000 };

static char **command;
static int output;
static pid_t child;
/* How the run ended, or -1. */
static int exit_status, fatal_signal;

/* The run can write to its output and exit. The other two calls are needed to start it; they go to the tracer, which
 * stops listening before the first instruction, and the kernel then fails them too. */
static void confine(void) {
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_##action)
#define IF(value, action) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), RETURN(action)
    struct sock_filter rules[] = {
        LOAD(arch), IF(AUDIT_ARCH_I386, ERRNO | ENOSYS),
        LOAD(nr), IF(SYS_write, ALLOW), IF(SYS_exit, ALLOW), IF(SYS_exit_group, ALLOW),
        IF(SYS_execve, TRACE), IF(SYS_munmap, TRACE), RETURN(ERRNO | ENOSYS),
    };
    MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(rules), rules}));
}

static void become_the_program(void) {
    MUST(dup2(open("/dev/null", O_RDONLY), 0) == 0 && dup2(output, 1) == 1);
    MUST(dup2(open("/dev/null", O_WRONLY), 2) == 2 && !syscall(SYS_close_range, 3, ~0u, 0));
    MUST(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){MOST_OUTPUT, MOST_OUTPUT}));
    MUST(!setrlimit(RLIMIT_STACK, &(struct rlimit){8 << 20, 8 << 20}));
    MUST(personality(ADDR_NO_RANDOMIZE) != -1 && !ptrace(PTRACE_TRACEME, 0, 0, 0) && !raise(SIGSTOP));
    /* Time in user mode, so that the machine's load does not matter. */
    MUST(!setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_usec = ENDLESS_MICROSECONDS}, NULL));
    confine();
    execv(command[0], command);
    _exit(2);
}

static int resume(int how) {
    int status;
    MUST(!ptrace(how, child, 0, 0) && waitpid(child, &status, 0) == child);
    return status;
}

static struct user_regs_struct registers(void) {
    struct user_regs_struct now;
    MUST(!ptrace(PTRACE_GETREGS, child, 0, &now));
    return now;
}

static long peek(unsigned long address) { return ptrace(PTRACE_PEEKDATA, child, address, 0); }

static void poke(unsigned long address, long word) { MUST(!ptrace(PTRACE_POKEDATA, child, address, word)); }

/* faultload's programs have no vDSO, which lies just one flip away from the stack. */
static void unmap_vdso(void) {
    struct user_regs_struct entry = registers(), call = entry;
    long code = peek(entry.rip);
    call.rax = SYS_munmap, call.rdi = 0x7f0000000000, call.rsi = 0xfff8000000;
    poke(entry.rip, 0x050f);
    MUST(!ptrace(PTRACE_SETREGS, child, 0, &call));
    while (resume(PTRACE_SINGLESTEP) >> 16) {}
    MUST(registers().rax == 0);
    poke(entry.rip, code);
    MUST(!ptrace(PTRACE_SETREGS, child, 0, &entry));
}

static void start(void) {
    MUST(!ftruncate(output, 0) && !lseek(output, 0, SEEK_SET) && (child = fork()) >= 0);
    if (!child)
        become_the_program();
    MUST(waitpid(child, NULL, 0) == child);
    MUST(!ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_EXITKILL | PTRACE_O_TRACESECCOMP));
    while (resume(PTRACE_CONT) >> 16) {}
    unmap_vdso();
    MUST(!ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_EXITKILL));
    exit_status = fatal_signal = -1;
}

static int has_ended(void) { return exit_status >= 0 || fatal_signal >= 0; }

static void note_ending(int status) {
    if (WIFEXITED(status))
        exit_status = WEXITSTATUS(status);
    else
        fatal_signal = WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status);
}

static void finish(void) {
    if (exit_status < 0)
        MUST(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
}

/* Where the processor forbids `sldt` and `str`, the kernel emulates them, and a step takes in the next one too. */
static int is_emulated(unsigned long address) {
    unsigned eax, ebx, features, edx;
    return (peek(address) & 0x30ffff) == 0x000f && __get_cpuid_count(7, 0, &eax, &ebx, &features, &edx) && features & 4;
}

/* Returns how many instructions were completed. One with `rep` stops after each round, and counts once. */
static int step(void) {
    unsigned long before = registers().rip;
    for (;;) {
        int status = resume(PTRACE_SINGLESTEP);
        if (WIFSTOPPED(status) && WSTOPSIG(status) == SIGVTALRM)
            continue;
        if (!WIFSTOPPED(status) || WSTOPSIG(status) != SIGTRAP)
            return note_ending(status), WIFEXITED(status);
        if (registers().rip != before) {
            if ((peek(before) & 0xff) == 0xcc)
                note_ending(status);
            return 1 + is_emulated(before);
        }
        if ((peek(before) & 0xfe) != 0xf2)
            return 1;
    }
}

static void flip_register(const char *name, int bit) {
    struct user_regs_struct now = registers();
    struct { unsigned long long *value; const char *names; } general[] = {
        {&now.rax, " rax eax ax al ah "}, {&now.rbx, " rbx ebx bx bl bh "}, {&now.rcx, " rcx ecx cx cl ch "},
        {&now.rdx, " rdx edx dx dl dh "}, {&now.rsi, " rsi esi si sil "}, {&now.rdi, " rdi edi di dil "},
        {&now.rbp, " rbp ebp bp bpl "}, {&now.rsp, " rsp esp sp spl "}, {&now.r8, " r8 r8d r8w r8b "},
        {&now.r9, " r9 r9d r9w r9b "}, {&now.r10, " r10 r10d r10w r10b "}, {&now.r11, " r11 r11d r11w r11b "},
        {&now.r12, " r12 r12d r12w r12b "}, {&now.r13, " r13 r13d r13w r13b "}, {&now.r14, " r14 r14d r14w r14b "},
        {&now.r15, " r15 r15d r15w r15b "}, {&now.eflags, " flags "}, {&now.rip, " rip "},
    };
    char word[40];
    snprintf(word, sizeof word, " %s ", name);
    for (unsigned i = 0; i < LENGTH(general); i++)
        if (strstr(general[i].names, word)) {
            *general[i].value ^= 1ull << (name[1] == 'h' ? bit + 8 : bit);
            MUST(!ptrace(PTRACE_SETREGS, child, 0, &now));
            return;
        }
    struct user_fpregs_struct vectors;
    int number;
    MUST(sscanf(name, "xmm%d", &number) == 1 && !ptrace(PTRACE_GETFPREGS, child, 0, &vectors));
    vectors.xmm_space[4 * number + bit / 32] ^= 1u << bit % 32;
    MUST(!ptrace(PTRACE_SETFPREGS, child, 0, &vectors));
}

/* Starts a run and gives it the fault. Returns how many instructions have been executed from the faulted one on. */
static long inject(long instruction, const char *fault) {
    char name[32], when[32];
    unsigned long address;
    int bit, executed = 0;
    for (start(); instruction > 0; instruction--)
        MUST(step() && !has_ended());
    if (sscanf(fault, "%*s 0x%lx bit %d", &address, &bit) == 2) {
        poke(address & ~7ul, peek(address & ~7ul) ^ 1ul << (address % 8 * 8 + bit));
        return 0;
    }
    MUST(sscanf(fault, "%31s bit %d %31s", name, &bit, when) == 3);
    if (!strcmp(when, "after"))
        executed = step();
    if (!has_ended())
        flip_register(name, bit);
    return executed;
}

int main(int argument_count, char **arguments) {
    static char golden[MOST_OUTPUT], actual[MOST_OUTPUT];
    /* Steps are several times faster between processes on one core. */
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    sched_setaffinity(0, sizeof core, &core);
    MUST(argument_count == 2);
    command = arguments + 1;
    MUST((output = memfd_create("output", 0)) >= 0);

    long count = 0, instruction;
    for (start(); !has_ended();)
        count += step();
    MUST(exit_status == 0);
    ssize_t length = pread(output, golden, sizeof golden, 0);
    printf("golden %ld\n", count);

    for (char fault[200]; scanf("%ld %199[^\n]", &instruction, fault) == 2; finish()) {
        inject(instruction, fault);
        if (has_ended()) {
            puts("not_injected null");
            continue;
        }
        note_ending(resume(PTRACE_CONT));
        if (exit_status == 0) {
            int same = pread(output, actual, sizeof actual, 0) == length && !memcmp(actual, golden, length);
            puts(same ? "correct null" : "silent null");
        } else if (fatal_signal == SIGVTALRM || fatal_signal == SIGXFSZ) {
            puts("hang null");
        } else {
            printf(exit_status > 0 ? "detected " : "crash ");
            finish();
            for (count = inject(instruction, fault); !has_ended() && count <= WINDOW;)
                count += step();
            count <= WINDOW ? printf("%ld\n", count) : puts("null");
        }
    }
}
