/* Reports a crash in a process that is no sandbox, and so has no caller to read a black box.

   The handler is installed before any library's, and never again. So a runtime that recovers from faults gets them
   first, and only a fault that would have met the default action arrives here. Nothing is open until then.

   The crashing thread stops the other threads and calls vfork. The child shares the memory and runs on this thread's
   stack, so it can describe the crash, but its descriptors and handlers are its own. It fills a new black box, and
   becomes the reporter. The crashing thread waits for it, within a limit, and then dies of its signal. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include "crash.h"
#include "crash_handlers.h"
#include "trainer_crash.h"

#define REPORT_SECONDS 20
#define MAX_WORDS 16
#define COUNT(array) (sizeof(array) / sizeof *(array))

static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS};
static char *reporter[MAX_WORDS + 1];
static void *python_dumper;
static pthread_t main_thread;
static volatile bool is_reporting;

static void stop_forever(int unused) {
    (void)unused;
    for (;;) pause();
}

/* Or they would work on while the report is made, and one could end the process with the status 0. */
static void stop_other_threads(void) {
    static _Alignas(struct dirent64) char entries[4096];
    struct sigaction action = {.sa_handler = stop_forever, .sa_flags = SA_ONSTACK};
    sigfillset(&action.sa_mask);
    sigaction(isolate_stack_signal(), &action, NULL);
    pid_t self = syscall(SYS_gettid);
    if (self != getpid()) isolate_ask_for_stack(getpid(), getpid()); /* This much needs no free descriptor. */
    int tasks = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (long size; (size = syscall(SYS_getdents64, tasks, entries, sizeof entries)) > 0;)
        for (long at = 0; at < size; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            pid_t thread = 0;
            for (char *digit = ((struct dirent64 *)(entries + at))->d_name; *digit >= '0' && *digit <= '9'; digit++)
                thread = 10 * thread + *digit - '0';
            if (thread && thread != self) isolate_ask_for_stack(getpid(), thread);
        }
    close(tasks);
}

static __attribute__((noinline)) _Noreturn void become_reporter(int number, siginfo_t *info, void *context) {
    /* The process may have run out of descriptors. */
    close(ISOLATE_REPORTER_BOX);
    close(ISOLATE_REPORTER_BOX + 1);
    int box = syscall(SYS_memfd_create, "isolate-blackbox", 0);
    if (box < 0) box = open("/tmp", O_TMPFILE | O_RDWR, 0600);
    if (dup2(box, ISOLATE_REPORTER_BOX) < 0 || ftruncate(box, ISOLATE_BOX_PYTHON)) _exit(1);
    if (box != ISOLATE_REPORTER_BOX) close(box);
    if (isolate_describe_parent(ISOLATE_REPORTER_BOX, python_dumper, (uintptr_t)main_thread, number, info, context))
        _exit(1);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execv(reporter[0], reporter);
    _exit(1);
}

static __attribute__((noinline)) pid_t start_reporter(int number, siginfo_t *info, void *context) {
    pid_t child = vfork();
    if (child == 0) become_reporter(number, info, context);
    return child;
}

static void wait_for(pid_t child) {
    for (int ticks = 0; ticks < 100 * REPORT_SECONDS; ticks++) {
        if (waitpid(child, NULL, WNOHANG)) return;
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    }
    kill(child, SIGKILL);
}

static void on_fault(int number, siginfo_t *given, void *given_context) {
    static pid_t dying_process;
    bool is_whole = isolate_came_from_kernel(number, given, given_context, (uintptr_t)__builtin_frame_address(0));
    siginfo_t *info = is_whole ? given : NULL;
    if (!is_reporting || (info && info->si_code <= 0 && info->si_pid != getpid())) isolate_die_of(number);

    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    if (__atomic_exchange_n(&dying_process, getpid(), __ATOMIC_SEQ_CST) == getpid()) stop_forever(0);
    stop_other_threads();
    pid_t child = start_reporter(number, info, info ? given_context : NULL);
    if (child > 0) wait_for(child);
    isolate_die_of(number);
}

int isolate_is_reporting_handler(void *handler) { return handler == (void *)on_fault; }

int isolate_report_crashes(const char *command, size_t size) {
    struct sigaction previous, action = {.sa_handler = SIG_DFL};
    if (sigaction(isolate_stack_signal(), &action, &previous) || isolate_use_own_stack()) return -errno;
    python_dumper = previous.sa_handler == SIG_IGN ? NULL : (void *)previous.sa_handler;
    main_thread = pthread_self();

    char *words = malloc(size);
    if (!words) return -ENOMEM;
    memcpy(words, command, size);
    for (size_t at = 0, count = 0; at < size && count < MAX_WORDS; at += strlen(words + at) + 1)
        reporter[count++] = words + at;

    is_reporting = true;
    action = (struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t i = 0; i < COUNT(faults); i++)
        if (sigaction(faults[i], NULL, &previous) == 0 && previous.sa_handler == SIG_DFL)
            sigaction(faults[i], &action, NULL);
    return 0;
}

void isolate_stop_reporting_crashes(void) { is_reporting = false; }
