/* The fact-finding steps of crash.c. Each is safe in a signal handler, and keeps its count up to date as it goes, so
   that it can be abandoned at any point. A context is a signal handler's ucontext_t. */

/* Both give 0 on a processor other than x86-64 and AArch64. */
uintptr_t isolate_instruction_in(void *context);
uintptr_t isolate_stack_pointer_in(void *context);
/* Changes when any general register does. */
uint64_t isolate_digest_registers(void *context);

/* Whether this thread is inside the handler of the signal that interrupted this context. */
int isolate_is_handling(void *context);

/* Lists the addresses of this thread's calls, innermost first: from the context, or without one from here.
   After a wild jump, it moves the context back to the call that made it. */
void isolate_unwind(void *context, int wild_jump, uint64_t *frames, uint64_t room, uint64_t *depth);

/* Copies the executable lines of /proc/self/maps. */
void isolate_copy_maps(char *text, uint64_t room, uint64_t *size, int is_dying);

/* Writes out what stdout has buffered, without taking its lock. */
void isolate_write_buffered_stdout(void);
