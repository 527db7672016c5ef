// Copies `in` to stdout, and learns of errors only from `ferror` and `fclose`. With an argument, it does not ask.
#include <stdio.h>

int main(int count, char **arguments) {
    char block[16];
    FILE *in = fopen("in", "r");
    if (!in || !fgets(block, sizeof block, in)) return 1;
    puts(block);
    for (size_t length; (length = fread(block, 1, sizeof block, in)) > 0;) fwrite(block, 1, length, stdout);
    return count < 2 && (ferror(in) || ferror(stdout) || fclose(stdout));
}
