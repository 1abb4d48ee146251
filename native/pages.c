#include <errno.h>
#include <malloc.h>
#include <stdint.h>
#include <sys/mman.h>
#include "pages.h"

intptr_t isolate_map(int descriptor, size_t size, int shared) {
    int flags = shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
    void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    return address == MAP_FAILED ? -errno : (intptr_t)address;
}

int isolate_unmap(uintptr_t address, size_t size) { return munmap((void *)address, size) ? -errno : 0; }

int isolate_protect(uintptr_t address, size_t size, int writable) {
    return mprotect((void *)address, size, writable ? PROT_READ | PROT_WRITE : PROT_READ) ? -errno : 0;
}

int isolate_move_over(uintptr_t from, uintptr_t to, size_t size) {
    return mremap((void *)from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)to) == MAP_FAILED ? -errno : 0;
}

size_t isolate_allocated_size(uintptr_t address) { return malloc_usable_size((void *)address); }

void isolate_keep_freed_memory(void) {
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, 32 << 20); /* the most that glibc takes */
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
}
