// Runs a command as on a machine that forbids a kernel feature: forbid namespaces|mounts|everything COMMAND…
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define DENY(call, error) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (call), 0, 1), FAIL(error)
#define NONE (~0u)

int main(int count, char **words) {
    if (count < 3) return 127;
    /* Ubuntu lets a user namespace be made, and denies what is done in it. */
    int only_mounts = !strcmp(words[1], "mounts"), everything = !strcmp(words[1], "everything");
    struct sock_filter rules[] = {
        LOAD(nr),
        DENY(SYS_mount, EACCES),
        DENY(only_mounts ? NONE : SYS_unshare, EPERM),
        DENY(everything ? SYS_landlock_create_ruleset : NONE, ENOSYS),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, only_mounts ? NONE : SYS_clone, 0, 3),
        LOAD(args[0]),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_NEWNS | CLONE_NEWUSER, 0, 1),
        FAIL(EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return 127;
    execvp(words[2], words + 2);
    return 127;
}
