/* The black box: a shared file in which a dying or stuck process describes itself. Offsets are in bytes, and every
   field is a 64-bit word. The first 64 bytes are BlackBox.progress. */
#define ISOLATE_BOX_RECORD 64       /* struct record */
#define ISOLATE_BOX_OFFERED 248     /* ISOLATE_BOX_DONE while the record is of a fault that a library's handler has */
#define ISOLATE_BOX_NOTE 256        /* written from Python */
#define ISOLATE_BOX_THREADS 8192    /* struct thread[]; the first is the one that crashed or called exit() */
#define ISOLATE_BOX_MAPS 139264     /* the executable lines of /proc/self/maps */
#define ISOLATE_BOX_PYTHON 663552   /* faulthandler's text, to the end of the file */
#define ISOLATE_BOX_MAX_THREADS 256
#define ISOLATE_BOX_MAX_FRAMES 60

/* Values that stray writes are unlikely to produce. */
#define ISOLATE_BOX_SIGNALLED 0x5167a1ed
#define ISOLATE_BOX_EXITED 0x0e817ed0
#define ISOLATE_BOX_DONE 0x600dd07e

/* The signal that asks a thread for its stack. */
int isolate_stack_signal(void);

/* Makes this box the one that this process writes to, and installs the handlers.
   faulthandler must have just been registered for the stack signal, with the box's descriptor. */
int isolate_arm(int descriptor);
void isolate_disarm(int descriptor);
/* Shuts this socket down once a crash is described, so that its reader need not wait for the process to be freed. */
void isolate_hang_up_when_ending(int socket);

/* For crash_handlers.c. `info` and `context` are a signal handler's arguments. */
/* Does not return if this thread has faulted while it was writing to the box. */
void isolate_end_attempt(void);
/* Records the crash and ends the process. The offered fault, if there is one, is recorded instead if its handler is
   still running. `info` and `context` may both be null. */
void isolate_crash(int number, void *info, void *context, void *offered_info, void *offered_context);
/* Records a fault that the process may survive, and takes this thread's record back. */
void isolate_describe_offer(void *info, void *context);
void isolate_withdraw_offer(void);

/* For trainer_crash.c. */
/* In a child of vfork, writes the crash of the parent's thread into an empty box. `dumper` is faulthandler's. */
int isolate_describe_parent(int descriptor, void *dumper, uintptr_t main_thread, int number, void *info, void *context);
/* Gives this thread a stack for signal handlers. It sets errno on failure. */
int isolate_use_own_stack(void);
void isolate_die_of(int number);

/* Stops a thread of an armed process for good, once it has written its native stack. If it is asked again, it
   writes the Python stacks. */
int isolate_ask_for_stack(int process, int thread);
