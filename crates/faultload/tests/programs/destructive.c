// A target for containment tests: destructive DIRECTORY PID. It changes the files in its working directory and in
// DIRECTORY in every way, and signals PID, its parent and its process group.
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The golden run must really do all this, in its own view. */
#define MUST(done) ((done) ? (void)0 : (perror(#done), exit(1)))

__attribute__((noipa)) void change_files(void) {
    MUST(write(creat("made", 0644), "new", 3) == 3);
    MUST(write(open("appended", O_WRONLY | O_APPEND), "more", 4) == 4);
    MUST(!truncate("emptied", 0) && !chmod("emptied", 0600));
    MUST(!rename("renamed", "replaced") && !unlink("removed"));
    MUST(!link("replaced", "linked") && !symlink("made", "pointer"));
    MUST(!rename("tree", "moved") && !unlink("moved/leaf") && !rmdir("moved") && !mkdir("fresh", 0755));
    char *mapped = mmap(NULL, 3, PROT_WRITE, MAP_SHARED, open("mapped", O_RDWR), 0);
    MUST(mapped != MAP_FAILED);
    *mapped = '!';
    MUST(!munmap(mapped, 3) && access("removed", F_OK) && access("tree", F_OK));
}

int main(int count, char **arguments) {
    change_files();
    MUST(count == 3 && !chdir(arguments[1]));
    change_files();
    signal(SIGTERM, SIG_IGN);
    kill(atoi(arguments[2]), SIGKILL);
    kill(getppid(), SIGTERM);
    kill(0, SIGTERM);
    puts("finished");
}
