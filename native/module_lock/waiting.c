/* Waiting for a library that another thread is in. A waiter is in the middle of somebody's C code, so it cannot raise.

   The caller may rely on the GIL across its call, as in `if (self->handle) close(self->handle); self->handle = NULL`.
   So a waiter keeps the GIL. It wakes now and then to see whether the holder needs something that the wait withholds:
   the GIL, the library's own thread, or another caller. */
#include "module_lock.h"
#include <linux/futex.h>
#include <sys/syscall.h>

#ifndef NO_TRAMPOLINE
#if PY_VERSION_HEX < 0x030d0000
#define Py_IsFinalizing _Py_IsFinalizing
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

#define SPINS 200
#define FIRST_NAP (MILLISECOND / 20)
#define LONGEST_NAP (50 * MILLISECOND)
#define LONGEST_NAP_WITH_GIL (2 * MILLISECOND)
#define STARVING MILLISECOND
/* How long a call must last before a waiter acts: on a finding that is known, on evidence, and on a suspicion. */
#define KNOWN (10 * MILLISECOND)
#define EVIDENT SECOND
#define SUSPECTED (10 * SECOND)
/* As for a sandbox, a deadlock beside threads that still wake is never proven, and so is given much longer. */
#define UNPROVEN_DEADLOCK (35 * SECOND)
#define WORTH_SAYING_IF_IDLE (3 * SECOND)
#define WORTH_SAYING (60 * SECOND)
#define WITHOUT_PROC (100 * MILLISECOND)

struct range interpreter, python_runtime;
PyObject *is_gil_enabled;

struct wait {
    struct function *function;
    struct lock *lock;
    struct call *call;
    PyThreadState *given_up;
    bool has_gil, has_slept, knows_origin, is_librarys;
    int lost_turns;
    int64_t start, nap;
    /* The call that holds the lock: for how long it has been seen, and for how long the process has been idle. */
    struct call *holder;
    uint64_t number;
    int64_t held_since, idle_since, cpu_time, held, idle;
};

/* PyGILState_Check always says yes once there is a subinterpreter. Before 3.12, the current state is any thread's. */
static PyThreadState *attached_state(void) {
    PyThreadState *state = PyThreadState_GetUnchecked();
    return PY_VERSION_HEX >= 0x030c0000 || state == PyGILState_GetThisThreadState() ? state : NULL;
}

/* Without a GIL, a caller can rely only on a critical section, which Python suspends when a thread detaches. */
static bool may_be_relied_on(PyThreadState *state) {
#ifdef Py_GIL_DISABLED
    return state->critical_section || Py_IsFinalizing() ||
           PyCFunction_GET_FUNCTION(is_gil_enabled)(PyCFunction_GET_SELF(is_gil_enabled), NULL) == Py_True;
#else
    return state;
#endif
}

static void give_up_gil(struct wait *wait) {
    wait->given_up = PyEval_SaveThread();
    wait->has_gil = false;
}

static void take_gil_back(struct wait *wait) {
    if (wait->given_up) PyEval_RestoreThread(wait->given_up);
    wait->given_up = NULL;
    PyThreadState *state = attached_state();
    wait->has_gil = state && may_be_relied_on(state);
}

static int64_t cpu_time(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * SECOND + used.tv_nsec;
}

static bool is_same_call(const struct wait *wait) {
    return wait->holder && wait->lock->holder == wait->holder && wait->holder->number == wait->number;
}

/* The process counts as idle while it uses less than a fifth of a core, since the waiters themselves use some. */
static void time_holder(struct wait *wait, struct call *holder) {
    int64_t now = nanoseconds(), used = cpu_time();
    if (!is_same_call(wait)) {
        wait->holder = holder;
        wait->number = holder->number;
        wait->held_since = wait->idle_since = now;
        wait->cpu_time = used;
        wait->idle = 0;
    }
    wait->held = now - wait->held_since;
    if (now - wait->idle_since - wait->idle < KNOWN) return;
    if (5 * (used - wait->cpu_time) > now - wait->idle_since - wait->idle) wait->idle_since = now;
    wait->idle = now - wait->idle_since;
    wait->cpu_time = used;
}

static bool is_blocked(enum activity activity) { return activity >= WAITS_FOR_THREAD; }

static bool holder_needs_gil(struct wait *wait, struct function *running, enum activity activity) {
    if (!running) return wait->holder->thread->awaited; /* It has got the lock, and is taking the GIL back. */
    if (activity == WAITS_FOR_GIL) return running->calls_python = true;
    if (activity == UNKNOWN) return wait->held >= WITHOUT_PROC;
    if (running->waits_for_gil_user) return wait->held >= KNOWN;
    if (wait->held < SUSPECTED && !(is_blocked(activity) && wait->idle >= EVIDENT)) return false;
#ifndef Py_GIL_DISABLED
    if (!(activities_of_other_threads() & 1 << WAITS_FOR_GIL)) return false;
#endif
    return running->waits_for_gil_user = true;
}

static void warn_of_gil(const struct wait *wait, struct function *running) {
    /* The caller of a function that calls Python cannot have relied on the GIL. */
    if (wait->function->calls_python || !running || atomic_exchange(&wait->lock->has_warned_of_gil, true)) return;
    say("%s() had to let other Python threads run while it waited for %s, since %s() needed them or took long. That is "
        "harmless unless threads share an object that calls this library: put its uses under isolate.locked(...).",
        name_of(wait->function), wait->lock->name, name_of(running));
}

/* A thread of the library's enters only if the holder sleeps until some thread wakes it, or else with a message. */
static bool holder_needs_this_thread(struct wait *wait, struct function *running, enum activity activity) {
    if (!wait->is_librarys) return false;
    bool is_guess = activity != WAITS_FOR_THREAD;
    if (is_guess && wait->held < (activity == UNKNOWN ? WITHOUT_PROC : SUSPECTED)) return false;
    if (is_guess && !atomic_exchange(&running->was_reported, true))
        say("a thread that %s has started now enters it beside %s(), which may be waiting for that thread. The library "
            "is NOT protected from its own threads during such a call.",
            wait->lock->name, name_of(running));
    return wait->holder->waits_for_own_threads = true;
}

static bool waits_for_a_thread(enum activity activity) {
    return activity == WAITS_FOR_THREAD || activity == WAITS_FOR_LOCK;
}

static bool is_proven_deadlock(const struct wait *wait, struct function *running, enum activity activity) {
    if (!waits_for_a_thread(activity)) return false;
    if (running->waits_for_callers) return wait->idle >= KNOWN;
    return wait->idle >= EVIDENT && !(activities_of_other_threads() & ~(1 << WAITS_FOR_THREAD | 1 << WAITS_FOR_LOCK));
}

static bool break_lock(struct wait *wait) {
    struct call *holder = wait->holder;
    return is_same_call(wait) && atomic_compare_exchange_strong(&wait->lock->holder, &holder, NULL);
}

static void end_deadlock(struct wait *wait, struct function *running, bool is_proven) {
    if (!break_lock(wait) || (is_proven && atomic_exchange(&running->waits_for_callers, true))) return;
    say("%4$sdeadlock in %1$s: %2$s() waits for another thread, while %3$s() waits to enter. Other threads now enter "
        "beside %2$s()%5$s, so the library is NOT protected then. If %2$s() is thread-safe, name it in exempt=. "
        "Otherwise use isolate.locked(...) or isolate.sandboxed.",
        wait->lock->name, name_of(running), name_of(wait->function), is_proven ? "" : "probable ",
        is_proven ? " whenever it waits so" : " until it returns");
}

/* A holder that waits for I/O, or polls, may be waiting for a waiter or for a slow server. Nothing tells which. */
static void look_for_deadlock(struct wait *wait, struct function *running, enum activity activity) {
    bool is_proven = is_proven_deadlock(wait, running, activity);
    if (is_proven || (wait->idle >= UNPROVEN_DEADLOCK && (waits_for_a_thread(activity) || activity == UNKNOWN)))
        end_deadlock(wait, running, is_proven);
    else if ((wait->idle >= WORTH_SAYING_IF_IDLE || wait->held >= WORTH_SAYING) &&
             !atomic_exchange(&running->was_reported, true))
        say("%s() has waited %d s to enter %s, where another thread is in %s(). If that call waits for other threads' "
            "calls, it cannot end under the lock: name it in exempt=.",
            name_of(wait->function), (int)(wait->held / SECOND), wait->lock->name, name_of(running));
}

/* Returns whether this thread is part of the holder's call, and so goes on without the lock. */
static bool examine_holder(struct wait *wait) {
    struct call *holder = wait->lock->holder;
    if (!holder) return false;
    if (!wait->knows_origin) wait->is_librarys = was_started_by(wait->lock, wait->call->thread);
    wait->knows_origin = true;
    if (wait->is_librarys && holder->waits_for_own_threads) return true;
    time_holder(wait, holder);
    struct function *running = holder->function;
    bool is_due = wait->has_slept && (wait->has_gil || wait->is_librarys || wait->held >= STARVING);
    enum activity activity = is_due || (running && running->calls_python) ? activity_of(holder->thread->id) : RUNNING;
    if (!is_same_call(wait)) return false;
    if (running && holder_needs_this_thread(wait, running, activity)) return true;
    if (Py_IsFinalizing()) { /* Python has stopped the other threads for good, unless they are still in C. */
        if (wait->held >= EVIDENT && (activity != RUNNING || wait->held >= SUSPECTED)) break_lock(wait);
    } else if (wait->has_gil && holder_needs_gil(wait, running, activity)) {
        warn_of_gil(wait, running);
        give_up_gil(wait);
        wait->holder = NULL; /* The holder gets its time anew. */
    } else if (running) {
        look_for_deadlock(wait, running, activity);
    }
    return false;
}

static void sleep_on_lock(struct wait *wait) {
    struct lock *lock = wait->lock;
    struct thread *thread = wait->call->thread;
    int64_t now = nanoseconds(), end = now + wait->nap;
    /* A thread that calls in a loop takes the lock again before a waiter has woken. */
    if (now - wait->start >= STARVING && now >= lock->next_handoff && (!wait->given_up || wait->lost_turns > 1))
        atomic_compare_exchange_strong(&lock->heir, &(struct thread *){NULL}, thread);
    if (now - wait->start >= EVIDENT && thread->id == getpid()) allow_second_interrupt();
    if (!wait->has_gil && attached_state()) give_up_gil(wait); /* so that the garbage collector can stop the world */
    lock->has_sleepers = 1;
    struct thread *heir = lock->heir;
    if (!lock->holder && (!heir || heir == thread)) return;
    struct timespec deadline = {end / SECOND, end % SECOND};
    int role = heir == thread ? HEIR | ANY_WAITER : ANY_WAITER;
    syscall(SYS_futex, &lock->has_sleepers, FUTEX_WAIT_BITSET_PRIVATE, 1, &deadline, NULL, role);
    lock->has_sleepers = 1; /* Only one sleeper is woken, and it has to pass that on. */
    wait->has_slept = true;
    wait->nap = Py_MIN(2 * wait->nap, wait->has_gil ? LONGEST_NAP_WITH_GIL : LONGEST_NAP);
}

static void stop_being_heir(struct wait *wait) {
    if (wait->lock->heir != wait->call->thread) return;
    wait->lock->next_handoff = nanoseconds() + STARVING;
    wait->lock->heir = NULL;
}

/* No fork happens while a thread has the GIL, so only the other threads hold off. */
static bool must_let_fork_pass(const struct wait *wait) {
    const struct thread *thread = wait->call->thread;
    return fork_is_due() && !thread->is_forking && !thread->depth && (!wait->has_gil || wait->function->calls_python);
}

/* The GIL comes before the lock, or the next caller would have to give up the GIL in turn. An heir takes the lock
   first, because a holder that calls Python may never let it have the GIL while the lock is free. */
static bool try_enter(struct wait *wait) {
    struct lock *lock = wait->lock;
    if (lock->holder) return false;
    if (wait->given_up && lock->heir != wait->call->thread) {
        wait->lost_turns++;
        take_gil_back(wait);
    }
    if (!try_lock(lock, wait->call)) return false;
    stop_being_heir(wait);
    take_gil_back(wait);
    if (wait->function->lock == lock && !must_let_fork_pass(wait)) return true;
    unlock(lock, wait->call);
    return false;
}

static bool wait_for_lock(struct wait *wait) {
    for (int i = 0; i < SPINS && wait->lock->holder; i++) continue;
    for (;;) {
        if (wait->function->lock != wait->lock) { /* It has been made exempt, or two locks have become one. */
            stop_being_heir(wait);
            if (!(wait->lock = wait->function->lock)) return false;
        }
        wait->call->thread->awaited = wait->lock;
        if (wait->lock->is_lost) {
            say("another thread was in %s during the fork that made this process, so %s() cannot be called here. Let "
                "that thread finish before forking, or start workers with multiprocessing_context=\"spawn\".",
                wait->lock->name, name_of(wait->function));
            abort();
        }
        bool holds_off = must_let_fork_pass(wait);
        if (!holds_off && try_enter(wait)) return true;
        if (examine_holder(wait)) return stop_being_heir(wait), false;
        if (!holds_off) {
            sleep_on_lock(wait);
            continue;
        }
        stop_being_heir(wait);
        if (attached_state()) give_up_gil(wait);
        usleep(200);
    }
}

__attribute__((used)) struct call *enter_slowly(struct function *function, uintptr_t stack_pointer) {
    int error = errno;
    struct thread *thread = this_thread();
    struct wait wait = {.function = function, .lock = function->lock, .call = unused_call(thread)};
    wait.start = nanoseconds();
    wait.nap = FIRST_NAP;
    take_gil_back(&wait);
    bool has_lock = wait.lock && wait_for_lock(&wait);
    take_gil_back(&wait);
    thread->awaited = NULL;
    if (wait.has_slept && thread->id == getpid()) restore_interrupts();
    errno = error;
    if (!has_lock) return NULL;
    wait.call->stack_pointer = stack_pointer;
    wait.call->came_with_gil = wait.has_gil;
    return begin_call(wait.call, function, wait.lock);
}
#endif
