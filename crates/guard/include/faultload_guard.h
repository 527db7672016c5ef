// faultload's guard: error-detection mechanisms for programs, and their interface to faultload. See docs/guard.md.
// This file is generated from src/c. To update it, run: UPDATE_HEADER=1 cargo test -p faultload-guard header

#ifndef FAULTLOAD_GUARD_H
#define FAULTLOAD_GUARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum faultload_handling { FAULTLOAD_STOP = 0, FAULTLOAD_FLUSH_AND_GO_ON = 3, FAULTLOAD_GO_ON = 5 };
enum faultload_region { FAULTLOAD_CODE = 0, FAULTLOAD_STATIC = 1, FAULTLOAD_HEAP = 2, FAULTLOAD_STACK = 3 };
enum { FAULTLOAD_STOPPED = 70 };

typedef void faultload_body(void *context);
typedef void faultload_work(const void *input, void *result);

// An optimisation barrier: the compiler must forget what it knows of a variable and of the memory that it points to.
#define FAULTLOAD_OPAQUE(variable) __asm__ volatile("" : : "r"(&(variable)) : "memory")

// An executable assertion about a variable, or about what it points to. It evaluates to true if the condition held.
#define FAULTLOAD_ASSERT(variable, condition) \
    __extension__({ FAULTLOAD_OPAQUE(variable); faultload_assert((condition), #condition); })

// Returns whether the program is a node of an experiment. If not, marks and requests for faults do nothing.
bool faultload_is_in_experiment(void);

// Triggers the experiment's faults whose on_mark is this name, and returns without waiting for them.
void faultload_mark(const char *name);

// Prepares for bit flips, so that the first is as quick as the later ones. Calling it is optional.
void faultload_init(void);

// Flips a random bit of a faultload_region. Returns the byte's address, or NULL if nothing was flipped.
void *faultload_flip_in(int region);

// Flips a random bit of a buffer. Returns the byte's address, or NULL if nothing was flipped.
void *faultload_flip(void *bytes, size_t size);

// Flips one bit, from 0 to 7, of a byte, which may be code. Returns its address, or NULL if nothing was flipped.
void *faultload_flip_at(void *byte, int bit);

// Sets the faultload_handling for every failed check. The default is to exit with FAULTLOAD_STOPPED.
void faultload_set_handling(int handling);

// Reports an error that the program's own mechanism has found. Returns only if the handling is to continue.
void faultload_detected(const char *mechanism, const char *detail);

// Writes the reports that FAULTLOAD_GO_ON has deferred. A normal exit does so too.
void faultload_flush(void);

// Reports fatal signals as detected errors, with a separate faultload_handling. The program can continue only if
// the signal arose inside faultload_attempt, or another process sent it. Returns false and sets errno on failure.
bool faultload_catch_fatal_signals(int handling);

// Calls body(context) and returns 0. If a fatal signal is caught in the body, leaves it as longjmp would and
// returns the signal's number.
int faultload_attempt(faultload_body *body, void *context);

// Reports a detected error unless held is true, and returns held. Prefer FAULTLOAD_ASSERT, whose condition the
// optimiser cannot evaluate in advance.
bool faultload_assert(bool held, const char *what);

// Runs the work twice: once into result, and once into a copy of what result held before. Returns true if the two
// results are byte for byte the same, and otherwise reports a detected error.
bool faultload_twice(faultload_work *work, const void *input, void *result, size_t size);

// Votes on three values of the same size. Returns one that is byte for byte the same as another, or NULL. An
// outvoted value is reported, but does not stop the program.
const void *faultload_vote(const void *first, const void *second, const void *third, size_t size);

// Multiplies a (rows by inner) by b (inner by columns), all in row-major order. Returns true if the checksums of
// the product are right.
bool faultload_multiply(const double *a, const double *b, double *result, size_t rows, size_t inner, size_t columns);

// Adds two matrices (rows by columns) in row-major order. Returns true if the checksums of the sum are right.
bool faultload_add(const double *a, const double *b, double *result, size_t rows, size_t columns);

// Adds a step and its check's outcome to a control-flow signature, which must start as 0. Returns held.
bool faultload_step(uint64_t *flow, uint32_t step, bool held);

// Returns whether exactly these steps were taken, in this order, and every check held. Resets the signature to 0.
bool faultload_verify(uint64_t *flow, const uint32_t *steps, size_t count);

// Allocates zeroed pages for data that is to be write-protected. Returns NULL on failure.
void *faultload_map(size_t size);

// Write-protects pages from faultload_map, or makes them writable again. Returns false and sets errno on failure.
bool faultload_set_locked(void *pages, size_t size, bool locked);

// Frees pages from faultload_map.
void faultload_unmap(void *pages, size_t size);

// Starts or resets the watchdog timer, which uses SIGALRM. A timeout of 0 stops it. Returns false and sets errno
// on failure.
bool faultload_watchdog(uint64_t microseconds);

#ifdef __cplusplus
}
#endif

#endif
