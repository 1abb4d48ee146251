#include <errno.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif
#include "pages.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define SLOW_MILLISECONDS 30
#define PAGES_IN_PAUSE 64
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

/* A private mapping shows its file until a page is written. But locking copies every page at once, and mlockall locks
   all mappings. This drops those copies, which the kernel refuses while they are locked. */
static int drop_copies(void *address, size_t size) {
    munlock(address, size);
    return madvise(address, size, MADV_DONTNEED);
}

/* At vm.max_map_count even replacing a mapping is refused, so one is kept to give up then. */
static void *_Atomic spare_mapping = MAP_FAILED;

intptr_t isolate_map(int descriptor, size_t size, int shared) {
    char *place = shared && size >= HUGE_PAGE && size % (size_t)getpagesize() == 0 ? reserve_aligned(size) : NULL;
    int flags = (shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE) | (place ? MAP_FIXED : 0);
    void *address = mmap(place, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    if (address == MAP_FAILED) {
        int error = errno;
        if (place) munmap(place, size);
        return -error;
    }
    if (!shared) {
        drop_copies(address, size);
        /* It is shared so that the kernel does not merge it with a neighbour. */
        if (spare_mapping == MAP_FAILED) spare_mapping = mmap(NULL, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    }
    return (intptr_t)address;
}

size_t isolate_use_huge_pages(uintptr_t address, size_t done, size_t wanted, size_t size) {
    /* With no huge page free, the kernel compacts memory first, which can take longer than small pages would. */
    static int pause;
    for (; done < wanted && done + HUGE_PAGE <= size; done += HUGE_PAGE) {
        if (pause > 0) {
            pause--;
            continue;
        }
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        (void)*(volatile char *)(address + done); /* The kernel leaves a range alone that has no page at all. */
        int failed = madvise((void *)(address + done), HUGE_PAGE, MADV_COLLAPSE);
        clock_gettime(CLOCK_MONOTONIC, &end);
        long milliseconds = (end.tv_sec - start.tv_sec) * 1000 + (end.tv_nsec - start.tv_nsec) / 1000000;
        if ((failed && errno != EAGAIN) || milliseconds > SLOW_MILLISECONDS) pause = PAGES_IN_PAUSE;
    }
    return done;
}

int isolate_unmap(uintptr_t address, size_t size) { return munmap((void *)address, size) ? -errno : 0; }

int isolate_protect(uintptr_t address, size_t size, int writable) {
    return mprotect((void *)address, size, writable ? PROT_READ | PROT_WRITE : PROT_READ) ? -errno : 0;
}

int isolate_move_over(uintptr_t from, uintptr_t to, size_t size) {
    int was_locked = msync((void *)to, size, MS_INVALIDATE) && errno == EBUSY;
    if (drop_copies((void *)from, size)) return -errno;
    if (mremap((void *)from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)to) == MAP_FAILED) return -errno;
    if (was_locked) mlock((void *)to, size);
    return 0;
}

int isolate_copy_over(uintptr_t from, uintptr_t to, size_t size) {
    if (spare_mapping != MAP_FAILED) munmap(spare_mapping, 1);
    spare_mapping = MAP_FAILED;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (mmap((void *)to, size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) return -errno;
    memcpy((void *)to, (void *)from, size);
    munmap((void *)from, size);
    return 0;
}

size_t isolate_allocated_size(uintptr_t address) { return malloc_usable_size((void *)address); }

void isolate_keep_freed_memory(void) {
#ifdef __GLIBC__
    /* The settings that say when memory goes back to the system. Whoever has made one has chosen for themselves. */
    static const char *const settings[][2] = {
        {"MALLOC_MMAP_THRESHOLD_", "glibc.malloc.mmap_threshold="},
        {"MALLOC_TRIM_THRESHOLD_", "glibc.malloc.trim_threshold="},
        {"MALLOC_MMAP_MAX_", "glibc.malloc.mmap_max="},
        {"MALLOC_TOP_PAD_", "glibc.malloc.top_pad="},
    };
    const char *tunables = getenv("GLIBC_TUNABLES");
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        if (getenv(settings[i][0]) || (tunables && strstr(tunables, settings[i][1]))) return;
    mallopt(M_MMAP_THRESHOLD, 32 << 20); /* the most that glibc takes */
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
}

void isolate_copy_past_cache(uintptr_t to, uintptr_t from, size_t size) {
    char *target = (char *)to;
    const char *source = (const char *)from;
    size_t done = 0;
#ifdef __SSE2__
    memcpy(target, source, done = -to % 64 < size ? -to % 64 : size);
    for (; done + 64 <= size; done += 64)
        for (size_t at = done; at < done + 64; at += 16)
            _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
    _mm_sfence();
#endif
    memcpy(target + done, source + done, size - done);
}
