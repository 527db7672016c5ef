// Runs in the guest: recorder FILE_SYSTEM MKFS, with the lines NAME, SETUP, COMMAND and SCHEDULES for each program on
// its input. It serves a disk from memory over NBD, runs each program on it under ptrace, and records the block writes.
// It then mounts the images that a power cut could have left, and writes to /out/NAME what they hold:
//
//   initial TREE                    the files before the program
//   run SCHEDULE                    begins a run; the program's operations follow, one a line
//   state OPERATIONS TREE           a state that the disk could still hold when so many operations had returned
//
// A TREE is a line "file INODE MODE LENGTH PATH" and that many bytes for each name, and then the line "end".
#define _GNU_SOURCE
#include <ctype.h>
#include <endian.h>
#include <err.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <linux/btrfs.h>
#include <linux/nbd.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result = (call); if ((long)result < 0) err(1, "%s", #call); result; })
#define WORK "/mnt/work"
enum { SECTOR = 512, MAX_WRITES = 1 << 16, MAX_BYTES = 1 << 22, WRITE_LATENCY_US = 15000, SUBSETS = 8 };

static const char *file_system;
static FILE *out;
static atomic_int operations;

// ---- The disk.

// A block write. In the log, a length of 0 stands for a flush of the disk's cache.
struct write { long offset, length; char *bytes; int operations; };
static struct write undo[MAX_WRITES], write_log[MAX_WRITES];
static int undo_count, log_count, device, server_socket;
static atomic_bool is_recording;
static char *image;

static void append(struct write *list, int *count, long offset, long length, const char *bytes) {
    if (*count == MAX_WRITES) errx(1, "too many writes");
    list[(*count)++] = (struct write){offset, length, memcpy(malloc(length), bytes, length), operations};
}

static void store(long offset, long length, const char *bytes) {
    append(undo, &undo_count, offset, length, image + offset);
    memcpy(image + offset, bytes, length);
}

static void roll_back(int mark) {
    while (undo_count > mark) {
        struct write old = undo[--undo_count];
        memcpy(image + old.offset, old.bytes, old.length);
        free(old.bytes);
    }
}

static void *serve(void *unused) {
    static char bytes[MAX_BYTES];
    struct nbd_request request;
    while (recv(server_socket, &request, sizeof request, MSG_WAITALL) == sizeof request) {
        long offset = be64toh(request.from), length = be32toh(request.len), type = be32toh(request.type) & 0xffff;
        if (type == NBD_CMD_WRITE) {
            CHECK(recv(server_socket, bytes, length, MSG_WAITALL));
            store(offset, length, bytes);
            // An emulated processor is slow, so a write must take longer too for the kernel to do anything meanwhile.
            if (is_recording) usleep(WRITE_LATENCY_US);
        }
        if (is_recording && type != NBD_CMD_READ) append(write_log, &log_count, offset, type == NBD_CMD_WRITE ? length : 0, bytes);
        struct nbd_reply reply = {.magic = htobe32(NBD_REPLY_MAGIC)};
        memcpy(reply.handle, request.handle, sizeof reply.handle);
        struct iovec parts[] = {{&reply, sizeof reply}, {image + offset, length}};
        CHECK(writev(server_socket, parts, type == NBD_CMD_READ ? 2 : 1));
    }
    return unused;
}

static void *run_device(void *unused) {
    ioctl(device, NBD_DO_IT);
    return unused;
}

static void start_disk(long size) {
    int sockets[2];
    pthread_t thread;
    image = calloc(size, 1);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets));
    server_socket = sockets[1];
    device = CHECK(open("/dev/nbd0", O_RDWR | O_CLOEXEC));
    CHECK(ioctl(device, NBD_SET_BLKSIZE, SECTOR));
    CHECK(ioctl(device, NBD_SET_SIZE, size));
    CHECK(ioctl(device, NBD_SET_FLAGS, NBD_FLAG_HAS_FLAGS | NBD_FLAG_SEND_FLUSH));
    CHECK(ioctl(device, NBD_SET_SOCK, sockets[0]));
    pthread_create(&thread, NULL, serve, NULL);
    pthread_create(&thread, NULL, run_device, NULL);
    while (lseek(device, 0, SEEK_END) != size) usleep(10000);
}

static void mount_disk(void) {
    CHECK(ioctl(device, BLKFLSBUF));
    CHECK(mount("/dev/nbd0", "/mnt", file_system, 0, NULL));
}

static int print_file(const char *path, const struct stat *status, int type, struct FTW *place) {
    static char bytes[MAX_BYTES];
    long length = type == FTW_SL ? CHECK(readlink(path, bytes, sizeof bytes)) : 0;
    if (type == FTW_F) {
        int file = CHECK(open(path, O_RDONLY | O_NOATIME));
        length = CHECK(read(file, bytes, sizeof bytes));
        close(file);
    }
    fprintf(out, "file %ld %d %ld .%s\n", status->st_ino, status->st_mode, length, path + strlen(WORK));
    fwrite(bytes, 1, length, out);
    return 0;
}

static void print_tree(void) {
    CHECK(nftw(WORK, print_file, 16, FTW_PHYS));
    fputs("end\n", out);
}

// ---- What the kernel and other processes may do between two calls of a program.

static char writeback;

// Writes a file's dirty pages back. 'w' writes all, 'h' the first page, 't' the others, and 'b' only the file "b". 's'
// only starts to write all, and 'H' the first page. 'r' is a random choice.
static int write_back(const char *path, const struct stat *status, int type, struct FTW *place) {
    char way = writeback == 'r' ? "..swht"[random() % 6] : writeback;
    if (type != FTW_F || way == '.' || (way == 'b' && strcmp(path, WORK "/b"))) return 0;
    int file = CHECK(open(path, O_RDONLY));
    int waits = strchr("sH", way) ? 0 : SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WAIT_AFTER;
    CHECK(sync_file_range(file, way == 't' ? 4096 : 0, strchr("hH", way) ? 4096 : 0, SYNC_FILE_RANGE_WRITE | waits));
    return close(file);
}

// Commits the metadata, as the kernel's timer does. On btrfs, a sync of another file writes only the log instead.
static void commit(int is_sync_of_other_file) {
    int other = CHECK(open("/mnt/other", O_WRONLY));
    __u64 transaction;
    if (is_sync_of_other_file || strcmp(file_system, "btrfs")) {
        CHECK(fchmod(other, 0644));
        CHECK(fsync(other));
    } else {
        CHECK(ioctl(other, BTRFS_IOC_START_SYNC, &transaction));
        CHECK(ioctl(other, BTRFS_IOC_WAIT_SYNC, &transaction));
    }
    close(other);
}

// A schedule's first letter is a way to write back. Its second is 'c' for a commit, 'f' for a sync of another file, '.'
// for neither, or 'r' for a random choice. These are done after every operation, and the schedule seeds the choices.
// A schedule such as "w./.c/.." instead has a pair of letters for each operation, and the last pair repeats.
static void run_background(const char *schedule) {
    for (int passed = 1; passed < operations && schedule[2] == '/'; passed++) schedule += 3;
    writeback = schedule[0];
    if (writeback != '.') CHECK(nftw(WORK, write_back, 16, FTW_PHYS));
    char way = schedule[1] == 'r' ? "..ccf"[random() % 5] : schedule[1];
    if (way != '.') commit(way == 'f');
}

// ---- The tracer, for a program with one thread.

static pid_t child;

static char *child_bytes(unsigned long address, long length) {
    static char bytes[MAX_BYTES];
    CHECK(process_vm_readv(child, &(struct iovec){bytes, length}, 1, &(struct iovec){(void *)address, length}, 1, 0));
    return bytes;
}

// Returns a path argument relative to the working directory, or NULL if it lies outside.
static char *child_path(int directory, unsigned long address) {
    char *name = child_bytes(address, PATH_MAX), *path, parent[PATH_MAX];
    if (name[0] == '/') path = strdup(name);
    else if (directory == AT_FDCWD) CHECK(asprintf(&path, "/proc/%d/cwd/%s", child, name));
    else CHECK(asprintf(&path, "/proc/%d/fd/%d/%s", child, directory, name));
    if (!realpath(dirname(strdup(path)), parent) || strncmp(parent, WORK, strlen(WORK))) return NULL;
    CHECK(asprintf(&path, ".%s/%s", parent + strlen(WORK), basename(path)));
    return path;
}

static struct stat status_of(const char *path) {
    char absolute[PATH_MAX];
    struct stat status = {0};
    snprintf(absolute, sizeof absolute, WORK "/%s", path);
    lstat(absolute, &status);
    return status;
}

static struct stat status_of_descriptor(int descriptor) {
    char path[64];
    struct stat status = {0};
    sprintf(path, "/proc/%d/fd/%d", child, descriptor);
    stat(path, &status);
    return status;
}

// Returns the inode of a descriptor, or 0 if it is not on the disk.
static long inode_of(int descriptor) {
    struct stat status = status_of_descriptor(descriptor);
    return status.st_dev == status_of(".").st_dev ? status.st_ino : 0;
}

#define OPERATION(...) (fprintf(out, __VA_ARGS__), operations++)

static void print_creation(const char *path) {
    char target[PATH_MAX] = "", absolute[PATH_MAX];
    struct stat status = status_of(path);
    snprintf(absolute, sizeof absolute, WORK "/%s", path);
    long length = S_ISLNK(status.st_mode) ? readlink(absolute, target, sizeof target - 1) : 0;
    OPERATION("create %ld %d %ld %s\n%s", status.st_ino, status.st_mode, length, path, target);
}

static void print_write(int descriptor, unsigned long address, long length, long offset) {
    char path[64];
    long inode = inode_of(descriptor), position, flags;
    if (!inode) return;
    sprintf(path, "/proc/%d/fdinfo/%d", child, descriptor);
    FILE *information = fopen(path, "r");
    if (fscanf(information, "pos: %ld flags: %lo", &position, &flags) != 2) errx(1, "cannot read %s", path);
    fclose(information);
    if (offset < 0) offset = position - length;
    OPERATION("write %ld %ld %ld\n", inode, offset, length);
    fwrite(child_bytes(address, length), 1, length, out);
    if (flags & O_DSYNC) OPERATION("sync-range %ld %ld %ld\n", inode, offset, length);
}

// Prints the operations of a call that succeeded. A call that is missing here makes the last state differ from the
// model's, which fails the test.
static void print_call(struct user_regs_struct *call, int existed) {
    unsigned long a = call->rdi, b = call->rsi, c = call->rdx, d = call->r10;
    char *path;
    long inode;
    switch (call->orig_rax) {
    case SYS_openat:
        if (!(c & (O_CREAT | O_TRUNC)) || !(path = child_path(a, b))) break;
        if (!existed) print_creation(path);
        else if (c & O_TRUNC) OPERATION("truncate %ld 0\n", inode_of(call->rax));
        break;
    case SYS_mkdir: if ((path = child_path(AT_FDCWD, a))) print_creation(path); break;
    case SYS_symlink: if ((path = child_path(AT_FDCWD, b))) print_creation(path); break;
    case SYS_write: print_write(a, b, call->rax, -1); break;
    case SYS_pwrite64: print_write(a, b, call->rax, d); break;
    case SYS_ftruncate: if ((inode = inode_of(a))) OPERATION("truncate %ld %ld\n", inode, b); break;
    case SYS_fallocate: if ((inode = inode_of(a))) OPERATION("allocate %ld %d %ld %ld\n", inode, (int)b, c, d); break;
    case SYS_fchmod: if ((inode = inode_of(a))) OPERATION("chmod %ld %d\n", inode, (int)b); break;
    case SYS_fsetxattr: if ((inode = inode_of(a))) OPERATION("chmod %ld %d\n", inode, status_of_descriptor(a).st_mode); break;
    case SYS_chmod: if ((path = child_path(AT_FDCWD, a))) OPERATION("chmod %ld %d\n", status_of(path).st_ino, (int)b); break;
    case SYS_fsync: if ((inode = inode_of(a))) OPERATION("fsync %ld\n", inode); break;
    case SYS_fdatasync: if ((inode = inode_of(a))) OPERATION("fdatasync %ld\n", inode); break;
    case SYS_syncfs: OPERATION("syncfs\n"); break;
    case SYS_unlink: case SYS_rmdir: if ((path = child_path(AT_FDCWD, a))) OPERATION("remove %s\n", path); break;
    case SYS_unlinkat: if ((path = child_path(a, b))) OPERATION("remove %s\n", path); break;
    case SYS_link: if ((path = child_path(AT_FDCWD, b))) OPERATION("link %ld %s\n", status_of(path).st_ino, path); break;
    case SYS_rename: if ((path = child_path(AT_FDCWD, a))) OPERATION("rename %s %s\n", path, child_path(AT_FDCWD, b)); break;
    case SYS_renameat2:
        if ((path = child_path(a, b))) OPERATION("%s %s %s\n", call->r8 & RENAME_EXCHANGE ? "exchange" : "rename", path, child_path(c, d));
    }
}

static void trace(char *command, const char *schedule) {
    if (!(child = CHECK(fork()))) {
        char *words[256] = {strtok(command, " ")};
        for (int index = 1; (words[index] = strtok(NULL, " ")); index++) {}
        CHECK(chdir(WORK));
        CHECK(ptrace(PTRACE_TRACEME));
        CHECK(execvp(words[0], words));
    }
    int status, existed = 0;
    waitpid(child, &status, 0);
    for (int is_entry = 1; !ptrace(PTRACE_SYSCALL, child, 0, 0) && waitpid(child, &status, 0) && WIFSTOPPED(status); is_entry ^= 1) {
        struct user_regs_struct call;
        CHECK(ptrace(PTRACE_GETREGS, child, 0, &call));
        if (is_entry && call.orig_rax == SYS_openat && call.rdx & (O_CREAT | O_TRUNC)) {
            char *path = child_path(call.rdi, call.rsi);
            existed = path && status_of(path).st_ino;
        } else if (!is_entry && (long)call.rax >= 0) {
            int before = operations;
            print_call(&call, existed);
            if (operations > before) run_background(schedule);
        }
    }
    if (status) errx(1, "%s ended with status %d", command, status);
}

// ---- The images that a power cut could leave.

static void print_state(int returned_operations) {
    int mark = undo_count;
    mount_disk();
    fprintf(out, "state %d\n", returned_operations);
    print_tree();
    CHECK(umount("/mnt"));
    roll_back(mark);
}

// Whether a write holds the data of a small program, which is capital letters. Only these writes are torn.
static int is_file_data(struct write write) {
    for (long index = 0; index < write.length; index++)
        if (write.bytes[index] && !isupper(write.bytes[index])) return 0;
    return write.bytes[0] != 0;
}

// Between two flushes, a disk may keep any of the sectors that it was sent. This mounts the image at each flush, and
// before it some random subsets of the sectors, if file data was overwritten.
static void print_states(void) {
    for (int start = 0, end; start < log_count; start = end + 1) {
        int overwrites = 0;
        for (end = start; end < log_count && write_log[end].length; end++)
            overwrites |= is_file_data(write_log[end]) && is_file_data((struct write){0, write_log[end].length, image + write_log[end].offset});
        for (int subset = 0; overwrites && end < log_count && subset < SUBSETS; subset++) {
            int mark = undo_count;
            for (struct write *write = write_log + start; write < write_log + end; write++) {
                long unit = is_file_data(*write) ? SECTOR : write->length;
                for (long at = 0; at < write->length; at += unit)
                    if (random() % 2) store(write->offset + at, unit, write->bytes + at);
            }
            print_state(write_log[end].operations);
            roll_back(mark);
        }
        for (struct write *write = write_log + start; write < write_log + end; write++) store(write->offset, write->length, write->bytes);
        // The image lasts until the next flush that has anything to write.
        int next = end;
        while (next < log_count && !write_log[next].length) next++;
        while (next < log_count && write_log[next].length) next++;
        if (end > start || start == 0) print_state(next < log_count ? write_log[next].operations : operations);
    }
}

static void record_run(char *command, const char *schedule) {
    int unmounted = undo_count, seed = 0;
    for (const char *letter = schedule; *letter; letter++) seed = 31 * seed % 1000003 + *letter;
    srandom(seed);
    fprintf(out, "run %s\n", schedule);
    mount_disk();
    sync();
    int mounted = undo_count;
    while (log_count) free(write_log[--log_count].bytes);
    // The flush in front stands for the image before the program.
    operations = 0;
    append(write_log, &log_count, 0, 0, "");
    is_recording = 1;
    trace(command, schedule);
    run_background(".c");
    sync();
    is_recording = 0;
    CHECK(umount("/mnt"));
    roll_back(mounted);
    print_states();
    roll_back(unmounted);
}

static char *read_line(void) {
    char *line;
    return scanf(" %m[^\n]", &line) == 1 ? line : NULL;
}

int main(int count, char **arguments) {
    file_system = arguments[1];
    start_disk((strcmp(file_system, "btrfs") ? 32 : 128) << 20);
    if (system(arguments[2])) errx(1, "%s failed", arguments[2]);
    int blank = undo_count;
    for (char *name, *text; (name = read_line());) {
        char *setup = read_line(), *command = read_line(), *schedules = read_line();
        CHECK(asprintf(&text, "/out/%s", name));
        out = fopen(text, "we");
        mount_disk();
        CHECK(asprintf(&text, "set -e; touch /mnt/other; mkdir " WORK "; cd " WORK "; %s", setup));
        if (system(text)) errx(1, "%s failed", setup);
        fputs("initial\n", out);
        print_tree();
        CHECK(umount("/mnt"));
        for (char *schedule; (schedule = strsep(&schedules, " "));) record_run(command, schedule);
        fputs("done\n", out);
        CHECK(fclose(out));
        roll_back(blank);
        warnx("recorded %s", name);
    }
    ioctl(device, NBD_DISCONNECT);
    ioctl(device, NBD_CLEAR_SOCK);
}
