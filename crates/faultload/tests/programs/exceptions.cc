// A C++ target for the instruction clock. Unwinding follows return addresses, so these must be the native ones.
#include <cstdio>

struct Noisy {
    int depth;
    ~Noisy() { std::printf("leaving %d\n", depth); }
};

[[gnu::noinline]] static void descend(int depth) {
    Noisy noisy{depth};
    if (depth == 0)
        throw 42;
    if (depth > 0)
        descend(depth - 1);
}

int main() {
    try {
        descend(1);
    } catch (int thrown) {
        std::printf("caught %d\n", thrown);
    }
}
