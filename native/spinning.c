/* An idle OpenMP thread spins for milliseconds, on a core that its runtime takes to be free and another worker needs.

   A runtime that has yet to start is told by a variable, and LLVM's and Intel's have a function for later. GNU's has
   none, but it stops spinning by itself once it counts more threads than cores. It counts a team before it creates the
   team's threads. So a thread of ours asks for a team of that size, and leaves at the first pthread_create. */
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "imports.h"
#include "process.h"
#include "spinning.h"

#define MAX_COPIES 32
#define MAX_TEAM 2048 /* libgomp describes each member on our thread's stack. */
#define DEFAULT_BLOCKTIME_MS 200

typedef void set_function(int);
typedef void parallel_function(void (*body)(void *), void *data, unsigned threads, unsigned flags);

/* Python's os.environ does not show it, so isolate neither sends it anywhere nor takes it for a change. */
static char passive[] = "OMP_WAIT_POLICY=passive";

static struct copy {
    void **thread_maker;
    parallel_function *parallel;
    set_function *set_dynamic;
} copies[MAX_COPIES];
static int copy_count;
static __thread jmp_buf *way_out;

static bool user_has_chosen(void) {
    const char *policy = getenv("OMP_WAIT_POLICY");
    return (policy && policy != strchr(passive, '=') + 1) || getenv("GOMP_SPINCOUNT") || getenv("KMP_BLOCKTIME") ||
           getenv("KMP_LIBRARY");
}

static int make_thread(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
    if (way_out) longjmp(*way_out, 1);
    return pthread_create(thread, attributes, run, argument);
}

static void do_nothing(void *unused) { (void)unused; }

static void begin_team(const struct copy *copy, unsigned size) {
    if (isolate_redirect_import(copy->thread_maker, make_thread)) return;
    copy->set_dynamic(0); /* for this thread only */
    jmp_buf here;
    way_out = &here;
    if (!setjmp(here)) copy->parallel(do_nothing, NULL, size, 0);
    way_out = NULL;
}

static void *begin_teams(void *unused) {
    long cores = sysconf(_SC_NPROCESSORS_CONF);
    for (int i = 0; i < copy_count; i++) begin_team(&copies[i], cores > 0 && cores < MAX_TEAM ? cores + 1 : MAX_TEAM);
    for (;;) pause(); /* At a thread's end, libgomp would look for the members of its team. */
    return unused;
}

static void note_gnu(const struct link_map *library, void *handle) {
    struct copy copy = {isolate_import_entry(library, "pthread_create"), dlsym(handle, "GOMP_parallel"),
                        dlsym(handle, "omp_set_dynamic")};
    /* A fork inherits the count together with the entry. */
    bool is_needed = copy.thread_maker && *copy.thread_maker != make_thread;
    if (is_needed && copy.parallel && copy.set_dynamic && copy_count < MAX_COPIES) copies[copy_count++] = copy;
}

static void tell_llvm(void *handle, set_function *set_blocktime) {
    int (*count_threads)(void *) = dlsym(handle, "__kmpc_global_num_threads");
    int (*get_blocktime)(void) = dlsym(handle, "kmp_get_blocktime");
    /* Any call but the first would start the runtime. It would then miss an OMP_NUM_THREADS that worker_init_fn sets,
       and abort if it met a second copy. */
    if (count_threads && get_blocktime && count_threads(NULL) > 0 && get_blocktime() == DEFAULT_BLOCKTIME_MS)
        set_blocktime(0);
}

static bool is_runtime(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    return !strncmp(name, "libgomp", 7) || !strncmp(name, "libomp", 6) || !strncmp(name, "libiomp", 7);
}

static const struct link_map *first_library(void) {
#ifdef __GLIBC__
    /* If the fork has cut another thread's dlopen short, the next one aborts. */
    if (_r_debug.r_state != RT_CONSISTENT) return NULL;
#endif
    struct link_map *program;
    void *handle = dlopen(NULL, RTLD_LAZY);
    return handle && !dlinfo(handle, RTLD_DI_LINKMAP, &program) ? program : NULL;
}

void isolate_stop_spinning(void) {
    static pid_t done_in;
    if (done_in == getpid() || user_has_chosen()) return;
    done_in = getpid();
    putenv(passive);
    copy_count = 0;
    /* dl_iterate_phdr would wait for ever if another thread was in it at the fork. */
    for (const struct link_map *library = first_library(); library; library = library->l_next) {
        void *handle = is_runtime(library->l_name) ? dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (!handle) continue;
        /* The name does not tell the maker, since conda installs LLVM's runtime as libgomp too. */
        set_function *set_blocktime = dlsym(handle, "kmp_set_blocktime");
        if (set_blocktime) tell_llvm(handle, set_blocktime);
        else note_gnu(library, handle);
    }
    if (copy_count) isolate_start_own_thread(begin_teams);
}
