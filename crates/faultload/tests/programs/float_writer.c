// Writes the global `values` to the file `out`, in the format that its argument names, or prints them.
#include <stdio.h>
#include <string.h>

double values[2] = {1.0, 4.0};

int main(int count, char **arguments) {
    if (count < 2) return printf("x = %.17g\ny = %.17g\n", values[0], values[1]) < 0;
    FILE *out = fopen("out", "wb");
    if (!strcmp(arguments[1], "npy")) {
        const char *header = "{'descr': '<f8', 'fortran_order': False, 'shape': (2,), }\n";
        fprintf(out, "\x93NUMPY%c%c%c%c%s", 1, 0, (int)strlen(header), 0, header);
    }
    fwrite(values, sizeof values, 1, out);
    if (count > 2) puts("wrote 2 numbers");
    return fclose(out);
}
