/* The black box: a shared file in which a dying or stuck process describes itself. Offsets are in bytes, and every
   field is a 64-bit word. The first 64 bytes are BlackBox.progress. */
#define ISOLATE_BOX_RECORD 64       /* struct record */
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

/* Stops a thread of an armed process for good, once it has written its native stack. If it is asked again, it
   writes the Python stacks. */
int isolate_ask_for_stack(int process, int thread);
