// A target for the mutate model. Built without optimisation, each marked line offers one kind of mistake.
#include <stdio.h>

static int balance, unused;

static void deposit(void) { balance += 5; }
static void idle(void) {}

static int never_run(void) { return balance > 3 ? 8 : 9; }

int main(int count, char **arguments) {
    deposit(); /* line 12 */
    idle(); /* line 13 */
    unused = 4; /* line 14 */
    if (balance >= 5) /* line 15 */
        balance = 40; /* line 16 */
    printf("%d\n", count > 9 ? never_run() : balance);
}
