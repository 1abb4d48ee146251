/* One mutex around the planner of every loaded FFTW.

   It is not the lock behind locked("fftw"). It is only ever held inside FFTW, by a thread that needs no GIL to
   finish, so a thread may wait for it with the GIL in hand, as pyFFTW does when it destroys a plan. For the same
   reason it is taken in pthread_atfork: a Python hook would hold it while waiting to get the GIL back. */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include "fftw.h"
#include "imports.h"

#define FORK_WAIT_SECONDS 5
#define SYMBOL_SIZE 64

typedef void hook(void);
typedef void *address_function(void *);
typedef void set_hooks_function(hook *before, hook *after);
typedef void awake_function(void *plan, int wakefulness);

static pthread_mutex_t planner = PTHREAD_MUTEX_INITIALIZER;
/* A recursive mutex would not do: it knows its owner by a thread id, which changes in a fork. */
static __thread unsigned depth;
static __thread bool taken_for_fork;
static bool lost_in_fork;

static void enter_planner(void) {
    if (lost_in_fork) {
        /* A hook cannot report an error, and the planner's tables are half changed. */
        static const char message[] = "isolate: FFTW's planner was held by another thread during the fork, so this "
                                      "process cannot use it. Finish planning before forking, or start workers "
                                      "with multiprocessing_context=\"spawn\".\n";
        ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);
        (void)written;
        abort();
    }
    if (depth++ == 0) pthread_mutex_lock(&planner);
}

static void leave_planner(void) {
    /* A thread that was already planning when the hooks were set leaves without having entered. */
    if (depth > 0 && --depth == 0) pthread_mutex_unlock(&planner);
}

static void before_fork(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FORK_WAIT_SECONDS;
    taken_for_fork = depth == 0 && !lost_in_fork && pthread_mutex_timedlock(&planner, &deadline) == 0;
}

static void after_fork_in_parent(void) {
    if (taken_for_fork) pthread_mutex_unlock(&planner);
}

static void after_fork_in_child(void) {
    if (taken_for_fork) pthread_mutex_unlock(&planner);
    else if (depth == 0) lost_in_fork = true;
}

static void watch_forks(void) { pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child); }

/* FFTW 3.3.5, which pyFFTW's wheels bundle, calls no hook when it destroys a plan. The one step of that which touches
   shared state (the tables of twiddle factors) is plan_awake, and the library calls it through its own table of
   imports. So that entry is pointed here. plan_awake only dispatches on the plan, so the function from one copy of
   FFTW serves all copies. */
static awake_function *plan_awake;

static void guarded_plan_awake(void *plan, int wakefulness) {
    enter_planner();
    plan_awake(plan, wakefulness);
    leave_planner();
}

static bool redirect(void **entry, awake_function *original) {
    if (!plan_awake) plan_awake = original;
    return isolate_redirect_import(entry, guarded_plan_awake) == 0;
}

static void *symbol_named(void *handle, const char *prefix, const char *name) {
    char symbol[SYMBOL_SIZE];
    snprintf(symbol, sizeof symbol, "%s_%s", prefix, name);
    return dlsym(handle, symbol);
}

/* dlsym also searches a library's dependencies, which are visited separately. */
static bool lies_in(const struct link_map *library, const void *address) {
    Dl_info found, own;
    return address && dladdr(address, &found) && dladdr(library->l_ld, &own) && found.dli_fbase == own.dli_fbase;
}

static int guard(void *handle, const char *prefix, address_function *real_address) {
    struct link_map *library;
    if (dlinfo(handle, RTLD_DI_LINKMAP, &library)) return -ENOENT;
    /* Other libraries offer FFTW's interface without its planner, and word their version differently. */
    const char *version = symbol_named(handle, prefix, "version");
    if (!lies_in(library, version) || strncmp(version, "fftw-", 5) != 0) return ISOLATE_FFTW_ABSENT;
    set_hooks_function *set_hooks = real_address(symbol_named(handle, prefix, "set_planner_hooks"));
    if (!set_hooks) return ISOLATE_FFTW_NO_HOOKS;

    char symbol[SYMBOL_SIZE];
    snprintf(symbol, sizeof symbol, "%s_plan_awake", prefix);
    bool skips_destroy = strncmp(version, "fftw-3.3.5", 10) == 0;
    awake_function *original = skips_destroy ? real_address(dlsym(handle, symbol)) : NULL;
    void **entry = original ? isolate_import_entry(library, symbol) : NULL;

    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    /* Under the mutex, so that no thread gets through the first hook before the second is set. */
    enter_planner();
    set_hooks(enter_planner, leave_planner);
    bool complete = !skips_destroy || (entry && redirect(entry, original));
    leave_planner();
    return complete ? ISOLATE_FFTW_GUARDED : ISOLATE_FFTW_PLANNING_ONLY;
}

int isolate_guard_fftw(const char *path, const char *prefix, uintptr_t real_address) {
    if (lost_in_fork) return -ENOTRECOVERABLE;
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return -ENOENT;
    int outcome = guard(handle, prefix, (address_function *)real_address);
    /* A guarded copy stays loaded, since plan_awake may point into it. */
    if (outcome != ISOLATE_FFTW_GUARDED) dlclose(handle);
    return outcome;
}
