/* Shares the signals of faults with the libraries that handle them.

   A runtime for WebAssembly, Java or Julia faults in its normal work, and its handler recovers. A crash printer's
   handler ends the process, in ways that we would never see. Nothing tells the two apart beforehand. So ours is the
   handler that the kernel calls: it describes the fault in case the process dies, and then offers it to the library.

   A library passes a fault on to the handler that it replaced, which may be ours. So we have several entry points, one
   above each library's handler, and a fault goes down through these layers until it reaches layer 0, where it is a
   crash. A handler may leave by longjmp, so nothing here relies on its return. */
#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>
#include "crash.h"
#include "crash_evidence.h"
#include "crash_handlers.h"
#include "trainer_crash.h"

#define LAYERS 8
#define MAX_DEPTH (4 * LAYERS)
/* About a second's worth, for a handler that returns until another thread has mended the fault. */
#define MAX_REPEATS 100000
#define STACK_TO_DESCRIBE 16384
#define COUNT(array) (sizeof(array) / sizeof *(array))

int Py_IsInitialized(void);

/* By signal. All of them are below SIGRTMIN. */
static struct sigaction libraries[32][LAYERS], noted[32];

/* The latest fault that a thread has offered, by the thread's id. */
static struct offer {
    pid_t thread;
    int depth, repeats;
    uintptr_t frame; /* 0 once the handler has returned */
    siginfo_t *info;
    void *context;
    uintptr_t instruction;
    uint64_t registers;
} offers[256];

static void (*const entries[LAYERS])(int, siginfo_t *, void *);
static int install(int number, int layer);
static int layer_for(int number, struct sigaction *action);

/* A handler that was installed with signal() passes on only the number, and the other arguments are garbage. The
   kernel puts them side by side, further up the stack. */
int isolate_came_from_kernel(int number, void *given, void *context, uintptr_t frame) {
    siginfo_t *info = given;
    uintptr_t apart = labs((char *)info - (char *)context);
    return (uintptr_t)context - frame < (1 << 20) && apart >= sizeof *info && apart < 2048 && info->si_signo == number;
}

static uintptr_t room_on_signal_stack(void *context, uintptr_t address) {
    stack_t *stack = &((ucontext_t *)context)->uc_stack;
    uintptr_t room = address - (uintptr_t)stack->ss_sp;
    return room < stack->ss_size ? room : UINTPTR_MAX;
}

/* Whether the handler that has the thread's offer is what has led here. */
static bool is_within(struct offer *offer, uintptr_t frame, siginfo_t *info, void *context) {
    if (frame >= offer->frame) return false;
    if (!info || info->si_code <= 0) return true;
    if (context == offer->context) return isolate_instruction_in(context) == offer->instruction;
    return room_on_signal_stack(context, isolate_stack_pointer_in(context)) != UINTPTR_MAX;
}

/* Describing takes milliseconds, so it is done once for each layer, instruction and kind of fault. */
static bool is_new_place(int layer, siginfo_t *info, void *context) {
    static uint64_t places[1 << 14];
    uint64_t kind = layer << 13 | info->si_signo << 8 | (info->si_code & 0xff);
    uint64_t place = (isolate_instruction_in(context) ^ kind << 48) * 0x9e3779b97f4a7c15;
    return __atomic_exchange_n(&places[place >> 50], place, __ATOMIC_RELAXED) != place;
}

/* The kernel adds 0 to the word, atomically, and says whether it could. */
static bool is_writable(void *address) {
    int unused = 0;
    return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0, (uintptr_t)address & ~(uintptr_t)3,
                   FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 1)) >= 0;
}

/* A handler that only prints, or sets a flag, returns to the same fault for ever. */
static bool is_endless(struct offer *offer, siginfo_t *info, void *context, uint64_t registers_before) {
    bool is_same = registers_before == offer->registers && registers_before == isolate_digest_registers(context);
    offer->registers = registers_before;
    if (!is_same || info->si_code <= 0 || info->si_signo == SIGTRAP || is_writable(info->si_addr)) offer->repeats = 0;
    return ++offer->repeats > MAX_REPEATS;
}

/* Takes the signal, if it has been raised while it was blocked. */
static bool was_raised_again(int number) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, number);
    return syscall(SYS_rt_sigtimedwait, &wanted, NULL, &(struct timespec){0}, _NSIG / 8) == number;
}

/* A handler may put the default or an older handler in our place, for the instruction to fault again. */
static bool take_signal_back(int number, int layer) {
    struct sigaction now;
    if (sigaction(number, NULL, &now) || now.sa_sigaction == entries[layer]) return false;
    int next = layer_for(number, &now);
    if (next < LAYERS) install(number, next);
    return true;
}

static void on_signal(int layer, int number, siginfo_t *given, void *given_context) {
    isolate_end_attempt();
    int saved_errno = errno;
    uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
    siginfo_t *info = isolate_came_from_kernel(number, given, given_context, frame) ? given : NULL;
    void *context = info ? given_context : NULL;
    pid_t thread = syscall(SYS_gettid);
    struct offer *offer = &offers[thread % COUNT(offers)];
    bool is_nested = offer->thread == thread && is_within(offer, frame, info, context);
    bool is_from_outside = info && info->si_code <= 0 && info->si_pid != getpid();
    /* A library that installs its handler twice is its own previous handler, and would go round for ever. */
    if (!layer || is_from_outside || (is_nested && ++offer->depth > MAX_DEPTH))
        isolate_crash(number, info, context, is_nested ? offer->info : NULL, offer->context);

    offer->frame = frame;
    if (!is_nested) {
        uintptr_t instruction = info ? isolate_instruction_in(context) : 0;
        *offer = (struct offer){thread, 0, offer->repeats, frame, info, context, instruction, offer->registers};
        if (info && room_on_signal_stack(context, frame) > STACK_TO_DESCRIBE && is_new_place(layer, info, context))
            isolate_describe_offer(info, context);
        else
            isolate_withdraw_offer();
    }
    uint64_t registers = info ? isolate_digest_registers(context) : 0;
    struct sigaction *library = &libraries[number][layer];
    if (library->sa_flags & SA_RESETHAND) install(number, 0);
    errno = saved_errno;
    if (library->sa_flags & SA_SIGINFO) library->sa_sigaction(number, given, given_context);
    else library->sa_handler(number);
    saved_errno = errno;

    if (!is_nested) {
        offer->frame = 0;
        if (was_raised_again(number) || (info && is_endless(offer, info, context, registers)))
            isolate_crash(number, info, context, info, context);
        if (!take_signal_back(number, layer)) isolate_withdraw_offer();
    }
    errno = saved_errno;
}

#define ENTRY(layer) \
    static void entry##layer(int number, siginfo_t *info, void *context) { on_signal(layer, number, info, context); }
ENTRY(0) ENTRY(1) ENTRY(2) ENTRY(3) ENTRY(4) ENTRY(5) ENTRY(6) ENTRY(7)
static void (*const entries[LAYERS])(int, siginfo_t *, void *) = {
    entry0, entry1, entry2, entry3, entry4, entry5, entry6, entry7,
};

/* The library's handler runs with the signals blocked that it has asked for. */
static int install(int number, int layer) {
    struct sigaction action = libraries[number][layer];
    action.sa_sigaction = entries[layer];
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | (layer ? action.sa_flags & (SA_NODEFER | SA_RESTART) : SA_NODEFER);
    return sigaction(number, &action, NULL) ? -errno : 0;
}

/* The interpreter's handlers are faulthandler's, which ours stands in for, and the one that would run Python code only
   after the faulting instruction has passed. That of torch's worker would only announce a death that we prevent. */
static bool can_recover(struct sigaction *action) {
    Dl_info owner, python;
    if (action->sa_handler == SIG_DFL || action->sa_handler == SIG_IGN) return false;
    if (isolate_is_reporting_handler((void *)action->sa_handler)) return false;
    if (!dladdr((void *)action->sa_handler, &owner) || !dladdr((void *)Py_IsInitialized, &python)) return true;
    return owner.dli_fbase != python.dli_fbase && !strstr(owner.dli_fname, "libtorch_python.");
}

/* The layer that this handler is, or lies under. LAYERS if none is free. */
static int layer_for(int number, struct sigaction *action) {
    for (int layer = 0; layer < LAYERS; layer++)
        if (action->sa_sigaction == entries[layer]) return layer;
    if (action->sa_handler == SIG_DFL || action->sa_handler == SIG_IGN) return 0;
    struct sigaction *known = libraries[number];
    int layer = 1;
    while (layer < LAYERS && known[layer].sa_handler && known[layer].sa_handler != action->sa_handler) layer++;
    if (layer < LAYERS) known[layer] = *action;
    return layer;
}

void isolate_note_handlers(void) {
    for (size_t number = 1; number < COUNT(noted); number++) sigaction(number, NULL, &noted[number]);
}

int isolate_take_signal(int number, int defers) {
    if (!defers) return install(number, 0);
    struct sigaction action = noted[number];
    if (!can_recover(&action) && sigaction(number, NULL, &action)) return -errno;
    int layer = can_recover(&action) ? layer_for(number, &action) : 0;
    return layer < LAYERS ? install(number, layer) : sigaction(number, &action, NULL) ? -errno : 0;
}
