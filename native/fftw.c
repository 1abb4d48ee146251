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
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#include "fftw.h"

#define FORK_WAIT_SECONDS 5
#define SYMBOL_SIZE 64

#if __ELF_NATIVE_CLASS == 32
#define RELOCATION_SYMBOL ELF32_R_SYM
#else
#define RELOCATION_SYMBOL ELF64_R_SYM
#endif

typedef void hook(void);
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

static awake_function **import_entry(const struct link_map *library, const char *symbol) {
    uintptr_t tags[DT_NUM] = {0};
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag >= 0 && entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
    if (!tags[DT_JMPREL] || tags[DT_PLTREL] != DT_RELA) return NULL;

    /* Some loaders turn these offsets into addresses, and some leave them. */
    uintptr_t base = tags[DT_SYMTAB] < library->l_addr ? library->l_addr : 0;
    const ElfW(Rela) *imports = (const void *)(base + tags[DT_JMPREL]);
    const ElfW(Sym) *symbols = (const void *)(base + tags[DT_SYMTAB]);
    const char *names = (const void *)(base + tags[DT_STRTAB]);
    for (size_t i = 0; i < tags[DT_PLTRELSZ] / sizeof *imports; i++)
        if (strcmp(names + symbols[RELOCATION_SYMBOL(imports[i].r_info)].st_name, symbol) == 0)
            return (awake_function **)(library->l_addr + imports[i].r_offset);
    return NULL;
}

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)sysconf(_SC_PAGESIZE); }

/* Whether the loader made this address read-only once it had relocated the library. */
static int protects(struct dl_phdr_info *library, size_t size, void *address) {
    (void)size;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO && page_of(start) <= (uintptr_t)address &&
            (uintptr_t)address < page_of(start + segment->p_memsz))
            return 1;
    }
    return 0;
}

static bool redirect(awake_function **entry, bool read_only, awake_function *original) {
    void *page = (void *)page_of((uintptr_t)entry);
    if (*entry == guarded_plan_awake) return true;
    if (read_only && mprotect(page, 1, PROT_READ | PROT_WRITE)) return false;
    if (!plan_awake) plan_awake = original;
    __atomic_store_n(entry, guarded_plan_awake, __ATOMIC_RELEASE);
    if (read_only) mprotect(page, 1, PROT_READ);
    return true;
}

/* dlsym also searches a library's dependencies, which are visited separately. */
static void *own_symbol(void *handle, const struct link_map *library, const char *prefix, const char *name) {
    char symbol[SYMBOL_SIZE];
    snprintf(symbol, sizeof symbol, "%s_%s", prefix, name);
    void *address = dlsym(handle, symbol);
    Dl_info found, own;
    return address && dladdr(address, &found) && dladdr(library->l_ld, &own) && found.dli_fbase == own.dli_fbase
               ? address
               : NULL;
}

static int guard(void *handle, const char *prefix) {
    struct link_map *library;
    if (dlinfo(handle, RTLD_DI_LINKMAP, &library)) return -ENOENT;
    /* Other libraries offer FFTW's interface without its planner, and word their version differently. */
    const char *version = own_symbol(handle, library, prefix, "version");
    if (!version || strncmp(version, "fftw-", 5) != 0) return ISOLATE_FFTW_ABSENT;
    set_hooks_function *set_hooks = own_symbol(handle, library, prefix, "set_planner_hooks");
    if (!set_hooks) return ISOLATE_FFTW_NO_HOOKS;

    char symbol[SYMBOL_SIZE];
    snprintf(symbol, sizeof symbol, "%s_plan_awake", prefix);
    bool skips_destroy = strncmp(version, "fftw-3.3.5", 10) == 0;
    awake_function *original = skips_destroy ? own_symbol(handle, library, prefix, "plan_awake") : NULL;
    awake_function **entry = original ? import_entry(library, symbol) : NULL;
    bool read_only = entry && dl_iterate_phdr(protects, entry);

    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    /* Under the mutex, so that no thread gets through the first hook before the second is set. */
    enter_planner();
    set_hooks(enter_planner, leave_planner);
    bool complete = !skips_destroy || (entry && redirect(entry, read_only, original));
    leave_planner();
    return complete ? ISOLATE_FFTW_GUARDED : ISOLATE_FFTW_PLANNING_ONLY;
}

int isolate_guard_fftw(const char *path, const char *prefix) {
    if (lost_in_fork) return -ENOTRECOVERABLE;
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return -ENOENT;
    int outcome = guard(handle, prefix);
    /* A guarded copy stays loaded, since plan_awake may point into it. */
    if (outcome != ISOLATE_FFTW_GUARDED) dlclose(handle);
    return outcome;
}
