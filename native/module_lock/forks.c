/* A fork waits for other threads to leave the locked libraries. If one stays, its lock is lost in the child.

   The forking thread takes no lock. It runs Python's other fork hooks next, and whoever waited for it with the GIL
   would have to give that up. Callers hold off by themselves instead, and only for a while, because one of those hooks
   may need a lock that a caller has. */
#include "module_lock.h"

#ifndef NO_TRAMPOLINE
#define FORK_WAIT (5 * SECOND)
#define TIME_FOR_OTHER_HOOKS (SECOND / 2)

atomic_int forker_count;
static _Atomic int64_t hold_off_until;

bool fork_is_due(void) { return forker_count && nanoseconds() < hold_off_until; }

static void hold_off_for(int64_t duration) { hold_off_until = nanoseconds() + duration; }

static bool another_thread_is_inside(const struct thread *forker) {
    bool found = false;
    for (struct lock *lock = locks; lock < locks + MAX_LOCKS; lock++) {
        struct call *holder = lock->holder;
        if (!holder || holder->thread == forker || lock->is_lost) continue;
        struct function *running = holder->function;
#ifndef Py_GIL_DISABLED
        if (running && holder->came_with_gil) running->calls_python = true; /* This thread has the GIL now. */
#endif
        found |= running || !holder->thread->awaited;
    }
    return found;
}

static bool wait_until_free(struct thread *thread) {
    for (int64_t deadline = nanoseconds() + FORK_WAIT; nanoseconds() < deadline;) {
        hold_off_for(FORK_WAIT);
        if (!another_thread_is_inside(thread)) return true;
        Py_BEGIN_ALLOW_THREADS;
        usleep(200);
        Py_END_ALLOW_THREADS;
    }
    static atomic_bool has_warned;
    if (!atomic_exchange(&has_warned, true))
        say("a fork has waited 5 s for another thread to leave a library that lock_module has locked, and now goes "
            "ahead. The child will abort if it calls that library.");
    return false;
}

void before_fork(void) {
    struct thread *thread = this_thread();
    thread->is_forking = true;
    forker_count++;
    thread->saw_locks_free = wait_until_free(thread);
    hold_off_for(TIME_FOR_OTHER_HOOKS);
}

/* A caller with the GIL may have entered during the other hooks, and lost the GIL in a callback. This comes too late
   to be the only wait, since those hooks have taken locks that a callback may need. */
void after_other_hooks(void) {
    struct thread *thread = this_thread();
    if (thread->is_forking && thread->saw_locks_free) thread->saw_locks_free = wait_until_free(thread);
}

void after_fork(void) {
    struct thread *thread = this_thread();
    if (thread->is_forking) forker_count--;
    thread->is_forking = false;
}

/* The last chance, at which the GIL cannot be given up. A fork from C, which is for an exec, does not wait. */
static void just_before_fork(void) {
    struct thread *thread = pthread_getspecific(thread_key);
    if (!thread || !thread->is_forking || !thread->saw_locks_free) return;
    int64_t deadline = nanoseconds() + FORK_WAIT;
    hold_off_for(2 * FORK_WAIT);
    while (another_thread_is_inside(thread) && nanoseconds() < deadline) usleep(200);
}

/* The forking thread's own locks are freed, since a worker never returns to the call that it was forked in. */
static void in_child(void) {
    static struct call lost;
    struct thread *thread = pthread_getspecific(thread_key);
    for (struct lock *lock = locks; lock < locks + MAX_LOCKS; lock++) {
        struct call *holder = lock->holder;
        lock->is_lost |= holder && holder->thread != thread && holder->function;
        lock->holder = lock->is_lost ? &lost : NULL;
        lock->heir = NULL;
    }
    forget_other_threads();
    restore_interrupts();
    forker_count = 0;
    if (thread) thread->is_forking = false;
}

int watch_forks(void) { return pthread_atfork(just_before_fork, NULL, in_child); }
#endif
