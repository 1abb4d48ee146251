/* Entering a free library, and the three ways to leave one: a return, an exception and a longjmp.

   The trampoline saves only the lower parts of the vector registers for this code. So it uses no such register, and no
   thread-local variable, whose first use calls malloc. */
#include "module_lock.h"
#include <linux/futex.h>
#include <setjmp.h>
#include <sys/syscall.h>
#include <unwind.h>

#ifndef NO_TRAMPOLINE
#if defined(__x86_64__) && !defined(__clang__)
#pragma GCC target("general-regs-only")
#endif

#define WITHOUT_LOCK NULL
#define MUST_WAIT ((struct call *)1)

struct lock locks[MAX_LOCKS];

bool try_lock(struct lock *lock, struct call *call) {
    struct call *nobody = NULL;
    struct thread *heir = lock->heir;
    return (!heir || heir == call->thread) && atomic_compare_exchange_strong(&lock->holder, &nobody, call);
}

void unlock(struct lock *lock, struct call *call) {
    /* It is another's by now if a fork has freed it, or if a waiter has broken it to end a deadlock. */
    if (!atomic_compare_exchange_strong(&lock->holder, &call, NULL) || !lock->has_sleepers) return;
    int error = errno;
    lock->has_sleepers = 0;
    syscall(SYS_futex, &lock->has_sleepers, FUTEX_WAKE_BITSET_PRIVATE, 1, NULL, NULL, lock->heir ? HEIR : ANY_WAITER);
    errno = error;
}

struct call *begin_call(struct call *call, struct function *function, struct lock *lock) {
    call->lock = lock;
    atomic_store_explicit(&call->function, function, memory_order_release);
    call->thread->depth++;
    return call;
}

struct call *unused_call(struct thread *thread) {
    struct call *call = thread->calls;
    while (call->function) call++;
    return call;
}

void end_call(struct call *call) {
    call->thread->depth--;
    atomic_store_explicit(&call->function, NULL, memory_order_release);
    atomic_store_explicit(&call->number, call->number + 1, memory_order_release);
    atomic_store_explicit(&call->came_with_gil, false, memory_order_relaxed);
    atomic_store_explicit(&call->waits_for_own_threads, false, memory_order_relaxed);
    unlock(call->lock, call);
}

/* Those that were made at this place in the stack, or deeper. */
void end_calls_within(struct thread *thread, uintptr_t stack_pointer) {
    for (struct call *call = thread->calls; thread->depth && call < thread->calls + MAX_LOCKS; call++)
        if (call->function && call->stack_pointer <= stack_pointer) end_call(call);
}

/* glibc keeps the stack pointer of a jmp_buf scrambled, with a random key and a rotation. */
static uintptr_t jump_key;
static int jump_rotation;

static uintptr_t unscrambled(uintptr_t word) {
    return (word >> jump_rotation | word << (-jump_rotation & 63)) ^ jump_key;
}

static __attribute__((noinline)) void sample_jump_buffer(uintptr_t *plain, uintptr_t *scrambled) {
    jmp_buf buffer;
    __asm__ volatile(READ_STACK_POINTER : "=r"(*plain) : "m"(buffer));
    if (!_setjmp(buffer)) *scrambled = buffer->__jmpbuf[JMP_BUF_STACK_POINTER];
}

bool learn_jump_buffers(void) {
    uintptr_t plain[2], scrambled[2];
    sample_jump_buffer(&plain[0], &scrambled[0]);
    __asm__ volatile("" : : "r"(__builtin_alloca(plain[0] % 2 + 64)) : "memory"); /* for another stack pointer */
    sample_jump_buffer(&plain[1], &scrambled[1]);
    for (jump_rotation = 0; jump_rotation < 64; jump_rotation++) {
        jump_key ^= unscrambled(scrambled[0]) ^ plain[0];
        if (unscrambled(scrambled[1]) == plain[1]) return plain[0] != plain[1];
    }
    return false;
}

/* libjpeg and libpng report their errors so. A jump to another stack switches coroutines, and leaves nothing. */
static void leave_by_jump(struct thread *thread, const struct __jmp_buf_tag *buffer) {
    uintptr_t destination = unscrambled(buffer->__jmpbuf[JMP_BUF_STACK_POINTER]);
    if (contains(thread->stack, destination)) end_calls_within(thread, destination);
}

/* It never asks the unwinder anything, so it suits GCC's, LLVM's, and copies that are linked statically. */
__attribute__((used)) _Unwind_Reason_Code leave_by_exception(int version, _Unwind_Action actions) {
    (void)version;
    struct thread *thread = pthread_getspecific(thread_key);
    if (!(actions & _UA_CLEANUP_PHASE) || !thread) return _URC_CONTINUE_UNWIND;
    struct call *innermost = NULL;
    for (struct call *call = thread->calls; call < thread->calls + MAX_LOCKS; call++)
        if (call->function && call->stack_pointer > (uintptr_t)__builtin_frame_address(0) &&
            (!innermost || call->stack_pointer < innermost->stack_pointer))
            innermost = call;
    if (innermost) end_call(innermost);
    return _URC_CONTINUE_UNWIND;
}

/* A library may compare the functions that it is given with its own, and its caller may compare those that it returns.
   So a function's address is the real one inside the library, and the stub's outside. */
static void pass_real_addresses(uintptr_t *arguments) {
    for (int i = 0; i < ARGUMENT_REGISTERS; i++) {
        const struct function *given = function_of(arguments[i]);
        if (given && given->kind == EXPORTED_FUNCTION && !given->has_one_address) arguments[i] = given->target;
    }
}

static bool is_table_of_functions(const struct function *function, uintptr_t address) {
    int count = 0;
    for (uintptr_t at = address; at < address + 32 && at % 8 == 0 && contains(function->data, at); at += 8)
        count += contains(function->code, read_word(at));
    return count > 1;
}

__attribute__((used)) void leave_library(struct call *call, uintptr_t *result) {
    struct function *function = call->function;
    if (!function) return;
    uintptr_t stub = contains(function->library, *result) ? stub_for(*result) : 0;
    if (stub) *result = stub;
    end_call(call);
    if (is_table_of_functions(function, *result)) warn_of_table(function);
}

__attribute__((used)) struct call *enter(struct function *function, uintptr_t stack_pointer, uintptr_t *arguments,
                                         uintptr_t caller) {
    struct thread *thread = pthread_getspecific(thread_key);
    if (function->kind == LONGJMP) {
        if (thread) leave_by_jump(thread, (const void *)arguments[0]);
        return WITHOUT_LOCK;
    }
    pass_real_addresses(arguments);
    struct lock *lock = function->lock;
    if (!lock) return WITHOUT_LOCK;
    /* The library's runtimes call its virtual functions to run its threads and tasks. */
    const struct ranges *ranges = lock->ranges;
    if (any_contains(ranges->at, function->kind == VIRTUAL_FUNCTION ? ranges->count : ranges->own, caller))
        return WITHOUT_LOCK;
    if (!thread) return MUST_WAIT;
    struct call *holder = lock->holder;
    if ((holder && holder->thread == thread) || thread->depth == MAX_LOCKS) return WITHOUT_LOCK;
    struct call *call = unused_call(thread);
    if (holder || !try_lock(lock, call)) return MUST_WAIT;
    if (forker_count || function->lock != lock) {
        unlock(lock, call);
        return MUST_WAIT;
    }
    call->stack_pointer = stack_pointer;
    return begin_call(call, function, lock);
}
#endif
