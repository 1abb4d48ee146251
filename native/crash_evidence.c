#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>
#include "crash_evidence.h"

#define MACHINE(context) (((ucontext_t *)(context))->uc_mcontext)
#if defined(__x86_64__)
#define PC(context) (MACHINE(context).gregs[REG_RIP])
#define SP(context) (MACHINE(context).gregs[REG_RSP])
#define REGISTERS_SIZE sizeof(gregset_t)
#define UNDO_CALL(context) (PC(context) = *(greg_t *)SP(context) - 1, SP(context) += 8)
#elif defined(__aarch64__)
#define PC(context) (MACHINE(context).pc)
#define SP(context) (MACHINE(context).sp)
#define REGISTERS_SIZE offsetof(mcontext_t, pstate)
#define UNDO_CALL(context) (PC(context) = MACHINE(context).regs[30] - 4)
#else
#define PC(context) ((void)(context), 0)
#define SP(context) ((void)(context), 0)
#define REGISTERS_SIZE sizeof(mcontext_t)
#define UNDO_CALL(context) ((void)(context))
#endif

struct walk {
    void *context; /* until the handler's own frames have been passed */
    volatile uint64_t *frames, *published_depth;
    uint64_t depth, room;
};

uintptr_t isolate_instruction_in(void *context) { return PC(context); }

uintptr_t isolate_stack_pointer_in(void *context) { return SP(context); }

uint64_t isolate_digest_registers(void *context) {
    uint64_t digest = 0, word;
    for (size_t at = 0; at < REGISTERS_SIZE; at += sizeof word) {
        memcpy(&word, (char *)&MACHINE(context) + at, sizeof word);
        digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    }
    return digest;
}

static _Unwind_Reason_Code find_interrupted(struct _Unwind_Context *frame, void *argument) {
    void **context = argument;
    int interrupted = 0;
    if (_Unwind_GetIPInfo(frame, &interrupted) != (uintptr_t)PC(*context) || !interrupted) return _URC_NO_REASON;
    *context = NULL;
    return _URC_END_OF_STACK;
}

int isolate_is_handling(void *context) {
    _Unwind_Backtrace(find_interrupted, &context);
    return !context;
}

static void add_frame(struct walk *walk, uintptr_t address) {
    walk->frames[walk->depth++] = address;
    *walk->published_depth = walk->depth;
}

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *frame, void *argument) {
    struct walk *walk = argument;
    int interrupted = 0;
    uintptr_t address = _Unwind_GetIPInfo(frame, &interrupted);
    if (walk->context) {
        if (address == isolate_instruction_in(walk->context)) walk->context = NULL;
        return _URC_NO_REASON;
    }
    if (!address || walk->depth == walk->room) return _URC_END_OF_STACK;
    /* A return address can lie in the next function; the byte before it is in the call. */
    add_frame(walk, address - !interrupted);
    return _URC_NO_REASON;
}

void isolate_unwind(void *context, int wild_jump, uint64_t *frames, uint64_t room, uint64_t *depth) {
    struct walk walk = {.context = context, .frames = frames, .published_depth = depth, .room = room};
    if (context) add_frame(&walk, PC(context));
    /* The target of a wild jump has no code, and so no unwind table. But the call has only just been made, so it can
       be undone. */
    if (wild_jump) {
        UNDO_CALL(context);
        add_frame(&walk, PC(context));
    }
    _Unwind_Backtrace(visit_frame, &walk);
}

void isolate_copy_maps(char *text, uint64_t room, uint64_t *size, int is_dying) {
    /* Static, since a library's thread may have little stack. One thread at a time gets here. */
    static char chunk[16384], line[4352];
    size_t length = 0, copied = 0;
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    /* A dying process that has run out of descriptors no longer needs its stdin. */
    if (maps < 0 && errno == EMFILE && is_dying && close(STDIN_FILENO) == 0) maps = open("/proc/self/maps", O_RDONLY);
    for (ssize_t got; (got = read(maps, chunk, sizeof chunk)) > 0;)
        for (ssize_t i = 0; i < got; i++) {
            if (length < sizeof line) line[length++] = chunk[i];
            if (chunk[i] != '\n') continue;
            line[length - 1] = '\n';
            const char *space = memchr(line, ' ', length);
            if (space && space + 3 < line + length && space[3] == 'x' && copied + length <= room) {
                memcpy(text + copied, line, length);
                *(volatile uint64_t *)size = copied += length;
            }
            length = 0;
        }
    close(maps);
}

void isolate_write_buffered_stdout(void) {
#ifdef __GLIBC__
    if (stdout->_IO_write_ptr > stdout->_IO_write_base) {
        ssize_t written = write(STDOUT_FILENO, stdout->_IO_write_base, stdout->_IO_write_ptr - stdout->_IO_write_base);
        (void)written;
    }
#endif
}
