// A library to preload. Its flock takes a byte-range lock on the whole file, as the kernel's does on NFS.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/file.h>

int flock(int descriptor, int operation) {
    struct flock everything = {.l_whence = SEEK_SET, .l_start = 0, .l_len = 0};
    switch (operation & ~LOCK_NB) {
    case LOCK_EX: everything.l_type = F_WRLCK; break;
    case LOCK_SH: everything.l_type = F_RDLCK; break;
    default: everything.l_type = F_UNLCK;
    }
    int command = operation & LOCK_NB ? F_OFD_SETLK : F_OFD_SETLKW;
    return fcntl(descriptor, command, &everything);
}
