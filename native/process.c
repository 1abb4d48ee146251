#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>
#include "process.h"

#define GUARD_PERIOD_US 5000
#define OWN_STACK_SIZE (1024 * 1024)

int isolate_die_with_parent(void) { return prctl(PR_SET_PDEATHSIG, SIGKILL) ? -errno : 0; }

static int handle(int signal, void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    return sigaction(signal, &action, NULL) ? -errno : 0;
}

static void end_group(int signal) {
    (void)signal;
    kill(-getpid(), SIGKILL);
}

int isolate_lead_group(int signal) {
    int on_parent_death = 0;
    if (getpgrp() != getpid() && setpgid(0, 0)) return -errno;
    if (prctl(PR_GET_PDEATHSIG, &on_parent_death) || !on_parent_death) return 0;
    int error = handle(signal, end_group);
    return error ? error : prctl(PR_SET_PDEATHSIG, signal) ? -errno : 0;
}

static pid_t survivor;

static void survive(int signal) {
    if (getpid() == survivor) return;
    handle(signal, SIG_DFL); /* This is a child of the surviving process, and dies as usual. */
    raise(signal);
}

int isolate_survive(int signal) {
    survivor = getpid();
    return handle(signal, survive);
}

static struct {
    int descriptor, substitute, is_hooked;
} withheld;

static void withhold(void) {
    if (withheld.descriptor >= 0) dup3(withheld.substitute, withheld.descriptor, O_CLOEXEC);
    withheld.descriptor = -1; /* The child may come to use the number for something else. */
}

int isolate_withhold_from_forks(int descriptor, int substitute) {
    withheld.descriptor = descriptor;
    withheld.substitute = substitute;
    if (withheld.is_hooked) return 0;
    withheld.is_hooked = 1;
    return -pthread_atfork(NULL, NULL, withhold);
}

#ifdef __GLIBC__
static __thread pthread_once_t once;
static __thread int once_in_progress;

static void read_once(void) { once_in_progress = once; }

/* glibc counts forks, to tell a pthread_once that is in progress from one that a fork has cut short. While the routine
   runs, the control word holds that count above two bits of state. */
int isolate_forks_since_exec(void) {
    once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_once);
    return (once_in_progress & 3) == 1 ? once_in_progress >> 2 : -1;
}
#else
int isolate_forks_since_exec(void) { return -1; }
#endif

uintptr_t isolate_find_function(const char *path, const char *name) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    return library ? (uintptr_t)dlsym(library, name) : 0;
}

static volatile int64_t *answer_slot;

static void answer_question(int signal) {
    (void)signal;
    int saved = errno;
    struct itimerval timer;
    siginfo_t child = {0};
    int timed = getitimer(ITIMER_REAL, &timer) == 0 && (timer.it_value.tv_sec || timer.it_value.tv_usec);
    int parent = waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0;
    *answer_slot = timed || parent ? ISOLATE_SOMETHING_PENDING : ISOLATE_NOTHING_PENDING;
    errno = saved;
}

int isolate_answer_questions(int signal, uintptr_t answer) {
    answer_slot = (volatile int64_t *)answer;
    return handle(signal, answer_question);
}

int isolate_start_own_thread(void *(*run)(void *)) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, OWN_STACK_SIZE);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    /* A thread starts with its maker's name, which is how the deadlock rule knows it. */
    char name[16] = {0};
    prctl(PR_GET_NAME, name);
    prctl(PR_SET_NAME, "isolate-guard");
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, run, NULL);
    if (error == EINVAL) error = pthread_create(&thread, NULL, run, NULL); /* Thread-local variables fill the stack. */
    prctl(PR_SET_NAME, name);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return -(error ? error : pthread_detach(thread));
}

int64_t isolate_private_memory(void) {
    char text[128] = {0};
    int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (file < 0) return -errno;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    long long resident, shared;
    if (size <= 0 || sscanf(text, "%*s %lld %lld", &resident, &shared) != 2) return -EIO;
    return (resident - shared) * sysconf(_SC_PAGESIZE);
}

static struct {
    int64_t limit;
    volatile int64_t *flag;
    pthread_t served;
} guard;

/* The caller may be busy training while a sample takes too much memory, so the sandbox watches itself. */
static void *watch_memory(void *unused) {
    (void)unused;
    while (isolate_private_memory() <= guard.limit) usleep(GUARD_PERIOD_US);
    *guard.flag = 1;
    pthread_kill(guard.served, SIGABRT); /* The crash handler records where that thread is. */
    sleep(1);
    kill(getpid(), SIGKILL);
    return NULL;
}

int isolate_guard_memory(int64_t limit, uintptr_t flag) {
    guard.limit = limit;
    guard.flag = (volatile int64_t *)flag;
    guard.served = pthread_self();
    return isolate_start_own_thread(watch_memory);
}
