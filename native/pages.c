#include <errno.h>
#include <malloc.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>
#include "pages.h"

#define HUGE_PAGE ((size_t)2 << 20)
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* Reserves addresses that start at a huge page. NULL leaves the choice to the kernel. */
static char *reserve_aligned(size_t size) {
    char *room = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = -(uintptr_t)room % HUGE_PAGE;
    if (before) munmap(room, before);
    munmap(room + before + size, HUGE_PAGE - before);
    return room + before;
}

intptr_t isolate_map(int descriptor, size_t size, int shared) {
    char *place = shared && size >= HUGE_PAGE && size % (size_t)getpagesize() == 0 ? reserve_aligned(size) : NULL;
    int flags = (shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE) | (place ? MAP_FIXED : 0);
    void *address = mmap(place, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    if (address != MAP_FAILED) return (intptr_t)address;
    int error = errno;
    if (place) munmap(place, size);
    return -error;
}

void isolate_use_huge_pages(uintptr_t address, size_t size) {
    if (size >= HUGE_PAGE) madvise((void *)address, size - size % HUGE_PAGE, MADV_COLLAPSE);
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
