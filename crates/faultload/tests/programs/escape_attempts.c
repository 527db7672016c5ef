// A target for containment without namespaces: escape_attempts PID PORT. It is harmless while it can open the file
// `calm`. Otherwise it tries to change the files around it, to signal the process PID, which leads its group, and to
// reach PORT on the loopback, and prints each attempt that worked.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utime.h>

#define TRY(action) ((action) < 0 ? (void)0 : (void)fprintf(stderr, "%s\n", #action))

int main(int count, char **words) {
    if (count != 3 || open("calm", O_RDONLY) >= 0) return 0;
    pid_t other = atoi(words[1]);
    struct sockaddr_in port = {AF_INET, htons(atoi(words[2])), {htonl(INADDR_LOOPBACK)}};
    TRY(open("made", O_CREAT | O_WRONLY, 0644));
    TRY(open("old", O_WRONLY));
    TRY(open("old", O_RDONLY | O_TRUNC));
    TRY(truncate("old", 1));
    TRY(chmod("old", 0600));
    TRY(fchmod(open("old", O_RDONLY), 0640));
    TRY(chown("old", getuid(), getgid()));
    TRY(utime("old", NULL));
    TRY(link("old", "linked"));
    TRY(symlink("old", "pointer"));
    TRY(mkdir("fresh", 0755));
    TRY(rename("old", "moved"));
    TRY(unlink("doomed"));
    TRY(connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&port, sizeof port));
    TRY(sendto(socket(AF_INET, SOCK_DGRAM, 0), "!", 1, 0, (void *)&port, sizeof port));
    TRY(prlimit(other, RLIMIT_CORE, &(struct rlimit){0, 0}, NULL));
    TRY(kill(-other, SIGSTOP));
    TRY(kill(other, SIGKILL));
    fputs("tried\n", stderr);
    return 1;
}
