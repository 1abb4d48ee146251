/* The threads that have called a locked library, and what the kernel shows of this process's threads. */
#include "module_lock.h"
#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unwind.h>

#ifndef NO_TRAMPOLINE
pthread_key_t thread_key;
struct thread *_Atomic threads;

/* A thread can end inside a library, as Python's daemon threads do in a callback. */
static void forget_thread(void *ended) {
    struct thread *thread = ended;
    end_calls_within(thread, UINTPTR_MAX);
    thread->awaited = NULL;
    thread->is_pythons = thread->is_forking = false;
    thread->id = 0;
}

static struct thread *unused_thread(int id) {
    for (struct thread *thread = threads; thread; thread = thread->next)
        if (!thread->id && atomic_compare_exchange_strong(&thread->id, &(int){0}, id)) return thread;
    struct thread *thread = calloc(1, sizeof *thread);
    if (!thread) say("there is no memory for another thread in a locked library"), abort();
    thread->id = id;
    for (int i = 0; i < MAX_LOCKS; i++) {
        thread->calls[i].thread = thread;
        thread->calls[i].unwind_address = trampoline_unwinding;
    }
    for (thread->next = threads; !atomic_compare_exchange_weak(&threads, &thread->next, thread);) continue;
    return thread;
}

static struct range this_stack(void) {
    pthread_attr_t attributes;
    void *start;
    size_t size;
    if (pthread_getattr_np(pthread_self(), &attributes)) return (struct range){0, UINTPTR_MAX};
    pthread_attr_getstack(&attributes, &start, &size);
    pthread_attr_destroy(&attributes);
    return (struct range){(uintptr_t)start, size};
}

struct thread *this_thread(void) {
    struct thread *thread = pthread_getspecific(thread_key);
    if (!thread) {
        thread = unused_thread(syscall(SYS_gettid));
        thread->handle = pthread_self();
        thread->stack = this_stack();
        pthread_setspecific(thread_key, thread);
    }
    return thread;
}

void forget_other_threads(void) {
    struct thread *survivor = pthread_getspecific(thread_key);
    for (struct thread *thread = threads; thread; thread = thread->next)
        if (thread != survivor) forget_thread(thread);
    if (survivor) survivor->id = syscall(SYS_gettid);
}

static bool read_system_call(int id, char text[static 256]) {
    snprintf(text, 256, "/proc/self/task/%d/syscall", id);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t size = read(file, text, 255);
    close(file);
    text[size < 0 ? 0 : size] = '\0';
    return size > 0;
}

/* Under an emulator, /proc shows the host's system calls. */
static bool shows_system_calls;

int set_up_threads(void) {
    char text[256];
    shows_system_calls = read_system_call(syscall(SYS_gettid), text) && isdigit(text[0]) && atol(text) == SYS_read;
    return pthread_key_create(&thread_key, forget_thread);
}

enum activity activity_of(int id) {
    char text[256];
    if (!shows_system_calls || !read_system_call(id, text)) return UNKNOWN;
    long number;
    unsigned long address, operation, value, deadline;
    if (sscanf(text, "%ld %lx %lx %lx %lx", &number, &address, &operation, &value, &deadline) < 5) return RUNNING;
    if (number == SYS_nanosleep || number == SYS_clock_nanosleep) return SLEEPING;
    if (number != SYS_futex) return WAITS_FOR_OTHER;
    if (contains(python_runtime, address)) return WAITS_FOR_GIL;
    if (contains((struct range){(uintptr_t)locks, sizeof locks}, address)) return WAITS_FOR_LOCK;
    /* Another process may wake a futex that is not private, unless it is pthread_join's, which holds a thread's id. */
    bool is_private = operation & FUTEX_PRIVATE_FLAG || syscall(SYS_tgkill, getpid(), (int)value, 0) == 0;
    return is_private && !deadline ? WAITS_FOR_THREAD : WAITS_FOR_OTHER;
}

/* A set, with one bit for each activity. */
unsigned activities_of_other_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    if (!tasks) return 1 << UNKNOWN;
    unsigned found = 0;
    int own = syscall(SYS_gettid), id;
    for (struct dirent *task; (task = readdir(tasks));)
        if ((id = atoi(task->d_name)) && id != own) found |= 1 << activity_of(id);
    closedir(tasks);
    return found;
}

struct origin {
    const struct ranges *ranges;
    bool is_library, is_python;
};

static _Unwind_Reason_Code note_frame(struct _Unwind_Context *frame, void *argument) {
    struct origin *origin = argument;
    uintptr_t address = _Unwind_GetIP(frame);
    bool is_library = any_contains(origin->ranges->at, origin->ranges->own, address);
    if (is_library || contains(interpreter, address))
        *origin = (struct origin){origin->ranges, is_library, !is_library};
    return _URC_NO_REASON;
}

/* Whether this thread's stack begins in the lock's libraries, and not in Python. */
bool was_started_by(const struct lock *lock, struct thread *thread) {
    struct origin origin = {.ranges = lock->ranges};
    if (thread->is_pythons) return false;
    _Unwind_Backtrace(note_frame, &origin);
    thread->is_pythons = origin.is_python && !origin.is_library;
    return origin.is_library;
}
#endif
