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

void isolate_flush_stdio(void) { fflush(NULL); }

void isolate_unbuffer_stdout(void) { setvbuf(stdout, NULL, _IONBF, 0); }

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

/* The caller may be busy training while a sample takes too much memory, so the sandbox watches itself. The deadlock
   rule knows this thread by its name, and does not count it as a sign of life. */
static void *watch_memory(void *unused) {
    (void)unused;
    prctl(PR_SET_NAME, "isolate-guard");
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
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* Signals for the process must not land on the guard. */
    pthread_t thread;
    int error = pthread_create(&thread, NULL, watch_memory, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return -(error ? error : pthread_detach(thread));
}
