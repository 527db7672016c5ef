// faultload's guard: error checks for programs, and their way to talk to faultload. See docs/guard.md.
// Generated from src/c. To renew it: UPDATE_HEADER=1 cargo test -p faultload-guard header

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

// Makes the optimiser forget all that it knows of a variable, and of the memory that it points to.
#define FAULTLOAD_OPAQUE(variable) __asm__ volatile("" : : "r"(&(variable)) : "memory")

// An executable assertion about a variable, or about what it points to. It is true if the condition held.
#define FAULTLOAD_ASSERT(variable, condition) \
    __extension__({ FAULTLOAD_OPAQUE(variable); faultload_assert((condition), #condition); })

// Whether the program is a node of an experiment. If not, marks and requests for faults do nothing.
bool faultload_is_in_experiment(void);

// Fires the faults that have this name as their on_mark. It does not wait for them.
void faultload_mark(const char *name);

// Makes the first fault as quick as the later ones. Nothing else needs it.
void faultload_init(void);

// Flips a random bit of a faultload_region. Gives its byte, or NULL if nothing was flipped.
void *faultload_flip_in(int region);

// The same for a random bit of so many bytes.
void *faultload_flip(void *bytes, size_t size);

// The same for one bit, from 0 to 7, of a byte that may be code.
void *faultload_flip_at(void *byte, int bit);

// Chooses the faultload_handling of every check. The default is to exit with FAULTLOAD_STOPPED.
void faultload_set_handling(int handling);

// Reports an error that the program's own mechanism has found. Returns only if the handling is to go on.
void faultload_detected(const char *mechanism, const char *detail);

// Writes out the reports that FAULTLOAD_GO_ON has kept back. A normal exit does so too.
void faultload_flush(void);

// Reports fatal signals as detected errors, with a faultload_handling of their own. The program can go on only
// from inside faultload_attempt, or if another process sent the signal. False, with errno, if it fails.
bool faultload_catch_fatal_signals(int handling);

// Calls the body. Gives 0, or the fatal signal at which it was left as by longjmp.
int faultload_attempt(faultload_body *body, void *context);

// Use FAULTLOAD_ASSERT, whose condition the optimiser cannot work out in advance.
bool faultload_assert(bool held, const char *what);

// Has the work fill the result, and then a copy of what that held before. True if the two agree to the byte.
bool faultload_twice(faultload_work *work, const void *input, void *result, size_t size);

// One of at least two that agree to the byte, or NULL. One that is outvoted is reported, and stops nothing.
const void *faultload_vote(const void *first, const void *second, const void *third, size_t size);

// The product of a (rows by inner) and b (inner by columns), each row by row. True if its checksums hold.
bool faultload_multiply(const double *a, const double *b, double *result, size_t rows, size_t inner, size_t columns);

// The same for their sum.
bool faultload_add(const double *a, const double *b, double *result, size_t rows, size_t columns);

// Signs a check's outcome as this step of a flow, which starts as 0, and passes it on.
bool faultload_step(uint64_t *flow, uint32_t step, bool held);

// Whether just these steps were taken, in this order, and each check held. The flow then starts afresh.
bool faultload_verify(uint64_t *flow, const uint32_t *steps, size_t count);

// Zeroed pages for data that is to be locked, or NULL.
void *faultload_map(size_t size);

// Write-protects what faultload_map gave, or lifts that. False, with errno, if it fails.
bool faultload_set_locked(void *pages, size_t size, bool locked);

// Frees what faultload_map gave.
void faultload_unmap(void *pages, size_t size);

// Starts or resets the watchdog, which takes SIGALRM; 0 stops it. False, with errno, if it fails.
bool faultload_watchdog(uint64_t microseconds);

#ifdef __cplusplus
}
#endif

#endif
