/* Preloaded into a program, this holds up its segmentation fault so that its other threads can finish logging. */
#include <signal.h>
#include <unistd.h>

/* On return the instruction faults again, and the default action ends the program. */
static void delay(int number) { sleep(2); }

__attribute__((constructor)) static void install(void) {
    struct sigaction action = {.sa_handler = delay, .sa_flags = SA_RESETHAND};
    sigaction(SIGSEGV, &action, 0);
}
