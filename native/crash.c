/* What a sandbox writes in its black box when it crashes, calls exit(), or is asked for its stacks.

   It runs in signal handlers, in a process whose heap, stack and locks may be in any state. So it allocates nothing,
   never reads the box back, and writes the most certain facts first. The unwinder and faulthandler follow pointers
   that may be wild, and the unwinder can wait for a lock: each such step is an attempt, which a second fault or a timer
   ends by jumping out of it. Thread-local variables are no use here, since their first use in a thread can call
   malloc. */
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>
#include "crash.h"
#include "crash_evidence.h"
#include "crash_handlers.h"
#include "relay.h"

#define HANDLER_STACK_SIZE (256 * 1024)
#define ATTEMPT_NANOSECONDS 500000000
#define COUNT(array) (sizeof(array) / sizeof *(array))
#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

int Py_IsInitialized(void);

struct record {
    int64_t ending, signal, code, sent_by_other, sender, exit_code;
    uint64_t address, stack_pointer, maps_size, python_done, python_size, serving_thread, unwinding_faulted;
    int64_t printed_before_offer; /* plus 1, and not positive if the fault was not offered */
};

struct thread {
    uint64_t done, id, python_id, depth, frames[ISOLATE_BOX_MAX_FRAMES];
};

_Static_assert(ISOLATE_BOX_RECORD + sizeof(struct record) <= ISOLATE_BOX_OFFERED, "the record is too long");
_Static_assert(ISOLATE_BOX_THREADS + ISOLATE_BOX_MAX_THREADS * sizeof(struct thread) == ISOLATE_BOX_MAPS, "layout");

/* What the handlers keep about one thread, outside the box, since the box is never read back. */
static struct thread_state {
    volatile pid_t id;
    volatile sig_atomic_t attempting;
    sigjmp_buf escape;
    void *context;
    struct thread *thread;
    bool wild_jump, is_found;
    volatile bool faulted;
} states[ISOLATE_BOX_MAX_THREADS];

static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS};
static char *box;
static volatile struct record *record;
static volatile uint64_t *offered;
static volatile pid_t offering_thread;
static uintptr_t offered_instruction;
static int64_t printed_before_offer;
static int box_descriptor, stack_signal, stopped_count;
static struct stat box_file;
static pid_t armed_process; /* A fork of this process must not write to the box. */
static pthread_t serving_thread;
static void (*python_dumper)(int);
static int caller_socket = -1;

static pid_t this_thread(void) { return syscall(SYS_gettid); }

static _Noreturn void stop_forever(void) {
    for (;;) pause();
}

static struct thread_state *own_state(void) {
    pid_t id = this_thread();
    for (int i = 0; i <= stopped_count && i < ISOLATE_BOX_MAX_THREADS; i++)
        if (states[i].id == id) return &states[i];
    return NULL;
}

static struct thread_state *claim_slot(int slot, void *context) {
    struct thread_state *state = &states[slot];
    *state = (struct thread_state){.id = this_thread(), .context = context};
    state->thread = (struct thread *)(box + ISOLATE_BOX_THREADS) + slot;
    state->thread->id = state->id;
    state->thread->python_id = (uintptr_t)pthread_self();
    state->thread->frames[0] = context ? isolate_instruction_in(context) : 0;
    state->thread->depth = context != NULL;
    record->serving_thread = (uintptr_t)serving_thread;
    return state;
}

static void attempt(struct thread_state *state, void (*step)(struct thread_state *)) {
    sigset_t mask;
    sigfillset(&mask);
    sigdelset(&mask, stack_signal);
    for (size_t i = 0; i < COUNT(faults); i++) sigdelset(&mask, faults[i]);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);

    /* Raw calls, since libc's may allocate. */
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = stack_signal};
    event.sigev_notify_thread_id = state->id;
    struct itimerspec limit = {.it_value.tv_nsec = ATTEMPT_NANOSECONDS, .it_interval.tv_nsec = ATTEMPT_NANOSECONDS};
    int timer = -1;
    if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0)
        syscall(SYS_timer_settime, timer, 0, &limit, NULL);
    if (sigsetjmp(state->escape, 1) == 0) {
        state->attempting = true;
        step(state);
    }
    state->attempting = false;
    syscall(SYS_timer_delete, timer);
}

static void unwind(struct thread_state *state) {
    struct thread *thread = state->thread;
    isolate_unwind(state->context, state->wild_jump, thread->frames, COUNT(thread->frames), &thread->depth);
}

static void copy_maps(struct thread_state *state) {
    (void)state;
    isolate_copy_maps(box + ISOLATE_BOX_MAPS, ISOLATE_BOX_PYTHON - ISOLATE_BOX_MAPS, (uint64_t *)&record->maps_size,
                      record->ending != 0);
}

static void run_faulthandler(struct thread_state *state) {
    (void)state;
    python_dumper(stack_signal);
}

static void write_python_stacks(struct thread_state *state) {
    /* The descriptor may have been closed, and its number given to one of the user's files. */
    struct stat now;
    if (python_dumper && Py_IsInitialized() && fstat(box_descriptor, &now) == 0 && now.st_ino == box_file.st_ino &&
        now.st_dev == box_file.st_dev && lseek(box_descriptor, ISOLATE_BOX_PYTHON, SEEK_SET) > 0) {
        attempt(state, run_faulthandler);
        record->python_size = lseek(box_descriptor, 0, SEEK_CUR) - ISOLATE_BOX_PYTHON;
    }
    __atomic_store_n(&record->python_done, ISOLATE_BOX_DONE, __ATOMIC_RELEASE);
}

/* A library's last message is often still in stdout's buffer. Other streams are left alone: what they hold may be
   the parent's, which would then be written twice. */
static void flush_output(struct thread_state *state) {
    (void)state;
    if (record->ending != ISOLATE_BOX_EXITED) {
        isolate_write_buffered_stdout();
    } else {
        fflush(stdout);
        fflush(stderr);
    }
}

static bool take_record(void) {
    pid_t nobody = 0;
    return __atomic_compare_exchange_n(&states[0].id, &nobody, this_thread(), false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

static struct thread_state *begin_record(void *context) {
    *offered = offering_thread = 0;
    *record = (struct record){0};
    return claim_slot(0, context);
}

/* Of several threads that fail at once, the first writes the record and ends the process. */
static struct thread_state *begin_ending(void *context) {
    if (states[0].id == this_thread()) return NULL;
    while (!take_record()) usleep(10000); /* The holder may only be describing an offer. */
    /* From here on a fault must end an attempt, whatever a library has done to the handlers. */
    for (size_t i = 0; i < COUNT(faults); i++) isolate_take_signal(faults[i], false);
    return begin_record(context);
}

static void write_stacks(struct thread_state *state) {
    attempt(state, copy_maps);
    attempt(state, unwind);
    record->unwinding_faulted = state->faulted;
    write_python_stacks(state);
}

static void describe_ending(struct thread_state *state) {
    write_stacks(state);
    attempt(state, flush_output);
    shutdown(caller_socket, SHUT_WR);
}

_Noreturn void isolate_die_of(int number) {
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, number);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &mask, NULL);
    raise(number);
    _exit(128 + number);
}

static void write_signal(struct thread_state *state, int number, siginfo_t *info) {
    bool sent = !info || info->si_code <= 0;
    record->signal = number;
    record->code = info ? info->si_code : SI_USER;
    record->sender = sent && info ? info->si_pid : 0;
    record->sent_by_other = sent && info && info->si_pid != armed_process;
    record->address = sent ? 0 : (uintptr_t)info->si_addr;
    record->stack_pointer = info ? isolate_stack_pointer_in(state->context) : 0;
    state->wild_jump = number == SIGSEGV && !sent && (uintptr_t)info->si_addr == isolate_instruction_in(state->context);
}

static void find_offer(struct thread_state *state) {
    state->is_found = isolate_is_handling(state->context);
}

void isolate_end_attempt(void) {
    struct thread_state *state = own_state();
    if (state && state->attempting) {
        state->faulted = true;
        siglongjmp(state->escape, 1);
    }
}

void isolate_crash(int number, void *info, void *context, void *offered_info, void *offered_context) {
    if (getpid() != armed_process) isolate_die_of(number);
    /* The record is of this very fault. It is kept, since the handler may have set the process's end in motion. */
    if (offered_info && offered_context == context && offering_thread == this_thread() && *offered && take_record()) {
        if (offering_thread == this_thread()) isolate_die_of(number);
        states[0].id = 0;
    }
    int64_t printed = offering_thread == this_thread() && *offered ? printed_before_offer : 0;
    struct thread_state *state = begin_ending(context);
    if (!state) isolate_die_of(number);
    write_signal(state, number, info);
    record->ending = ISOLATE_BOX_SIGNALLED;
    if (record->sent_by_other) isolate_die_of(number);
    if (offered_info && offered_context != context) {
        /* A handler that aborts, or raises its signal again, is not the cause. But it may have left long ago. */
        state->context = offered_context;
        attempt(state, find_offer);
        bool is_found = state->is_found;
        state = claim_slot(0, is_found ? offered_context : context);
        if (is_found) {
            info = offered_info;
            number = ((siginfo_t *)info)->si_signo;
        }
        write_signal(state, number, info);
    }
    if (state->thread->frames[0] == offered_instruction) record->printed_before_offer = printed;
    describe_ending(state);
    isolate_die_of(number);
}

void isolate_describe_offer(void *info, void *context) {
    if (getpid() != armed_process || !take_record()) return;
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    mcontext_t registers = ((ucontext_t *)context)->uc_mcontext; /* Unwinding may change them. */
    struct thread_state *state = begin_record(context);
    write_signal(state, ((siginfo_t *)info)->si_signo, info);
    write_stacks(state);
    ((ucontext_t *)context)->uc_mcontext = registers;
    record->printed_before_offer = printed_before_offer = isolate_relay_now() + 1;
    offered_instruction = isolate_instruction_in(context);
    offering_thread = state->id;
    *offered = ISOLATE_BOX_DONE;
    __atomic_store_n(&state->id, 0, __ATOMIC_SEQ_CST);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

void isolate_withdraw_offer(void) {
    if (offering_thread && offering_thread == this_thread()) *offered = offering_thread = 0;
}

#ifdef __GLIBC__
/* The other exit handlers are skipped: they were mostly the parent's, and would wait for its threads. */
static void on_exit_call(int code, void *unused) {
    (void)unused;
    if (getpid() != armed_process) return;
    struct thread_state *state = begin_ending(NULL);
    if (state) {
        record->exit_code = code & 0xff;
        record->ending = ISOLATE_BOX_EXITED;
        describe_ending(state);
    }
    _exit(code);
}
#endif

/* The thread never resumes: its system call has been interrupted, and the stacks must not change while they are
   read. */
static void on_stack_signal(int number, siginfo_t *info, void *context) {
    (void)number;
    if (getpid() != armed_process) return;
    struct thread_state *state = own_state();
    if (info->si_code == SI_TIMER && state && state->attempting) siglongjmp(state->escape, 1);
    if (info->si_code != SI_TKILL || state == &states[0]) return;
    if (state) {
        if (!state->attempting) write_python_stacks(state);
        return;
    }
    int slot = __atomic_add_fetch(&stopped_count, 1, __ATOMIC_SEQ_CST);
    if (slot < ISOLATE_BOX_MAX_THREADS) {
        state = claim_slot(slot, context);
        attempt(state, unwind);
        __atomic_store_n(&state->thread->done, ISOLATE_BOX_DONE, __ATOMIC_RELEASE);
    }
    stop_forever();
}

int isolate_use_own_stack(void) {
    static __thread void *memory;
    stack_t now; /* A runtime may insist on the stack that it has set. */
    if (sigaltstack(NULL, &now) == 0 && !(now.ss_flags & SS_DISABLE) && now.ss_size >= HANDLER_STACK_SIZE) return 0;
    if (!memory) {
        void *fresh = mmap(NULL, HANDLER_STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (fresh == MAP_FAILED) return -1;
        memory = fresh;
    }
    return sigaltstack(&(stack_t){.ss_sp = memory, .ss_size = HANDLER_STACK_SIZE}, NULL);
}

int isolate_stack_signal(void) { return SIGRTMAX - 5; }

static int use_box(int descriptor) {
    if (fstat(descriptor, &box_file)) return -errno;
    /* A mapping of its own, since Python's goes when the interpreter shuts down. It replaces any earlier box. */
    int flags = MAP_SHARED | (box ? MAP_FIXED : 0);
    char *memory = mmap(box, ISOLATE_BOX_PYTHON, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    if (memory == MAP_FAILED) return -errno;
    box = memory;
    box_descriptor = descriptor;
    record = (struct record *)(box + ISOLATE_BOX_RECORD);
    *record = (struct record){0};
    offered = (uint64_t *)(box + ISOLATE_BOX_OFFERED);
    *offered = offering_thread = 0;
    serving_thread = pthread_self();
    stack_signal = isolate_stack_signal();

    struct sigaction previous, action = {.sa_sigaction = on_stack_signal};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
    sigemptyset(&action.sa_mask);
    if (sigaction(stack_signal, &action, &previous)) return -errno;
    if (previous.sa_sigaction != on_stack_signal)
        python_dumper = previous.sa_handler == SIG_IGN ? NULL : previous.sa_handler;
    return 0;
}

int isolate_describe_parent(int descriptor, void *dumper, uintptr_t main_thread, int number, void *info,
                            void *context) {
    int error = use_box(descriptor);
    if (error) return error;
    python_dumper = dumper;
    serving_thread = (pthread_t)main_thread;
    armed_process = getpid();
    struct thread_state *state = begin_ending(context);
    write_signal(state, number, info);
    record->sent_by_other = false;
    record->ending = ISOLATE_BOX_SIGNALLED;
    write_stacks(state);
    return 0;
}

int isolate_arm(int descriptor) {
    if (armed_process != getpid()) states[0].id = 0; /* A thread of the parent may have been describing an offer. */
    armed_process = 0;
    int error = isolate_use_own_stack() ? -errno : use_box(descriptor);
    if (error) return error;

    struct sigaction previous;
    sigset_t ours;
    sigemptyset(&ours);
    sigaddset(&ours, stack_signal);
    for (size_t i = 0; i < COUNT(faults); i++) {
        /* Nothing recovers from abort(), and a crash printer could wait there for the lock of a damaged heap. */
        error = isolate_take_signal(faults[i], faults[i] != SIGABRT);
        if (error) return error;
        sigaddset(&ours, faults[i]);
    }
    /* numba gives up by raising SIGTERM, which must not pass for a kill from outside. */
    if (sigaction(SIGTERM, NULL, &previous) == 0 && previous.sa_handler == SIG_DFL)
        isolate_take_signal(SIGTERM, false);
    pthread_sigmask(SIG_UNBLOCK, &ours, NULL);
#ifdef __GLIBC__
    /* Registered again for each box, since the handler that was registered last runs first. */
    if (on_exit(on_exit_call, NULL)) return -ENOMEM;
#endif
    armed_process = getpid();
    return 0;
}

void isolate_hang_up_when_ending(int socket) { caller_socket = socket; }

void isolate_disarm(int descriptor) {
    if (descriptor == box_descriptor) armed_process = 0;
}

int isolate_ask_for_stack(int process, int thread) {
    return syscall(SYS_tgkill, process, thread, isolate_stack_signal()) ? -errno : 0;
}
