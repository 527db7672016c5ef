// Replaces the file `data` with 6,000 bytes of `n`, in the way that the first argument names.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 6000 };
static char text[SIZE];
static const char *way;

static int is(const char *name) { return strcmp(way, name) == 0; }
#define MUST(call) ((call) >= 0 ? (void)0 : (perror(#call), exit(1)))

static void sync_directory(const char *path) { MUST(fsync(open(path, O_RDONLY | O_DIRECTORY))); }

static void *write_half(void *fd) {
    MUST(write(*(int *)fd, text, SIZE / 2));
    return NULL;
}

static void fill(int fd) {
    if (is("mapped") || is("mapped-unsynced") || is("mprotect")) {
        MUST(ftruncate(fd, SIZE));
        char *map = mmap(NULL, SIZE, is("mprotect") ? PROT_READ : PROT_WRITE, MAP_SHARED, fd, 0);
        MUST(mprotect(map, SIZE, PROT_WRITE));
        memcpy(map, text, SIZE);
        MUST(msync(map, SIZE, is("mapped-unsynced") ? MS_ASYNC : MS_SYNC));
    } else if (is("sendfile")) {
        MUST(sendfile(fd, open("source", O_RDONLY), NULL, SIZE));
    } else if (is("copy_file_range")) {
        off64_t offset = SIZE / 2;
        int source = open("source", O_RDONLY);
        MUST(copy_file_range(source, NULL, fd, &offset, SIZE / 2, 0));
        MUST(copy_file_range(source, NULL, fd, NULL, SIZE / 2, 0));
        MUST(offset == SIZE ? 0 : -1);
    } else if (is("splice")) {
        int ends[2];
        MUST(pipe(ends));
        MUST(write(ends[1], text, SIZE));
        MUST(splice(ends[0], NULL, fd, NULL, SIZE, 0));
    } else if (is("threads")) {
        pthread_t thread;
        pthread_create(&thread, NULL, write_half, &fd);
        write_half(&fd);
        pthread_join(thread, NULL);
    } else if (is("child")) {
        if (fork() == 0) _exit(write_half(&fd) != NULL);
        write_half(&fd);
        wait(NULL);
    } else if (is("RWF_DSYNC")) {
        MUST(pwritev2(fd, &(struct iovec){text, SIZE}, 1, 0, RWF_DSYNC));
    } else {
        if (is("fallocate")) MUST(fallocate(fd, 0, 0, SIZE));
        MUST(write(fd, text, SIZE)); // written
    }
}

static void make_durable(int fd) {
    if (is("fdatasync")) MUST(fdatasync(fd));
    else if (is("sync")) sync();
    else if (is("syncfs")) MUST(syncfs(fd));
    else if (is("sync_file_range")) MUST(sync_file_range(fd, 0, SIZE, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER));
    else if (!strstr("unsynced mapped mapped-unsynced mprotect O_SYNC RWF_DSYNC clock", way)) MUST(fsync(fd));
}

static void replace(void) {
    int fd = is("O_TMPFILE") ? open(".", O_TMPFILE | O_RDWR, 0644)
                             : open("data.new", O_CREAT | O_RDWR | (is("O_SYNC") ? O_SYNC : 0), 0644);
    if (is("rename-first")) MUST(rename("data.new", "data")); // too early
    fill(fd);
    make_durable(fd);
    if (is("O_TMPFILE")) {
        char link[32];
        sprintf(link, "/proc/self/fd/%d", fd);
        MUST(linkat(AT_FDCWD, link, AT_FDCWD, "data.new", AT_SYMLINK_FOLLOW));
    }
    if (is("unlink-first")) MUST(unlink("data")); // unlinked
    if (is("exchange")) MUST(renameat2(AT_FDCWD, "data.new", AT_FDCWD, "data", RENAME_EXCHANGE));
    else if (!is("rename-first")) MUST(rename("data.new", "data")); // renamed
    if (!is("directory-unsynced")) sync_directory(".");
}

// Moves the data into a new directory, as a compressor moves it into a new file.
static void archive(void) {
    MUST(read(open("data", O_RDONLY), text + 1, SIZE - 1));
    MUST(mkdir("old", 0755));
    int fd = open("old/data", O_CREAT | O_WRONLY, 0644);
    fill(fd);
    MUST(fsync(fd));
    if (is("archive")) sync_directory("old"), sync_directory(".");
    MUST(unlink("data")); // archived
    sync();
}

int main(int count, char **arguments) {
    way = arguments[count - 1];
    memset(text, 'n', SIZE);
    if (is("clock")) clock_gettime(CLOCK_MONOTONIC, (struct timespec *)text);
    if (is("truncate") || is("overwrite") || is("append")) {
        int fd = open("data", O_WRONLY | (is("truncate") ? O_TRUNC : is("append") ? O_APPEND : 0)); // opened
        fill(fd);
        MUST(fsync(fd));
    } else if (is("archive") || is("archive-unnamed")) {
        archive();
    } else {
        replace();
    }
}
