/* A runtime that recovers from the faults on its own guard page, and gives up on other faults in one of many ways. */
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int lines_to_print;
static char *guard;
static const char *way;
static struct sigaction previous[32];
static jmp_buf trap;
static volatile int expects_trap;

static int is(const char *name) { return strcmp(way, name) == 0; }

static void give_up(int number, siginfo_t *info, void *context) {
    struct sigaction *older = &previous[number];
    for (int i = 0; i < lines_to_print; i++) write(STDERR_FILENO, "a frame of the stack\n", 21);
    if (is("chain") || is("chain the number alone")) {
        if (older->sa_handler == SIG_DFL) signal(number, SIG_DFL);
        else if (is("chain")) older->sa_sigaction(number, info, context);
        else older->sa_sigaction(number, (void *)1, NULL);
    }
    if (is("restore") || is("restore and raise")) sigaction(number, older, NULL);
    if (is("reset") || is("reset and raise") || is("reset and kill")) signal(number, SIG_DFL);
    if (is("restore and raise") || is("reset and raise")) raise(number);
    if (is("reset and kill")) kill(getpid(), number);
    if (is("abort")) abort();
    if (is("_exit")) _exit(70);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    if (expects_trap) longjmp(trap, number);
    if (number == SIGSEGV && info->si_addr == guard) mprotect(guard, 1, PROT_READ | PROT_WRITE);
    else give_up(number, info, context);
}

void install(const char *name, int is_deferred) {
    static const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP};
    way = strdup(name);
    guard = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | (is_deferred ? 0 : SA_NODEFER)};
    for (int i = 0; i < 5; i++) sigaction(numbers[i], &action, &previous[numbers[i]]);
}

int touch_guard(int times) {
    for (int i = 0; i < times; i++) {
        mprotect(guard, 1, PROT_NONE);
        *(volatile char *)guard = 1;
    }
    return *guard;
}

/* Leaves the handler by longjmp, which needs SA_NODEFER. Returns the signal. */
int survive(int number) {
    static volatile int zero, *volatile nowhere;
    int caught = setjmp(trap);
    if ((expects_trap = !caught)) {
        if (number == SIGSEGV) *nowhere = 1;
        if (number == SIGBUS) zero = *(char *)mmap(NULL, 1, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);
#ifdef __x86_64__
        if (number == SIGILL) __builtin_trap();
        if (number == SIGFPE) zero = number / zero;
        if (number == SIGTRAP) __asm__("int3");
#endif
        raise(number);
    }
    return caught;
}
