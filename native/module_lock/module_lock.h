/* The locks of isolate.lock_module, which are part of isolate._speedups.

   Each function of a locked library gets a stub, and its callers are given the stub's address. The stub leads to the
   trampoline, which takes the library's lock around the call. No structure here is ever freed, so a waiter may read
   the holder's at any time. */
#pragma once
#include "../speedups/module.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_LOCKS 64
#define MAX_FUNCTIONS (1 << 18)
#define STUB_BYTES 16
#define MILLISECOND INT64_C(1000000)
#define SECOND (1000 * MILLISECOND)

#if defined(NO_TRAMPOLINE)
#elif defined(__x86_64__) && defined(__LP64__) && defined(__GLIBC__)
#define ARGUMENT_REGISTERS 6
#define JMP_BUF_STACK_POINTER 6
#define READ_STACK_POINTER "mov %%rsp, %0"
#elif defined(__aarch64__) && defined(__AARCH64EL__) && defined(__LP64__) && defined(__GLIBC__)
#define ARGUMENT_REGISTERS 8
#define JMP_BUF_STACK_POINTER 13
#define READ_STACK_POINTER "mov %0, sp"
#else
#define NO_TRAMPOLINE
#endif

struct range {
    uintptr_t start, size;
};

/* The libraries of one lock, and then those that they depend on. */
struct ranges {
    size_t own, count;
    struct range at[];
};

enum kind { EXPORTED_FUNCTION, VIRTUAL_FUNCTION, LONGJMP };

/* The trampoline knows the places of the first three fields. */
struct function {
    void (*trampoline)(void);
    uintptr_t target;
    struct range library, code, data; /* of its library */
    struct lock *_Atomic lock; /* NULL if it is exempt */
    const char *_Atomic name;
    enum kind kind;
    atomic_bool has_one_address; /* The library, too, knows it by its stub. */
    /* What waiters have found out about its calls. */
    atomic_bool calls_python, waits_for_gil_user, waits_for_callers, was_reported;
    atomic_bool returns_table;
};

/* A thread's outermost call into one library. The trampoline knows the places of the first three fields. */
struct call {
    uintptr_t return_address, saved_register;
    void (*unwind_address)(void);
    uintptr_t stack_pointer;
    struct thread *thread;
    struct lock *lock;
    struct function *_Atomic function; /* NULL until the library is entered */
    _Atomic uint64_t number;           /* tells one use of this record from the next */
    atomic_bool came_with_gil, waits_for_own_threads;
};

struct thread {
    atomic_int id; /* 0 once the thread has ended, and the structure can serve another */
    pthread_t handle;
    struct lock *_Atomic awaited;
    bool is_pythons, is_forking, saw_locks_free;
    struct range stack;
    struct thread *next;
    size_t depth;
    struct call calls[MAX_LOCKS]; /* in no order, since greenlets can end them in any */
};

struct lock {
    _Alignas(64) struct call *_Atomic holder;
    struct thread *_Atomic heir; /* a starving waiter, who gets the lock next */
    atomic_uint has_sleepers;    /* the futex */
    _Atomic int64_t next_handoff;
    const struct ranges *_Atomic ranges;
    const char *_Atomic name;
    atomic_bool is_lost, has_warned_of_gil;
};

extern struct lock locks[MAX_LOCKS];

static inline bool contains(struct range range, uintptr_t address) { return address - range.start < range.size; }

static inline bool any_contains(const struct range *ranges, size_t count, uintptr_t address) {
    for (size_t i = 0; i < count; i++)
        if (contains(ranges[i], address)) return true;
    return false;
}

/* ASan would object to the gaps between a library's variables. */
__attribute__((no_sanitize("address", "thread"), unused)) static uintptr_t read_word(uintptr_t address) {
    return *(volatile uintptr_t *)address;
}

/* trampoline.c */
extern bool has_wide_vectors;
void trampoline(void), trampoline_unwinding(void);
void write_stub(void *stub, const struct function *function);

/* stubs.c. `add_function` returns NULL with errno set. */
extern struct function *functions;
extern uintptr_t stubs;
extern atomic_size_t function_count;
struct function *add_function(const struct function *model);
uintptr_t stub_for(uintptr_t address);

static inline uintptr_t stub_of(const struct function *function) { return stubs + (function - functions) * STUB_BYTES; }

static inline struct function *function_of(uintptr_t stub) {
    uintptr_t offset = stub - stubs;
    return offset < function_count * STUB_BYTES && offset % STUB_BYTES == 0 ? &functions[offset / STUB_BYTES] : NULL;
}

/* entering.c */
enum { ANY_WAITER = 1, HEIR = 2 };
bool try_lock(struct lock *lock, struct call *call);
void unlock(struct lock *lock, struct call *call);
struct call *begin_call(struct call *call, struct function *function, struct lock *lock);
struct call *unused_call(struct thread *thread);
void end_call(struct call *call);
void end_calls_within(struct thread *thread, uintptr_t stack_pointer);
bool learn_jump_buffers(void);

/* waiting.c */
extern struct range interpreter, python_runtime;
extern PyObject *is_gil_enabled;
struct call *enter_slowly(struct function *function, uintptr_t stack_pointer);

/* threads.c */
enum activity { UNKNOWN, RUNNING, SLEEPING, WAITS_FOR_GIL, WAITS_FOR_THREAD, WAITS_FOR_LOCK, WAITS_FOR_OTHER };
extern pthread_key_t thread_key;
extern struct thread *_Atomic threads;
int set_up_threads(void);
struct thread *this_thread(void);
void forget_other_threads(void);
enum activity activity_of(int id);
unsigned activities_of_other_threads(void);
bool was_started_by(const struct lock *lock, struct thread *thread);

/* forks.c */
extern atomic_int forker_count;
bool fork_is_due(void);
void before_fork(void), after_other_hooks(void), after_fork(void);
int watch_forks(void);

/* messages.c */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *name_of(struct function *function);
void warn_of_table(struct function *function);
void allow_second_interrupt(void), restore_interrupts(void);
