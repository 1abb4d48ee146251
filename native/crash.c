/* What a sandbox writes in its black box when it crashes, calls exit(), or is asked for its stacks.

   It runs in signal handlers, in a process whose heap, stack and locks may be in any state. So it allocates nothing,
   never reads the box back, and writes the surest facts first. The unwinder and faulthandler follow pointers that may
   be wild, and the unwinder can wait for a lock: each such step is an attempt, which a second fault or a timer ends
   by jumping out of it. Thread-local variables are no use here, since their first use in a thread can call malloc. */
#include <dlfcn.h>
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
#include <unistd.h>
#include "crash.h"
#include "crash_evidence.h"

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
};

struct thread {
    uint64_t done, id, python_id, depth, frames[ISOLATE_BOX_MAX_FRAMES];
};

_Static_assert(ISOLATE_BOX_RECORD + sizeof(struct record) <= ISOLATE_BOX_NOTE, "the record overlaps the note");
_Static_assert(ISOLATE_BOX_THREADS + ISOLATE_BOX_MAX_THREADS * sizeof(struct thread) == ISOLATE_BOX_MAPS, "layout");

/* The private side of a struct thread. */
static struct witness {
    volatile pid_t id;
    volatile sig_atomic_t attempting;
    sigjmp_buf way_out;
    void *context;
    struct thread *thread;
    bool wild_jump;
    volatile bool faulted;
} witnesses[ISOLATE_BOX_MAX_THREADS];

static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS};
static char *box;
static volatile struct record *record;
static int box_descriptor, stack_signal, witness_count;
static struct stat box_file;
static pid_t armed_process; /* a process forked from it must leave the box alone */
static pthread_t serving_thread;
static void (*python_dumper)(int);
static int reader = -1;

static pid_t this_thread(void) { return syscall(SYS_gettid); }

static _Noreturn void stand_still(void) {
    for (;;) pause();
}

static struct witness *known_witness(void) {
    pid_t id = this_thread();
    for (int i = 0; i <= witness_count && i < ISOLATE_BOX_MAX_THREADS; i++)
        if (witnesses[i].id == id) return &witnesses[i];
    return NULL;
}

static struct witness *call_witness(int place, void *context) {
    struct witness *witness = &witnesses[place];
    *witness = (struct witness){.id = this_thread(), .context = context};
    witness->thread = (struct thread *)(box + ISOLATE_BOX_THREADS) + place;
    witness->thread->id = witness->id;
    witness->thread->python_id = (uintptr_t)pthread_self();
    witness->thread->frames[0] = context ? isolate_instruction_in(context) : 0;
    witness->thread->depth = context != NULL;
    record->serving_thread = (uintptr_t)serving_thread;
    return witness;
}

static void attempt(struct witness *witness, void (*step)(struct witness *)) {
    sigset_t mask;
    sigfillset(&mask);
    sigdelset(&mask, stack_signal);
    for (size_t i = 0; i < COUNT(faults); i++) sigdelset(&mask, faults[i]);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);

    /* Raw calls, since libc's may allocate. */
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = stack_signal};
    event.sigev_notify_thread_id = witness->id;
    struct itimerspec limit = {.it_value.tv_nsec = ATTEMPT_NANOSECONDS, .it_interval.tv_nsec = ATTEMPT_NANOSECONDS};
    int timer = -1;
    if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0)
        syscall(SYS_timer_settime, timer, 0, &limit, NULL);
    if (sigsetjmp(witness->way_out, 1) == 0) {
        witness->attempting = true;
        step(witness);
    }
    witness->attempting = false;
    syscall(SYS_timer_delete, timer);
}

static void unwind(struct witness *witness) {
    struct thread *thread = witness->thread;
    isolate_unwind(witness->context, witness->wild_jump, thread->frames, COUNT(thread->frames), &thread->depth);
}

static void copy_maps(struct witness *witness) {
    (void)witness;
    isolate_copy_maps(box + ISOLATE_BOX_MAPS, ISOLATE_BOX_PYTHON - ISOLATE_BOX_MAPS, (uint64_t *)&record->maps_size);
}

static void run_faulthandler(struct witness *witness) {
    (void)witness;
    python_dumper(stack_signal);
}

static void write_python_stacks(struct witness *witness) {
    /* The descriptor may have been closed, and its number given to one of the user's files. */
    struct stat now;
    if (python_dumper && Py_IsInitialized() && fstat(box_descriptor, &now) == 0 && now.st_ino == box_file.st_ino &&
        now.st_dev == box_file.st_dev && lseek(box_descriptor, ISOLATE_BOX_PYTHON, SEEK_SET) > 0) {
        attempt(witness, run_faulthandler);
        record->python_size = lseek(box_descriptor, 0, SEEK_CUR) - ISOLATE_BOX_PYTHON;
    }
    __atomic_store_n(&record->python_done, ISOLATE_BOX_DONE, __ATOMIC_RELEASE);
}

/* A library's last words are often still in stdout's buffer. Other streams are left alone: what they hold may be
   the parent's, which would then be written twice. */
static void flush_output(struct witness *witness) {
    if (witness->context) {
        isolate_spill_stdout();
    } else {
        fflush(stdout);
        fflush(stderr);
    }
}

/* Of several threads that fail at once, the first tells the story and ends the process. */
static struct witness *begin_ending(void *context) {
    pid_t nobody = 0;
    if (!__atomic_compare_exchange_n(&witnesses[0].id, &nobody, this_thread(), false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST)) {
        if (nobody == this_thread()) return NULL;
        stand_still();
    }
    *record = (struct record){0};
    return call_witness(0, context);
}

static void describe_ending(struct witness *witness) {
    attempt(witness, copy_maps);
    attempt(witness, unwind);
    record->unwinding_faulted = witness->faulted;
    write_python_stacks(witness);
    attempt(witness, flush_output);
    shutdown(reader, SHUT_WR);
}

static _Noreturn void die_of(int number) {
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, number);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &mask, NULL);
    raise(number);
    _exit(128 + number);
}

static void on_fatal_signal(int number, siginfo_t *info, void *context) {
    if (getpid() != armed_process) die_of(number);
    struct witness *witness = known_witness();
    if (witness && witness->attempting) {
        witness->faulted = true;
        siglongjmp(witness->way_out, 1);
    }
    if (!(witness = begin_ending(context))) die_of(number);

    bool sent = info->si_code <= 0, sent_by_other = sent && info->si_pid != armed_process;
    record->signal = number;
    record->code = info->si_code;
    record->sent_by_other = sent_by_other;
    record->sender = sent ? info->si_pid : 0;
    record->address = sent ? 0 : (uintptr_t)info->si_addr;
    record->stack_pointer = isolate_stack_pointer_in(context);
    record->ending = ISOLATE_BOX_SIGNALLED;
    witness->wild_jump = number == SIGSEGV && !sent && (uintptr_t)info->si_addr == isolate_instruction_in(context);
    if (!sent_by_other) describe_ending(witness);
    die_of(number);
}

#ifdef __GLIBC__
/* The other exit handlers are skipped: they were mostly the parent's, and would wait for its threads. */
static void on_exit_call(int code, void *unused) {
    (void)unused;
    if (getpid() != armed_process) return;
    struct witness *witness = begin_ending(NULL);
    if (witness) {
        record->exit_code = code & 0xff;
        record->ending = ISOLATE_BOX_EXITED;
        describe_ending(witness);
    }
    _exit(code);
}
#endif

/* The thread never goes on: its system call has been cut short, and the others' stacks should hold still. */
static void on_stack_signal(int number, siginfo_t *info, void *context) {
    (void)number;
    if (getpid() != armed_process) return;
    struct witness *witness = known_witness();
    if (info->si_code == SI_TIMER && witness && witness->attempting) siglongjmp(witness->way_out, 1);
    if (info->si_code != SI_TKILL || witness == &witnesses[0]) return;
    if (witness) {
        if (!witness->attempting) write_python_stacks(witness);
        return;
    }
    int place = __atomic_add_fetch(&witness_count, 1, __ATOMIC_SEQ_CST);
    if (place < ISOLATE_BOX_MAX_THREADS) {
        witness = call_witness(place, context);
        attempt(witness, unwind);
        __atomic_store_n(&witness->thread->done, ISOLATE_BOX_DONE, __ATOMIC_RELEASE);
    }
    stand_still();
}

static int use_own_stack(void) {
    static __thread void *memory;
    if (!memory) {
        void *fresh = mmap(NULL, HANDLER_STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (fresh == MAP_FAILED) return -1;
        memory = fresh;
    }
    return sigaltstack(&(stack_t){.ss_sp = memory, .ss_size = HANDLER_STACK_SIZE}, NULL);
}

/* A Java machine faults in its normal work. It passes on the faults that are not its own to the handler before it. */
static bool belongs_to_java(int number) {
    struct sigaction now;
    Dl_info owner;
    return sigaction(number, NULL, &now) == 0 && now.sa_handler != SIG_DFL && now.sa_sigaction != on_fatal_signal &&
           dladdr((void *)now.sa_sigaction, &owner) && strstr(owner.dli_fname, "libjvm.");
}

int isolate_stack_signal(void) { return SIGRTMAX - 5; }

int isolate_arm(int descriptor) {
    armed_process = 0;
    if (fstat(descriptor, &box_file) || use_own_stack()) return -errno;
    /* A mapping of its own, since Python's goes when the interpreter shuts down. It replaces any earlier box. */
    int flags = MAP_SHARED | (box ? MAP_FIXED : 0);
    char *memory = mmap(box, ISOLATE_BOX_PYTHON, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    if (memory == MAP_FAILED) return -errno;
    box = memory;
    box_descriptor = descriptor;
    record = (struct record *)(box + ISOLATE_BOX_RECORD);
    *record = (struct record){0};
    serving_thread = pthread_self();
    stack_signal = isolate_stack_signal();

    struct sigaction previous, action = {.sa_sigaction = on_stack_signal};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
    sigemptyset(&action.sa_mask);
    if (sigaction(stack_signal, &action, &previous)) return -errno;
    if (previous.sa_sigaction != on_stack_signal)
        python_dumper = previous.sa_handler == SIG_IGN ? NULL : previous.sa_handler;

    sigset_t ours;
    sigemptyset(&ours);
    sigaddset(&ours, stack_signal);
    action.sa_sigaction = on_fatal_signal;
    for (size_t i = 0; i < COUNT(faults); i++) {
        if (!belongs_to_java(faults[i]) && sigaction(faults[i], &action, NULL)) return -errno;
        sigaddset(&ours, faults[i]);
    }
    /* numba gives up by raising SIGTERM, which must not pass for a kill from outside. */
    if (sigaction(SIGTERM, NULL, &previous) == 0 && previous.sa_handler == SIG_DFL) sigaction(SIGTERM, &action, NULL);
    pthread_sigmask(SIG_UNBLOCK, &ours, NULL);
#ifdef __GLIBC__
    /* Each time, since the handler that was registered last runs first. */
    if (on_exit(on_exit_call, NULL)) return -ENOMEM;
#endif
    armed_process = getpid();
    return 0;
}

void isolate_hang_up_when_ending(int socket) { reader = socket; }

void isolate_disarm(int descriptor) {
    if (descriptor == box_descriptor) armed_process = 0;
}

int isolate_ask_for_stack(int process, int thread) {
    return syscall(SYS_tgkill, process, thread, isolate_stack_signal()) ? -errno : 0;
}
