// Makes the system calls that its arguments name. Those that take no path act on the file that was opened last.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CALL(name, count) (!strcmp(*words, name) && (used = count, 1))
#define PUNCH_HOLE (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)
#define NUMBER(index) strtol(words[index], NULL, 0)

int main(int count, char **words) {
    static char bytes[1 << 16];
    int file = -1, used = 0;
    for (words++; *words; words += used + 1) {
        long result = -1;
        if (CALL("create", 1)) result = file = open(words[1], O_WRONLY | O_CREAT | O_TRUNC, 0644);
        if (CALL("open", 1)) result = file = open(words[1], O_WRONLY);
        if (CALL("open-dsync", 1)) result = file = open(words[1], O_WRONLY | O_DSYNC);
        if (CALL("open-directory", 1)) result = file = open(words[1], O_RDONLY);
        if (CALL("close", 0)) result = close(file);
        // write OFFSET LENGTH LETTER
        if (CALL("write", 3)) result = pwrite(file, memset(bytes, *words[3], NUMBER(2)), NUMBER(2), NUMBER(1));
        if (CALL("truncate", 1)) result = ftruncate(file, NUMBER(1));
        if (CALL("fallocate", 1)) result = fallocate(file, 0, 0, NUMBER(1));
        if (CALL("punch", 2)) result = fallocate(file, PUNCH_HOLE, NUMBER(1), NUMBER(2));
        if (CALL("chmod", 1)) result = fchmod(file, NUMBER(1));
        if (CALL("fsync", 0)) result = fsync(file);
        if (CALL("fdatasync", 0)) result = fdatasync(file);
        if (CALL("syncfs", 0)) result = syncfs(file);
        if (CALL("rename", 2)) result = rename(words[1], words[2]);
        if (CALL("exchange", 2)) result = renameat2(AT_FDCWD, words[1], AT_FDCWD, words[2], RENAME_EXCHANGE);
        if (CALL("link", 2)) result = link(words[1], words[2]);
        if (CALL("symlink", 2)) result = symlink(words[1], words[2]);
        if (CALL("unlink", 1)) result = unlink(words[1]);
        if (CALL("mkdir", 1)) result = mkdir(words[1], 0755);
        if (CALL("rmdir", 1)) result = rmdir(words[1]);
        if (result < 0) err(1, "%s", *words);
    }
}
