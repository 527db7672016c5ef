// A target for replays that holds a fixed TCP port while it counts, so that two runs at once would collide.
#include <arpa/inet.h>
#include <stdio.h>

volatile int total;

__attribute__((noinline)) void count(void) {
    for (int i = 0; i < 1000; i++) total += i;
}

int main(void) {
    struct sockaddr_in port = {AF_INET, htons(4000), {htonl(INADDR_LOOPBACK)}};
    if (bind(socket(AF_INET, SOCK_STREAM, 0), (void *)&port, sizeof port)) return 1;
    count();
    printf("%d\n", total);
}
