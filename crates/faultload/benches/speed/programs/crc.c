/* Prints the CRC-32 of a megabyte of data, repeated as many times as the argument says. */
#include <stdio.h>
#include <stdlib.h>

static unsigned table[256];
static unsigned char data[1 << 20];

int main(int argc, char **argv) {
    long rounds = argc > 1 ? atol(argv[1]) : 1;
    for (unsigned byte = 0; byte < 256; byte++) {
        unsigned rest = byte;
        for (int bit = 0; bit < 8; bit++)
            rest = rest >> 1 ^ (rest & 1 ? 0xedb88320 : 0);
        table[byte] = rest;
    }
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = i * i >> 7;
    unsigned crc = ~0u;
    while (rounds--)
        for (size_t i = 0; i < sizeof data; i++)
            crc = crc >> 8 ^ table[(crc ^ data[i]) & 0xff];
    printf("%08x\n", ~crc);
}
