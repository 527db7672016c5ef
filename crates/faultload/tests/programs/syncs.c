// Writes `out` and makes it durable in the way that its first argument names. With a second argument, it ignores the
// result of that call. It never checks `close`, which is right only if the data is known to be on the disk.
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define WAY(name) !strcmp(arguments[1], name)

int main(int count, char **arguments) {
    static char data[] = "some data\n";
    const long size = sizeof data - 1;
    int out = open("out", O_RDWR | O_CREAT | O_TRUNC, 0644), failed = 0;
    if (out < 0) return 1;
    if (WAY("msync") || WAY("mapped-fsync")) {
        char *map = ftruncate(out, 8192 + size) ? MAP_FAILED : mmap(0, 8192 + size, PROT_WRITE, MAP_SHARED, out, 0);
        if (map == MAP_FAILED) return 1;
        memcpy(map + 8192, data, size);
        failed = WAY("msync") ? msync(map + 4096, 4096 + size, MS_SYNC) : fsync(out);
    } else if (WAY("RWF_SYNC")) {
        failed = pwritev2(out, &(struct iovec){data, size}, 1, 0, RWF_SYNC) != size;
    } else if (write(out, data, size) != size) {
        return 1;
    } else if (WAY("syncfs")) {
        failed = syncfs(out);
    } else if (WAY("syncfs-of-directory")) {
        int directory = close(out) ? -1 : open(".", O_RDONLY);
        if (directory < 0) return 1;
        failed = syncfs(directory);
    } else if (WAY("sync_file_range")) {
        failed = sync_file_range(out, 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
    } else if (WAY("fsync-after-close")) {
        close(out);
        if ((out = open("out", O_RDONLY)) < 0) return 1;
        failed = fsync(out);
    } else if (WAY("only-starts-write-back")) {
        failed = sync_file_range(out, 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    close(out);
    return failed && count < 3;
}
