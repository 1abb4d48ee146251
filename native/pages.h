/* Mappings that hold no descriptor, unlike those of Python's mmap. isolate_map returns the address. */
intptr_t isolate_map(int descriptor, size_t size, int shared);
int isolate_unmap(uintptr_t address, size_t size);
int isolate_protect(uintptr_t address, size_t size, int writable);
/* Gives the first `wanted` bytes of a new block huge pages where the kernel can (Linux 6.1). The first `done` bytes
   have been seen to already. Returns the next `done`. */
size_t isolate_use_huge_pages(uintptr_t address, size_t done, size_t wanted, size_t size);
/* Puts a private mapping in the place of a shared one of the same file, in one step. Locked memory stays locked. */
int isolate_move_over(uintptr_t from, uintptr_t to, size_t size);
/* Puts a copy of `from` in the place of `to`, and unmaps `from`. Another thread would see zeros meanwhile. */
int isolate_copy_over(uintptr_t from, uintptr_t to, size_t size);
/* A memcpy that does not first read its target into the cache, which halves the time if it is not there. */
void isolate_copy_past_cache(uintptr_t to, uintptr_t from, size_t size);

/* The size of a block from malloc. */
size_t isolate_allocated_size(uintptr_t address);
/* Makes malloc keep freed memory, so that large samples are not computed in fresh pages each time. It does nothing
   if the environment has settings for that. */
void isolate_keep_freed_memory(void);
