/* Puts a substitute in the place of an inherited socket or pipe. The descriptors that this opens are numbered from
   `lowest` on. */
int isolate_guard_connection(int descriptor, int is_read, int lowest);
/* Starts the thread that watches the substitutes. `report` is the address of the two words that name a descriptor
   which has been shared: ISOLATE_SHARED plus its number, and its inode. */
#define ISOLATE_SHARED 0x54a2ed0000000000
int isolate_watch_connections(uintptr_t report);
/* Call it before each reply. Ends the process if a substitute has been read, and else delivers what was written.
   `is_thorough` looks at every substitute, and does not rely on the kernel's events. */
void isolate_check_connections(int is_thorough);
/* Puts the real descriptor back, if this one has a substitute. */
void isolate_release_connection(int descriptor);
/* In a fork: puts all real descriptors back, and forgets the parent's thread. */
void isolate_reset_connections(void);
/* Ends the process with a record of where the serving thread is, because this descriptor must not be shared. */
void isolate_end_as_shared(int descriptor, uint64_t inode);

/* epoll_ctl(EPOLL_CTL_ADD), with the data that Python cannot set. */
int isolate_add_to_epoll(int epoll, int descriptor, uint32_t events, uint64_t data);
