/* The table of functions, and their stubs. One thread at a time adds to it, while any thread may read it. */
#include "module_lock.h"
#include <sys/mman.h>

#ifndef NO_TRAMPOLINE
#define BUCKETS (2 * MAX_FUNCTIONS)

struct function *functions;
uintptr_t stubs;
atomic_size_t function_count;
/* By target: one more than the function's index, or 0. Virtual functions are reached through their tables only. */
static atomic_uint *buckets;

static atomic_uint *bucket_for(uintptr_t target) {
    size_t at = target * 0x9e3779b97f4a7c15 >> 32;
    for (unsigned found; (found = buckets[at % BUCKETS]) && functions[found - 1].target != target;) at++;
    return &buckets[at % BUCKETS];
}

uintptr_t stub_for(uintptr_t address) {
    unsigned found = buckets ? *bucket_for(address) : 0;
    return found && functions[found - 1].target == address ? stub_of(&functions[found - 1]) : 0;
}

/* One mapping, since a stub reaches its function by a short offset. Only the pages in use take memory. */
static bool reserve(void) {
    size_t size = MAX_FUNCTIONS * (STUB_BYTES + sizeof *functions) + BUCKETS * sizeof *buckets;
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return false;
    stubs = (uintptr_t)memory;
    functions = (struct function *)(memory + MAX_FUNCTIONS * STUB_BYTES);
    buckets = (atomic_uint *)(functions + MAX_FUNCTIONS);
    return true;
}

/* A whole page at once, so that no page is written after it has become executable. */
static bool write_page_of_stubs(struct function *first, size_t page_size) {
    char *page = (char *)stub_of(first);
    for (size_t i = 0; i < page_size / STUB_BYTES; i++) write_stub(page + i * STUB_BYTES, first + i);
    __builtin___clear_cache(page, page + page_size);
    return mprotect(page, page_size, PROT_READ | PROT_EXEC) == 0;
}

struct function *add_function(const struct function *model) {
    if (function_count == MAX_FUNCTIONS) return errno = ENOBUFS, NULL;
    if (!functions && !reserve()) return NULL;
    struct function *function = &functions[function_count];
    size_t page_size = sysconf(_SC_PAGESIZE);
    if (stub_of(function) % page_size == 0 && !write_page_of_stubs(function, page_size)) return NULL;
    *function = *model;
    function->trampoline = trampoline;
    size_t count = ++function_count;
    if (model->kind != VIRTUAL_FUNCTION) *bucket_for(model->target) = count;
    return function;
}
#endif
